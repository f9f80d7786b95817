// Codecs of the numeric types, for host and device code. Encoders round to nearest even and
// saturate: a finite value never becomes infinite. They use selects instead of branches, so loops
// over them vectorize.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/macros.hpp"
#include "mixmla/types.hpp"

namespace mixmla::released::core {

inline constexpr int kFp32MantissaBits = 23;
inline constexpr std::uint32_t kFp32MantissaMask = (1U << kFp32MantissaBits) - 1;
inline constexpr int kFp32Bias = 127;
inline constexpr std::uint32_t kFp32InfinityBits = 0x7F800000;
inline constexpr std::uint32_t kFp32NanBits = 0x7FC00000;

MIXMLA_INLINE std::uint32_t float_as_uint(float value) {
  std::uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

MIXMLA_INLINE float uint_as_float(std::uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/// Returns the bits of abs(value). As integers they order like the magnitudes, with NaN above
/// infinity.
MIXMLA_INLINE std::uint32_t get_magnitude_bits(float value) {
  return float_as_uint(value) & 0x7FFFFFFFU;
}

/// Returns the bits of abs(value), or 0 if `value` is not finite.
MIXMLA_INLINE std::uint32_t get_finite_magnitude_bits(float value) {
  const std::uint32_t magnitude = get_magnitude_bits(value);
  // A bit mask, because GCC does not vectorize a max reduction over a select.
  return magnitude & (static_cast<std::int32_t>(magnitude - kFp32InfinityBits) >> 31);
}

/// Returns floor(log2(value)) for a positive, normal `value`.
MIXMLA_INLINE constexpr int get_exponent(float value) {
  return static_cast<int>(std::bit_cast<std::uint32_t>(value) >> kFp32MantissaBits) - kFp32Bias;
}

/// Returns 2^exponent, for an exponent in [-126, 127].
MIXMLA_INLINE float power_of_two(int exponent) {
  return uint_as_float(static_cast<std::uint32_t>(exponent + kFp32Bias) << kFp32MantissaBits);
}

/// The finite magnitudes of a floating-point type with a narrower exponent than fp32's.
template <int kMantissaBits, int kBias, std::uint32_t kMaxCode>
struct Minifloat {
  static constexpr int kShift = kFp32MantissaBits - kMantissaBits;
  static constexpr std::uint32_t kRebias = std::uint32_t{kFp32Bias - kBias} << kMantissaBits;
  static constexpr std::uint32_t kFirstNormal = 1U << kMantissaBits;
  static constexpr int kSubnormalExponent = 1 - kBias - kMantissaBits;

  MIXMLA_INLINE static std::uint32_t decode(std::uint32_t code) {
    const float subnormal =
        static_cast<float>(static_cast<int>(code)) * power_of_two(kSubnormalExponent);
    return code < kFirstNormal ? float_as_uint(subnormal) : (code + kRebias) << kShift;
  }

  MIXMLA_INLINE static std::uint32_t encode(std::uint32_t magnitude) {
    // One ulp of `rounding_bias` equals the subnormal step, so adding it rounds to that grid.
    const float rounding_bias = power_of_two(kSubnormalExponent + kFp32MantissaBits);
    const std::uint32_t subnormal =
        float_as_uint(uint_as_float(magnitude) + rounding_bias) - float_as_uint(rounding_bias);
    const std::uint32_t half = (1U << (kShift - 1)) - 1 + ((magnitude >> kShift) & 1);
    const std::uint32_t normal = ((magnitude + half) >> kShift) - kRebias;
    const std::uint32_t code = magnitude < (kFirstNormal + kRebias) << kShift ? subnormal : normal;
    return code < kMaxCode ? code : kMaxCode;
  }
};

/// The identity, for code that is generic over the element type.
struct Fp32 {
  using Code = float;

  MIXMLA_INLINE static float decode(Code code) { return code; }
  MIXMLA_INLINE static Code encode(float value) { return value; }
};

/// The upper half of an fp32. Infinities are kept.
struct Bf16 {
  using Code = std::uint16_t;
  static constexpr std::uint32_t kMaxCode = 0x7F7F;
  static constexpr std::uint32_t kInfinityCode = 0x7F80;
  static constexpr std::uint32_t kNanCode = 0x7FFF;

  MIXMLA_INLINE static float decode(Code code) { return uint_as_float(std::uint32_t{code} << 16); }

  MIXMLA_INLINE static Code encode(float value) {
    const std::uint32_t magnitude = get_magnitude_bits(value);
    const std::uint32_t rounded = (magnitude + 0x7FFF + ((magnitude >> 16) & 1)) >> 16;
    const std::uint32_t limit = magnitude == kFp32InfinityBits ? kInfinityCode : kMaxCode;
    const std::uint32_t code =
        (float_as_uint(value) >> 16 & 0x8000) | (rounded < limit ? rounded : limit);
    return static_cast<Code>(magnitude > kFp32InfinityBits ? kNanCode : code);
  }
};

/// IEEE binary16. Infinities are kept.
struct Fp16 {
  using Code = std::uint16_t;
  using Finite = Minifloat<10, 15, 0x7BFF>;
  static constexpr std::uint32_t kInfinityCode = 0x7C00;
  static constexpr std::uint32_t kNanCode = 0x7FFF;

  MIXMLA_INLINE static float decode(Code code) {
    const std::uint32_t magnitude = code & 0x7FFFU;
    const std::uint32_t special = magnitude >= kInfinityCode ? kFp32InfinityBits : 0;
    return uint_as_float((code & 0x8000U) << 16 | Finite::decode(magnitude) | special);
  }

  MIXMLA_INLINE static Code encode(float value) {
    const std::uint32_t magnitude = get_magnitude_bits(value);
    const std::uint32_t finite = Finite::encode(magnitude);
    const std::uint32_t code = (float_as_uint(value) >> 16 & 0x8000) |
                               (magnitude == kFp32InfinityBits ? kInfinityCode : finite);
    return static_cast<Code>(magnitude > kFp32InfinityBits ? kNanCode : code);
  }
};

/// OCP e4m3fn. It has no infinity, so an infinite value saturates.
struct E4m3 {
  using Code = std::uint8_t;
  using Finite = Minifloat<3, 7, 0x7E>;
  static constexpr float kMax = 448;
  static constexpr std::uint32_t kNanCode = 0x7F;

  MIXMLA_INLINE static float decode(Code code) {
    const std::uint32_t magnitude = code & 0x7FU;
    const std::uint32_t special = magnitude == kNanCode ? kFp32NanBits : 0;
    return uint_as_float((code & 0x80U) << 24 | Finite::decode(magnitude) | special);
  }

  MIXMLA_INLINE static Code encode(float value) {
    const std::uint32_t magnitude = get_magnitude_bits(value);
    const std::uint32_t code = (float_as_uint(value) >> 24 & 0x80) | Finite::encode(magnitude);
    return static_cast<Code>(magnitude > kFp32InfinityBits ? kNanCode : code);
  }
};

/// OCP e2m1 in a low nibble: 0, 0.5, 1, 1.5, 2, 3, 4 or 6, and a sign. It has no NaN, so NaN
/// encodes as 0 and the block's scale must store it.
struct E2m1 {
  using Code = std::uint8_t;
  using Finite = Minifloat<1, 1, 0x7>;
  static constexpr int kBits = 4;
  static constexpr float kMax = 6;

  /// Ignores the high nibble.
  MIXMLA_INLINE static float decode(Code code) {
    return uint_as_float((code & 0x8U) << 28 | Finite::decode(code & 0x7U));
  }

  MIXMLA_INLINE static Code encode(float value) {
    const std::uint32_t magnitude = get_magnitude_bits(value);
    const std::uint32_t code = (float_as_uint(value) >> 28 & 0x8) | Finite::encode(magnitude);
    return static_cast<Code>(magnitude > kFp32InfinityBits ? 0 : code);
  }
};

/// OCP e8m0: 2^(code - 127), or NaN. There is no encoder: a ScaleRule computes the codes.
struct E8m0 {
  using Code = std::uint8_t;
  static constexpr std::uint32_t kNanCode = 0xFF;

  MIXMLA_INLINE static float decode(Code code) {
    // Codes 0 and 255 set the top mantissa bit: 2^-127 is subnormal in fp32, and NaN is not
    // infinity.
    const std::uint32_t first_bit = code == 0 || code == kNanCode ? 0x400000 : 0;
    return uint_as_float(std::uint32_t{code} << kFp32MantissaBits | first_bit);
  }
};

/// Specialized for each DType that a cache can hold.
template <DType kDType>
struct CodecMap;
template <>
struct CodecMap<DType::fp32> : std::type_identity<Fp32> {};
template <>
struct CodecMap<DType::bf16> : std::type_identity<Bf16> {};
template <>
struct CodecMap<DType::fp16> : std::type_identity<Fp16> {};
template <>
struct CodecMap<DType::e4m3> : std::type_identity<E4m3> {};
template <>
struct CodecMap<DType::e2m1x2> : std::type_identity<E2m1> {};
template <>
struct CodecMap<DType::e8m0> : std::type_identity<E8m0> {};

template <DType kDType>
using CodecFor = typename CodecMap<kDType>::type;

/// Returns the bits of one value of a DType that a cache can hold. `e2m1x2` packs two in a byte,
/// with the even column in the low nibble.
constexpr int get_element_bits(DType dtype) {
  if (dtype == DType::fp32) return 32;
  if (dtype == DType::bf16 || dtype == DType::fp16) return 16;
  return dtype == DType::e2m1x2 ? 4 : 8;
}

/// Returns the bytes that `num_values` values of `dtype` occupy.
constexpr int count_bytes(DType dtype, int num_values) {
  return num_values * get_element_bits(dtype) / 8;
}

}  // namespace mixmla::released::core
