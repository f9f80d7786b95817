// How a writer derives a scale from the values that share it. Readers accept any scale.
//
// A ScaleRuleImpl, for element codec `Element` and scale codec `Scale`, has:
//   get_amax_operand(value)   the bits that `value` contributes to the unsigned max, `amax_bits`
//   compute_scale(amax_bits)  the scale's code
//   divide(value, scale)      value / scale, for a code from compute_scale
//   kPowerOfTwo               whether scales are powers of two; get_reciprocal(scale) is then exact
#pragma once

#include <bit>
#include <cstdint>

#include "core/macros.hpp"
#include "cuda_released/core/math.hpp"
#include "cuda_released/core/numeric_types.hpp"

namespace mixmla::released::core {

enum class ScaleRule : std::uint8_t {
  none,
  amax_ratio,           ///< amax / the largest element
  ceil_power_of_two,    ///< that ratio, rounded up to a power of two
  rounded_power_of_two  ///< AITER's MX rule, under which the amax may saturate
};

template <ScaleRule kRule, class Element, class Scale>
struct ScaleRuleImpl {};

template <class Element>
struct ScaleRuleImpl<ScaleRule::amax_ratio, Element, Fp32> {
  static constexpr bool kPowerOfTwo = false;

  /// Returns 0 for infinity and NaN, which would otherwise cost every other value its precision.
  MIXMLA_INLINE static std::uint32_t get_amax_operand(float value) {
    return get_finite_magnitude_bits(value);
  }

  MIXMLA_INLINE static float compute_scale(std::uint32_t amax_bits) {
    const float scale = uint_as_float(amax_bits) / Element::kMax;
    return scale == 0 ? 1 : scale;
  }

  /// A true division: multiplying by the reciprocal rounds some ties the other way.
  MIXMLA_INLINE static float divide(float value, float scale) { return value / scale; }
};

/// Other libraries' readers round the scale to bf16 or e8m0, and both hold a power of two exactly.
template <class Element>
struct ScaleRuleImpl<ScaleRule::ceil_power_of_two, Element, Fp32> {
  static constexpr bool kPowerOfTwo = true;

  /// Returns 0 for infinity and NaN.
  MIXMLA_INLINE static std::uint32_t get_amax_operand(float value) {
    return get_finite_magnitude_bits(value);
  }

  /// Returns the smallest power of two that is at least amax / Element::kMax, or 1 if amax is 0.
  MIXMLA_INLINE static float compute_scale(std::uint32_t amax_bits) {
    // Adding kCarry increments the exponent if amax's mantissa is above that of Element::kMax.
    constexpr std::uint32_t kCarry =
        kFp32MantissaMask & ~std::bit_cast<std::uint32_t>(Element::kMax);
    constexpr int kElementExponent = get_exponent(Element::kMax);
    constexpr int kMinExponent = 1 - kFp32Bias;
    constexpr int kMaxExponent = kFp32Bias - kElementExponent;  // every code stays finite
    const int exponent =
        static_cast<int>((amax_bits + kCarry) >> kFp32MantissaBits) - kFp32Bias - kElementExponent;
    if (amax_bits == 0) return 1;
    return power_of_two(clamp(exponent, kMinExponent, kMaxExponent));
  }

  MIXMLA_INLINE static float get_reciprocal(float scale) {
    return uint_as_float(2 * float_as_uint(1) - float_as_uint(scale));
  }

  MIXMLA_INLINE static float divide(float value, float scale) {
    return value * get_reciprocal(scale);
  }
};

template <class Element>
struct ScaleRuleImpl<ScaleRule::rounded_power_of_two, Element, E8m0> {
  static constexpr bool kPowerOfTwo = true;

  /// NaN orders above every other value, because only the scale can store it.
  MIXMLA_INLINE static std::uint32_t get_amax_operand(float value) {
    return get_magnitude_bits(value);
  }

  /// Rounds amax to a power of two, upwards from a mantissa of 1.75, and maps that to the exponent
  /// of Element::kMax. For e2m1, amax / scale is in [3.5, 7) unless the code clamps at 0.
  MIXMLA_INLINE static std::uint8_t compute_scale(std::uint32_t amax_bits) {
    constexpr std::uint32_t kQuarter = 1U << (kFp32MantissaBits - 2);
    constexpr std::uint32_t kElementExponent = get_exponent(Element::kMax);
    const std::uint32_t exponent = (amax_bits + kQuarter) >> kFp32MantissaBits;
    const std::uint32_t code = exponent > kElementExponent ? exponent - kElementExponent : 0;
    return static_cast<std::uint8_t>(amax_bits > kFp32InfinityBits ? E8m0::kNanCode : code);
  }

  /// Code 254 - c is the reciprocal of code c, and NaN (255) wraps to itself.
  MIXMLA_INLINE static float get_reciprocal(std::uint8_t scale) {
    return E8m0::decode(static_cast<std::uint8_t>(2 * kFp32Bias - scale));
  }

  MIXMLA_INLINE static float divide(float value, std::uint8_t scale) {
    return value * get_reciprocal(scale);
  }
};

}  // namespace mixmla::released::core
