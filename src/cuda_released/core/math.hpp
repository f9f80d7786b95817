// Integer and floating-point helpers for host and device code.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/macros.hpp"

#ifdef MIXMLA_DEVICE_CODE
#include "cuda_released/cuda/arch/math.cuh"  // from the GPU vendor's directory, which its build adds to the include path
#endif

namespace mixmla::released::core {

inline constexpr float kLog2e = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

/// Returns ceil(a / b) for a >= 0 and b > 0, without overflow.
template <class Int>
MIXMLA_INLINE constexpr Int ceil_div(Int a, Int b) {
  return a > 0 ? (a - 1) / b + 1 : 0;
}

/// Returns stride * count for count >= 0. The unsigned operand halves the instructions on a GPU.
MIXMLA_INLINE constexpr std::int64_t multiply_stride(std::int64_t stride, int count) {
  return stride * static_cast<std::uint32_t>(count);
}

/// Returns by value: std::clamp returns a reference, which costs device code a stack frame.
MIXMLA_INLINE constexpr int clamp(int value, int low, int high) {
  if (value < low) return low;
  return value < high ? value : high;
}

// The fast_* functions are deterministic and accurate to a few ulp. On a GPU each uses one
// special-function instruction, which flushes subnormals to zero.

MIXMLA_INLINE float fast_divide(float a, float b) {
#ifdef MIXMLA_DEVICE_CODE
  return a * arch::fast_reciprocal(b);
#else
  return a / b;
#endif
}

MIXMLA_INLINE float fast_exp2(float x) {
#ifdef MIXMLA_DEVICE_CODE
  return arch::fast_exp2(x);
#else
  return exp2f(x);
#endif
}

/// For x near 1 the error bound is absolute, not relative.
MIXMLA_INLINE float fast_log2(float x) {
#ifdef MIXMLA_DEVICE_CODE
  return arch::fast_log2(x);
#else
  return log2f(x);
#endif
}

}  // namespace mixmla::released::core
