// Tests every code of each codec against the type's definition, computed in double precision.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>

#include "core/numeric_types.hpp"

namespace mixmla::core {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// The specification of a floating-point type.
template <class CodecType, int kExponentBits, int kMantissaBits, int kFiniteMagnitudes>
struct Definition {
  using Codec = CodecType;
  static constexpr int kSign = 1 << (kExponentBits + kMantissaBits);
  static constexpr int kMaxCode = kFiniteMagnitudes - 1;
  static constexpr bool kHasInfinity = kSign - kFiniteMagnitudes > 1;
  static constexpr bool kHasNan = kSign > kFiniteMagnitudes;

  static double get_magnitude(int code) {
    const int bias = (1 << (kExponentBits - 1)) - 1;
    const int exponent = code >> kMantissaBits;
    const double fraction = std::ldexp(code % (1 << kMantissaBits), -kMantissaBits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }

  static float decode(int code) { return Codec::decode(static_cast<typename Codec::Code>(code)); }

  /// Returns whether `value` and `-value` encode to `code` with the matching sign.
  static bool encodes_to(float value, int code) {
    return Codec::encode(value) == code && Codec::encode(-value) == (code | kSign);
  }
};

template <class Type>
class Codecs : public testing::Test {};

using Definitions = testing::Types<Definition<Bf16, 8, 7, 0x7F80>, Definition<Fp16, 5, 10, 0x7C00>,
                                   Definition<E4m3, 4, 3, 0x7F>, Definition<E2m1, 2, 1, 8>>;
TYPED_TEST_SUITE(Codecs, Definitions);

TYPED_TEST(Codecs, EveryFiniteCodeRoundTrips) {
  for (int code = 0; code <= TypeParam::kMaxCode; ++code) {
    const float value = TypeParam::decode(code);
    ASSERT_EQ(value, TypeParam::get_magnitude(code)) << code;
    ASSERT_EQ(float_as_uint(TypeParam::decode(code | TypeParam::kSign)), float_as_uint(-value))
        << code;
    ASSERT_TRUE(TypeParam::encodes_to(value, code)) << code;
  }
}

TYPED_TEST(Codecs, EveryOtherCodeIsInfinityOrNan) {
  for (int code = TypeParam::kMaxCode + 1; code < TypeParam::kSign; ++code) {
    const bool is_infinity = TypeParam::kHasInfinity && code == TypeParam::kMaxCode + 1;
    const int expected = is_infinity ? FP_INFINITE : FP_NAN;
    ASSERT_EQ(std::fpclassify(TypeParam::decode(code)), expected) << code;
    ASSERT_EQ(std::fpclassify(TypeParam::decode(code | TypeParam::kSign)), expected) << code;
  }
  EXPECT_EQ(std::isnan(TypeParam::decode(TypeParam::kSign - 1)), TypeParam::kHasNan);
}

TYPED_TEST(Codecs, EncodeRoundsToNearestEven) {
  for (int code = 0; code < TypeParam::kMaxCode; ++code) {
    const auto tie = static_cast<float>(
        (TypeParam::get_magnitude(code) + TypeParam::get_magnitude(code + 1)) / 2);
    ASSERT_TRUE(TypeParam::encodes_to(std::nextafter(tie, 0.0F), code)) << code;
    ASSERT_TRUE(TypeParam::encodes_to(tie, code + code % 2)) << code;
    ASSERT_TRUE(TypeParam::encodes_to(std::nextafter(tie, kInfinity), code + 1)) << code;
  }
}

TYPED_TEST(Codecs, FiniteValuesSaturate) {
  const std::uint32_t max_bits = float_as_uint(TypeParam::decode(TypeParam::kMaxCode));
  for (std::uint32_t bits = float_as_uint(kInfinity) - 1; bits >= max_bits; bits -= 0x1000) {
    ASSERT_TRUE(TypeParam::encodes_to(uint_as_float(bits), TypeParam::kMaxCode)) << bits;
  }
}

TYPED_TEST(Codecs, InfinityIsKeptWhereTheTypeHasIt) {
  EXPECT_TRUE(
      TypeParam::encodes_to(kInfinity, TypeParam::kMaxCode + (TypeParam::kHasInfinity ? 1 : 0)));
}

TYPED_TEST(Codecs, NanIsKeptWhereTheTypeHasIt) {
  for (const float nan : {kNan, -kNan, uint_as_float(0x7F800001), uint_as_float(0xFFFFFFFF)}) {
    EXPECT_EQ(TypeParam::Codec::encode(nan), TypeParam::kHasNan ? TypeParam::kSign - 1 : 0);
  }
}

TEST(E8m0, DecodesToPowersOfTwoAndNan) {
  for (int code = 0; code < 255; ++code) {
    ASSERT_EQ(E8m0::decode(static_cast<std::uint8_t>(code)), std::ldexp(1.0, code - 127)) << code;
  }
  EXPECT_TRUE(std::isnan(E8m0::decode(255)));
}

}  // namespace
}  // namespace mixmla::core
