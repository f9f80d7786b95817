// Every cache format, and the step from a run-time name to a type.
#pragma once

#include "core/formats/fp8.hpp"
#include "core/formats/fp8_block.hpp"
#include "core/formats/half.hpp"
#include "core/formats/mxfp4.hpp"
#include "core/numeric_types.hpp"
#include "mixmla/types.hpp"

namespace mixmla::core {

/// Calls `visitor` with the format's struct and returns what it returns. Host code only.
template <class Visitor>
constexpr decltype(auto) visit(Format format, Visitor&& visitor) {
  switch (format) {
    case Format::bf16:
      return visitor(Bf16Format{});
    case Format::fp16:
      return visitor(Fp16Format{});
    case Format::fp8:
      return visitor(Fp8Format{});
    case Format::mxfp4:
      return visitor(Mxfp4Format{});
    case Format::fp8_block:
      break;
  }
  return visitor(Fp8BlockFormat{});
}

/// Calls `visitor` with the codec of an unencoded type: bf16, fp16 or fp32. Host code only.
template <class Visitor>
constexpr decltype(auto) visit_float(DType dtype, Visitor&& visitor) {
  if (dtype == DType::bf16) return visitor(Bf16{});
  if (dtype == DType::fp16) return visitor(Fp16{});
  return visitor(Fp32{});
}

/// The bytes of one row of a cache's `data`.
constexpr int row_bytes(Format format, int latent_dim, int rope_dim) {
  return visit(format, [=](auto type) { return decltype(type)::row_bytes(latent_dim, rope_dim); });
}

}  // namespace mixmla::core
