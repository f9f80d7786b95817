// Wave-level primitives; src/gpu calls a wave a warp. Every lane must call each collective.
#pragma once

#include <bit>
#include <cstdint>

#include "arch/types.cuh"

namespace mixmla::arch {

inline constexpr int kWarpSize = 64;

/// One bit per lane.
using LaneMask = std::uint64_t;

__device__ __forceinline__ int get_lane_index() { return threadIdx.x % kWarpSize; }

/// Orders the memory accesses of the wave's lanes.
__device__ __forceinline__ void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

/// `T` has 32 bits. `source_lane` is taken modulo kWarpSize.
template <class T>
__device__ __forceinline__ T shuffle(T value, int source_lane) {
  return std::bit_cast<T>(__builtin_amdgcn_ds_bpermute(4 * source_lane, std::bit_cast<int>(value)));
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int lane_mask) {
  return shuffle(value, get_lane_index() ^ lane_mask);
}

__device__ __forceinline__ LaneMask ballot(bool predicate) {
  return __builtin_amdgcn_ballot_w64(predicate);
}

__device__ __forceinline__ bool vote_any(bool predicate) { return ballot(predicate) != 0; }
__device__ __forceinline__ bool vote_all(bool predicate) { return ballot(!predicate) == 0; }

/// Reduces `value` over an aligned group of kLanes lanes. Other lanes may be inactive.
template <int kLanes, class T, class Operator>
__device__ __forceinline__ T reduce_in_group(T value, Operator combine) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = combine(value, shuffle_xor(value, distance));
  }
  return value;
}

template <int kLanes>
__device__ __forceinline__ unsigned reduce_max_in_group(unsigned value) {
  return reduce_in_group<kLanes>(value, [](unsigned a, unsigned b) { return a < b ? b : a; });
}

__device__ __forceinline__ unsigned reduce_max(unsigned value) {
  return reduce_max_in_group<kWarpSize>(value);
}

__device__ __forceinline__ unsigned reduce_sum(unsigned value) {
  return reduce_in_group<kWarpSize>(value, [](unsigned a, unsigned b) { return a + b; });
}

/// Returns the inclusive prefix sum of `value` over the wave's lanes.
__device__ __forceinline__ std::int64_t inclusive_sum(std::int64_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int source_lane = get_lane_index() - distance;
    const auto [low, high] = std::bit_cast<uint2>(value);
    const uint2 preceding{shuffle(low, source_lane), shuffle(high, source_lane)};
    if (source_lane >= 0) value += std::bit_cast<std::int64_t>(preceding);
  }
  return value;
}

/// Moves a wave-uniform `value` to a scalar register.
__device__ __forceinline__ int make_warp_uniform(int value) {
  return __builtin_amdgcn_readfirstlane(value);
}

/// Returns `value`, opaque to the compiler, which then hoists nothing that derives from it.
__device__ __forceinline__ int keep_in_register(int value) {
  return shuffle(value, get_lane_index());
}

__device__ __forceinline__ int get_warp_index() {
  return make_warp_uniform(threadIdx.x / kWarpSize);
}

}  // namespace mixmla::arch
