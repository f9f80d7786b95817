// Warp-level primitives. Every lane of the warp must call each collective.
#pragma once

#include <cuda/ptx>

#include <cstdint>

namespace mixmla::arch {

inline constexpr int kWarpSize = 32;

/// One bit per lane.
using LaneMask = std::uint32_t;
inline constexpr LaneMask kFullMask = 0xffffffff;

__device__ __forceinline__ int get_lane_index() {
  const int lane = static_cast<int>(::cuda::ptx::get_sreg_laneid());
  __builtin_assume(lane >= 0 && lane < kWarpSize);
  return lane;
}

/// Rereads threadIdx.x, so that no value derived from it stays live outside the caller's scope.
__device__ __forceinline__ unsigned read_thread_index() {
  unsigned index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ void sync_warp() { __syncwarp(); }

template <class T>
__device__ __forceinline__ T shuffle(T value, int source_lane) {
  return __shfl_sync(kFullMask, value, source_lane);
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(kFullMask, value, lane_mask);
}

template <class T>
__device__ __forceinline__ T shuffle_up(T value, int distance) {
  return __shfl_up_sync(kFullMask, value, distance);
}

__device__ __forceinline__ bool vote_any(bool predicate) {
  return __any_sync(kFullMask, predicate) != 0;
}

__device__ __forceinline__ bool vote_all(bool predicate) {
  return __all_sync(kFullMask, predicate) != 0;
}

__device__ __forceinline__ LaneMask ballot(bool predicate) {
  return __ballot_sync(kFullMask, predicate);
}

__device__ __forceinline__ unsigned reduce_sum(unsigned value) {
  return __reduce_add_sync(kFullMask, value);
}

__device__ __forceinline__ unsigned reduce_max(unsigned value) {
  return __reduce_max_sync(kFullMask, value);
}

/// Returns the inclusive prefix sum of `value` over the warp's lanes.
__device__ __forceinline__ std::int64_t inclusive_sum(std::int64_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    asm volatile(
        "{.reg .b32 low, high; .reg .b64 below; .reg .pred exists; mov.b64 {low, high}, %0;"
        " shfl.sync.up.b32 low|exists, low, %1, 0, -1; shfl.sync.up.b32 high, high, %1, 0, -1;"
        " mov.b64 below, {low, high}; @exists add.s64 %0, %0, below;}"
        : "+l"(value)
        : "r"(distance));
  }
  return value;
}

/// Tells the compiler that `value` is warp-uniform, so that branches on it do not diverge.
__device__ __forceinline__ int make_warp_uniform(int value) { return shuffle(value, 0); }

__device__ __forceinline__ int get_warp_index() {
  return make_warp_uniform(threadIdx.x / kWarpSize);
}

/// Returns `value`, opaque to the compiler, so that a hot loop keeps it in a register instead of
/// rematerializing it.
__device__ __forceinline__ int keep_in_register(int value) {
  return shuffle(value, get_lane_index());
}

template <class T>
__device__ __forceinline__ T* keep_in_register(T* shared) {
  const std::uint32_t address =
      keep_in_register(static_cast<int>(__cvta_generic_to_shared(shared)));
  return static_cast<T*>(__builtin_assume_aligned(__cvta_shared_to_generic(address), alignof(T)));
}

/// keep_in_register for a warp-uniform pointer.
template <class T>
__device__ __forceinline__ T* keep_in_uniform_register(T* shared) {
  const std::uint32_t address =
      make_warp_uniform(static_cast<int>(__cvta_generic_to_shared(shared)));
  return static_cast<T*>(__builtin_assume_aligned(__cvta_shared_to_generic(address), alignof(T)));
}

}  // namespace mixmla::arch
