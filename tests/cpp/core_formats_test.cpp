// Tests each format's row layout, and its scale rule on every bf16 amax.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "core/formats/formats.hpp"

namespace mixmla::core {
namespace {

using Fp8Format = FormatTraits<Format::fp8>;
using Mxfp4Format = FormatTraits<Format::mxfp4>;
using Fp8BlockFormat = FormatTraits<Format::fp8_block>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr std::uint32_t kBf16Step = 0x10000;

TEST(Formats, RowSizes) {
  EXPECT_EQ(get_format_info(Format::bf16).get_row_bytes({512, 64}), 1152);
  EXPECT_EQ(get_format_info(Format::fp16).get_row_bytes({256, 32}), 576);
  EXPECT_EQ(get_format_info(Format::fp8).get_row_bytes({512, 64}), 576);
  EXPECT_EQ(get_format_info(Format::mxfp4).get_row_bytes({512, 64}), 288);
  EXPECT_EQ(Mxfp4Format::kInfo.count_block_scales({512, 64}), 18);
  EXPECT_EQ(get_format_info(Format::fp8_block).get_row_bytes({512, 64}), 656);
}

TEST(Formats, StorageDtypes) {
  EXPECT_EQ(get_format_info(Format::fp16).get_storage_dtype(), DType::fp16);
  EXPECT_EQ(get_format_info(Format::fp16).count_storage_elements({512, 64}), 576);
  EXPECT_EQ(get_format_info(Format::fp8).get_storage_dtype(), DType::e4m3);
  EXPECT_EQ(get_format_info(Format::mxfp4).get_storage_dtype(), DType::uint8);
  EXPECT_EQ(get_format_info(Format::fp8_block).get_storage_dtype(), DType::uint8);
}

TEST(Formats, VisitPassesTheTraitsOfEachFormat) {
  for (const FormatInfo& info : kFormats) {
    EXPECT_EQ(visit(info.format, [](auto traits) { return traits.kFormat; }), info.format);
  }
}

TEST(Formats, PartsOfARowAreAlignedAndDisjoint) {
  for (const FormatInfo& info : kFormats) {
    for (const Dims dims : info.get_supported_dims()) {
      SCOPED_TRACE(info.name);
      EXPECT_TRUE(std::ranges::contains(kDims, dims));
      EXPECT_EQ(info.get_row_bytes(dims) % 16, 0);
      EXPECT_EQ(info.rope_part.offset % 16, 0);
      if (info.scale.block_columns > 0) {
        EXPECT_EQ(info.count_main_columns(dims) % info.scale.block_columns, 0);
      }
      std::vector<int> use_counts(info.get_row_bytes(dims));
      const auto add_part = [&](int offset, DType dtype, int num_values) {
        for (int i = 0; i < count_bytes(dtype, num_values); ++i) ++use_counts.at(offset + i);
      };
      add_part(0, info.element, info.count_main_columns(dims));
      add_part(info.rope_part.offset, info.rope_part.dtype, info.rope_part.columns);
      if (info.scale.location == ScaleLocation::row) {
        add_part(info.scale.offset, info.scale.dtype, info.count_block_scales(dims));
      }
      EXPECT_EQ(std::ranges::max(use_counts), 1);
    }
  }
}

TEST(Fp8Format, AmaxQuantizesToTheMaxCode) {
  for (std::uint32_t bits = kBf16Step; bits < float_as_uint(kInfinity); bits += kBf16Step) {
    const float scale = Fp8Format::Rule::compute_scale(bits);
    ASSERT_EQ(scale, uint_as_float(bits) / 448) << bits;
    ASSERT_EQ(Fp8Format::quantize(uint_as_float(bits), scale), 0x7E) << bits;
  }
}

TEST(Fp8Format, ZerosInfinityAndNanLeaveTheScaleAtOne) {
  for (const float value : {0.0F, -0.0F, kInfinity, kNan}) {
    EXPECT_EQ(Fp8Format::Rule::compute_scale(Fp8Format::Rule::get_amax_operand(value)), 1);
  }
}

TEST(Mxfp4Format, ScaleExponentRoundsUpFromMantissaOneAndThreeQuarters) {
  for (std::uint32_t bits = kBf16Step; bits < float_as_uint(kInfinity); bits += kBf16Step) {
    const int exponent = std::ilogb(uint_as_float(bits));
    const bool rounds_down = std::ldexp(double{uint_as_float(bits)}, -exponent) < 1.75;
    ASSERT_EQ(Mxfp4Format::Rule::compute_scale(bits),
              std::max(exponent - (rounds_down ? 2 : 1) + 127, 0))
        << bits;
  }
  EXPECT_EQ(Mxfp4Format::Rule::compute_scale(0), 0);
}

TEST(Mxfp4Format, EveryCodeRoundTripsAtEveryScale) {
  for (std::uint8_t scale = 0; scale < 253; ++scale) {
    for (std::uint8_t code = 0; code < 16; ++code) {
      ASSERT_EQ(Mxfp4Format::quantize(Mxfp4Format::dequantize(code, scale), scale), code);
    }
  }
}

TEST(Mxfp4Format, NanPropagatesToItsBlock) {
  const std::uint8_t scale =
      Mxfp4Format::Rule::compute_scale(Mxfp4Format::Rule::get_amax_operand(-kNan));
  EXPECT_EQ(scale, 0xFF);
  EXPECT_TRUE(std::isnan(Mxfp4Format::dequantize(Mxfp4Format::quantize(1, scale), scale)));
}

TEST(Fp8BlockFormat, ScaleIsTheSmallestPowerOfTwoWithoutSaturation) {
  for (std::uint32_t bits = kBf16Step; bits < float_as_uint(kInfinity); bits += kBf16Step) {
    const double exponent = std::ceil(std::log2(double{uint_as_float(bits)} / 448));
    const float scale = Fp8BlockFormat::Rule::compute_scale(bits);
    ASSERT_EQ(scale, std::exp2(std::clamp(exponent, -126.0, 119.0))) << bits;
    const std::uint8_t code = Fp8BlockFormat::quantize(uint_as_float(bits), scale);
    ASSERT_EQ(code, E4m3::encode(uint_as_float(bits) / scale)) << bits;
    ASSERT_TRUE(std::isfinite(Fp8BlockFormat::dequantize(code, scale))) << bits;
  }
  EXPECT_EQ(Fp8BlockFormat::Rule::compute_scale(0), 1);
}

}  // namespace
}  // namespace mixmla::core
