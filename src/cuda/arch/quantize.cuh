// The intrinsics with which gpu/cache_row.cuh and gpu/quantized_chunk.cuh quantize a row.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "core/numeric_types.hpp"

namespace mixmla::arch {

/// Returns core::E4m3::encode of `low` and `high` in the low and the high byte.
__device__ __forceinline__ std::uint16_t encode_e4m3x2(float low, float high) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
#else
  return core::E4m3::encode(low) | core::E4m3::encode(high) << 8;
#endif
}

/// Clamps `value` to [0, 1].
__device__ __forceinline__ float saturate(float value) { return __saturatef(value); }

__device__ __forceinline__ std::uint32_t min3(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  return __vimin3_u32(a, b, c);
}

/// Returns the upper 32 bits of the 64-bit value high:low, shifted left by `shift` < 32.
__device__ __forceinline__ std::uint32_t funnel_shift_left(std::uint32_t low, std::uint32_t high,
                                                           int shift) {
  return __funnelshift_l(low, high, shift);
}

/// Returns the maximum of `value` over an aligned group of kLanes lanes. The group's lanes must be
/// converged; other lanes of the warp may be inactive.
template <int kLanes>
__device__ __forceinline__ std::uint32_t reduce_max_in_group(std::uint32_t value) {
  const unsigned active = __activemask();  // a mask for each group would cost a MATCH instruction
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2)
    value = max(value, __shfl_xor_sync(active, value, step));
  return value;
}

}  // namespace mixmla::arch
