// The operations with which gpu/cache_row.cuh and gpu/quantized_chunk.cuh quantize a row.
#pragma once

#include <cstdint>

#include "arch/warp.cuh"
#include "core/numeric_types.hpp"

namespace mixmla::arch {

/// Returns core::E4m3::encode of `low` and `high` in the low and the high byte. gfx942's fp8
/// instructions are for e4m3fnuz, another type.
__device__ __forceinline__ std::uint16_t encode_e4m3x2(float low, float high) {
  return core::E4m3::encode(low) | core::E4m3::encode(high) << 8;
}

/// Clamps `value` to [0, 1].
__device__ __forceinline__ float saturate(float value) { return fminf(fmaxf(value, 0), 1); }

__device__ __forceinline__ std::uint32_t min3(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  return min(min(a, b), c);
}

/// Returns the upper 32 bits of the 64-bit value high:low, shifted left by `shift` < 32.
__device__ __forceinline__ std::uint32_t funnel_shift_left(std::uint32_t low, std::uint32_t high,
                                                           int shift) {
  return __funnelshift_l(low, high, shift);
}

}  // namespace mixmla::arch
