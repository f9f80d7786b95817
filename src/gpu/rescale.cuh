// Bringing a row of queries or sums into fp16's range.
#pragma once

#include <cstdint>

namespace mixmla::cuda {

/// A power of two that brings values of at most `amax` just under 2^15, so that fp16 holds bf16
/// values exactly down to 2^-31 of the largest; and its inverse.
struct Fp16Scale {
  float factor;
  float inverse;

  __device__ __forceinline__ explicit Fp16Scale(float amax) {
    constexpr int kBias = 127;
    constexpr int kTarget = 14;
    const int exponent = max(static_cast<int>(__float_as_uint(amax) >> 23) - kTarget, 1);
    inverse = __uint_as_float(exponent << 23);
    factor = __uint_as_float((2 * kBias - exponent) << 23);
  }
};

/// In shared memory: a bound on the magnitudes of a row's sums, which lie in several warps.
struct AccBound {
  std::uint32_t bits = 0;  ///< of a float that is not negative, so they order as integers

  __device__ __forceinline__ void update(float magnitude) {
    atomicMax(&bits, __float_as_uint(magnitude));
  }
  __device__ __forceinline__ Fp16Scale rescale() const { return Fp16Scale(__uint_as_float(bits)); }
};

}  // namespace mixmla::cuda
