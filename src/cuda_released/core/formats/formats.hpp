// The table of cache formats, and each of its rows as a type for templates and device code.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/macros.hpp"
#include "cuda_released/core/dims.hpp"
#include "cuda_released/core/formats/format_info.hpp"
#include "cuda_released/core/formats/scale_rules.hpp"
#include "cuda_released/core/numeric_types.hpp"
#include "mixmla/types.hpp"

namespace mixmla::released::core {

/// One row per enumerator of Format, in their order.
inline constexpr auto kFormats = std::to_array<FormatInfo>({
    {.format = Format::bf16, .name = "bf16", .element = DType::bf16},
    {.format = Format::fp16, .name = "fp16", .element = DType::fp16},
    {.format = Format::fp8,
     .name = "fp8",
     .element = DType::e4m3,
     .scale = {.location = ScaleLocation::per_tensor,
               .dtype = DType::fp32,
               .rule = ScaleRule::amax_ratio}},
    {.format = Format::mxfp4,
     .name = "mxfp4",
     .element = DType::e2m1x2,
     .scale = {.location = ScaleLocation::separate,
               .dtype = DType::e8m0,
               .rule = ScaleRule::rounded_power_of_two,
               .block_columns = 32}},
    {.format = Format::fp8_block,
     .name = "fp8_block",
     .element = DType::e4m3,
     .scale = {.location = ScaleLocation::row,
               .dtype = DType::fp32,
               .rule = ScaleRule::ceil_power_of_two,
               .block_columns = 128,
               .offset = 512},
     .rope_part = {.columns = 64, .dtype = DType::bf16, .offset = 528},
     .fixed_dims = Dims{512, 64}},
});

/// `format` must be an enumerator. Host code only.
constexpr const FormatInfo& get_format_info(Format format) {
  return kFormats[static_cast<std::size_t>(format)];
}

/// A row of kFormats as a type. Device code reads the scalar members, not `kInfo`.
template <Format kName>
struct FormatTraits {
  static constexpr Format kFormat = kName;
  static constexpr FormatInfo kInfo = get_format_info(kName);
  static_assert(kInfo.format == kName, "kFormats is in the order of Format's enumerators");

  using Element = CodecFor<kInfo.element>;

  using Scale = CodecFor<kInfo.scale.dtype>;
  using Rule = ScaleRuleImpl<kInfo.scale.rule, Element, Scale>;
  static constexpr ScaleLocation kScaleLocation = kInfo.scale.location;
  static constexpr int kBlockColumns = kInfo.scale.block_columns;
  static constexpr int kScalesOffset = kInfo.scale.offset;

  using RopeElement = CodecFor<kInfo.rope_part.dtype>;
  static constexpr int kRopePartColumns = kInfo.rope_part.columns;
  static constexpr int kRopeOffset = kInfo.rope_part.offset;

  /// The row width of a format with `fixed_dims`, and otherwise 0.
  static constexpr int kFixedWidth = kInfo.fixed_dims ? kInfo.fixed_dims->get_width() : 0;
  static_assert(kFixedWidth > 0 || (kScalesOffset == 0 && kRopeOffset == 0),
                "a byte offset holds for one Dims only");

  template <int kLatentDim, int kRopeDim>
  static constexpr bool kSupportsDims =
      !kInfo.fixed_dims || *kInfo.fixed_dims == Dims{kLatentDim, kRopeDim};

  template <int kLatentDim, int kRopeDim>
  static constexpr int kRowBytes = kInfo.get_row_bytes({kLatentDim, kRopeDim});

  template <int kLatentDim, int kRopeDim>
  static constexpr int kNumBlockScales = kInfo.count_block_scales({kLatentDim, kRopeDim});

  /// Returns the columns of the main part of a row of `width` columns: a constant if it can be.
  MIXMLA_INLINE static constexpr int count_main_columns(int width) {
    return (kFixedWidth > 0 ? kFixedWidth : width) - kRopePartColumns;
  }

  /// `scale` comes from Rule::compute_scale.
  MIXMLA_INLINE static typename Element::Code quantize(float value, typename Scale::Code scale) {
    return Element::encode(Rule::divide(value, scale));
  }

  MIXMLA_INLINE static float dequantize(typename Element::Code code, typename Scale::Code scale) {
    return Element::decode(code) * Scale::decode(scale);
  }

  // Shorthands that the GPU decode kernels use.
  static constexpr int kBlock = kBlockColumns;
  static constexpr int kGroup = kBlockColumns;
  static constexpr int kGroups = kNumBlockScales<kFixedWidth, 0>;
  static constexpr int row_bytes(int latent_dim, int rope_dim) {
    return kInfo.get_row_bytes({latent_dim, rope_dim});
  }
};

using Bf16Format = FormatTraits<Format::bf16>;
using Fp16Format = FormatTraits<Format::fp16>;
using Fp8Format = FormatTraits<Format::fp8>;
using Mxfp4Format = FormatTraits<Format::mxfp4>;
using Fp8BlockFormat = FormatTraits<Format::fp8_block>;

/// Returns `visitor(FormatTraits<format>{})`. `format` must be an enumerator. Host code only.
template <std::size_t kIndex = 0, class Visitor>
constexpr decltype(auto) visit(Format format, Visitor&& visitor) {
  constexpr Format kCandidate = kFormats[kIndex].format;
  if constexpr (kIndex + 1 < kFormats.size()) {
    if (format != kCandidate) return core::visit<kIndex + 1>(format, visitor);
  }
  return visitor(FormatTraits<kCandidate>{});
}

/// Returns `visitor(CodecFor<dtype>{})` for bf16, fp16 or fp32. Host code only.
template <class Visitor>
constexpr decltype(auto) visit_float(DType dtype, Visitor&& visitor) {
  if (dtype == DType::bf16) return visitor(Bf16{});
  if (dtype == DType::fp16) return visitor(Fp16{});
  return visitor(Fp32{});
}

}  // namespace mixmla::released::core
