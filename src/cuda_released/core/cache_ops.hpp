// The validated arguments of append, gather and quantize, as the back ends receive them.
#pragma once

#include <cstdint>

#include "core/macros.hpp"
#include "cuda_released/core/cache.hpp"
#include "mixmla/types.hpp"

namespace mixmla::released::core {

/// Unquantized rows with contiguous columns, aligned only to their element. Row i starts at byte (i
/// / group_size) * group_stride + (i % group_size) * row_stride.
struct Rows {
  DType dtype;  ///< bf16, fp16 or fp32
  std::uint8_t* data;
  std::int64_t count;
  std::int64_t group_size;  ///< equals `count` if `row_stride` describes all rows
  std::int64_t group_stride;
  std::int64_t row_stride;

  MIXMLA_INLINE std::uint8_t* row(std::int64_t i) const {
    if (i < group_size) return data + i * row_stride;
    return data + i / group_size * group_stride + i % group_size * row_stride;
  }
};

/// A contiguous array of one slot index per row.
struct Slots {
  DType dtype;       ///< int32 or int64
  const void* data;  ///< null: row i has slot i

  MIXMLA_INLINE std::int64_t operator[](std::int64_t i) const {
    if (data == nullptr) return i;
    if (dtype == DType::int32) return static_cast<const std::int32_t*>(data)[i];
    return static_cast<const std::int64_t*>(data)[i];
  }
};

/// append quantizes `rows` into `slots` of `cache`; gather dequantizes `slots` into `rows`.
struct CacheOpParams {
  Cache cache;
  Rows rows;
  Slots slots;
};

}  // namespace mixmla::released::core
