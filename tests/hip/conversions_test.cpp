// gfx950's simulated conversions and gfx942's software conversions, against src/core.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>

#include "arch/mma.cuh"
#include "core/numeric_types.hpp"

namespace mixmla {
namespace {

/// Distinguishes -0 from 0, but not one NaN from another.
std::uint32_t get_canonical_bits(float value) {
  return std::isnan(value) ? core::kFp32NanBits : core::float_as_uint(value);
}

template <class Codec>
void expect_pair(std::uint32_t pair, float low, float high) {
  EXPECT_EQ(get_canonical_bits(Codec::decode(pair & 0xffff)), get_canonical_bits(low));
  EXPECT_EQ(get_canonical_bits(Codec::decode(pair >> 16)), get_canonical_bits(high));
}

TEST(Conversions, EveryE4m3Pair) {
  for (std::uint32_t codes = 0; codes < 1 << 16 && !HasFailure(); ++codes) {
    const float low = core::E4m3::decode(codes & 0xff);
    const float high = core::E4m3::decode(codes >> 8);
    for (const int half : {0, 1}) {
      const std::uint32_t word = codes << 16 * half | (codes ^ 0xffff) << 16 * (1 - half);
      expect_pair<core::Fp16>(simulator::convert_fp8_to_fp16(word, 1, half == 1), low, high);
      expect_pair<core::Bf16>(simulator::convert_fp8_to_bf16(word, 1, half == 1), low, high);
      expect_pair<core::Fp16>(arch::convert_e4m3(word, half), low, high);
      expect_pair<core::Bf16>(arch::convert_e4m3_to_bf16(word, half), low, high);
    }
  }
}

TEST(Conversions, EveryE2m1PairAndScale) {
  for (std::uint32_t scale = 0; scale < 256 && !HasFailure(); ++scale) {
    for (std::uint32_t codes = 0; codes < 256; ++codes) {
      for (int byte_index = 0; byte_index < 4; ++byte_index) {
        const std::uint32_t pair = simulator::convert_fp4_to_bf16(
            codes << 8 * byte_index, core::uint_as_float(scale << 23), byte_index);
        expect_pair<core::Bf16>(pair, core::E2m1::decode(codes) * core::E8m0::decode(scale),
                                core::E2m1::decode(codes >> 4) * core::E8m0::decode(scale));
      }
    }
  }
}

}  // namespace
}  // namespace mixmla
