// Scaling of a query row or an accumulator row into fp16's range.
#pragma once

#include <cstdint>

namespace mixmla::released::cuda {

/// `factor` is a power of two that scales magnitudes up to `amax` to just under 2^15, so that fp16
/// holds bf16 values exactly down to 2^-31 of `amax`. `inverse` is 1 / `factor`.
struct Fp16Scale {
  float factor;
  float inverse;

  __device__ __forceinline__ explicit Fp16Scale(float amax) {
    constexpr int kBias = 127;
    constexpr int kTargetExponent = 14;
    const int exponent = max(static_cast<int>(__float_as_uint(amax) >> 23) - kTargetExponent, 1);
    inverse = __uint_as_float(exponent << 23);
    factor = __uint_as_float((2 * kBias - exponent) << 23);
  }
};

/// An upper bound, in shared memory, on the magnitudes in a row of `acc_o`, which spans several
/// warps.
struct AccBound {
  std::uint32_t bits = 0;  ///< of a non-negative float, so they order as integers

  __device__ __forceinline__ void update(float magnitude) {
    atomicMax(&bits, __float_as_uint(magnitude));
  }
  __device__ __forceinline__ Fp16Scale get_fp16_scale() const {
    return Fp16Scale(__uint_as_float(bits));
  }
};

}  // namespace mixmla::released::cuda
