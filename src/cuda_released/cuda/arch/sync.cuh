// Barriers, programmatic dependent launch (PDL) and register reallocation.
#pragma once

#include <cuda/ptx>

#include <cstdint>

namespace mixmla::released::cuda::arch {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kFullMask = 0xffffffff;

__device__ __forceinline__ int get_lane_index() {
  const int lane = static_cast<int>(::cuda::ptx::get_sreg_laneid());
  __builtin_assume(lane >= 0 && lane < kWarpSize);
  return lane;
}

/// The broadcast tells the compiler that the value, and every branch on it, is warp-uniform.
__device__ __forceinline__ int get_warp_index() {
  return __shfl_sync(kFullMask, threadIdx.x / kWarpSize, 0);
}

/// Returns `value`, opaque to the compiler, so that a hot loop keeps it in a register instead of
/// rematerializing it.
__device__ __forceinline__ int keep_in_register(int value) {
  return __shfl_sync(kFullMask, value, get_lane_index());
}

__device__ __forceinline__ float keep_in_register(float value) {
  return __shfl_sync(kFullMask, value, get_lane_index());
}

template <int kAlignment, class T>
__device__ __forceinline__ T* keep_in_register(T* shared) {
  const std::uint32_t address =
      keep_in_register(static_cast<int>(__cvta_generic_to_shared(shared)));
  return static_cast<T*>(__builtin_assume_aligned(__cvta_shared_to_generic(address), kAlignment));
}

/// keep_in_register for a warp-uniform pointer.
template <class T>
__device__ __forceinline__ T* keep_in_uniform_register(T* shared) {
  const std::uint32_t address =
      __shfl_sync(kFullMask, static_cast<int>(__cvta_generic_to_shared(shared)), 0);
  return static_cast<T*>(__builtin_assume_aligned(__cvta_shared_to_generic(address), alignof(T)));
}

template <class T>
__device__ __forceinline__ T* keep_in_register(T* shared) {
  return keep_in_register<alignof(T)>(shared);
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

/// ptxas moves no instruction across `pmevent`, which has no effect outside a profiler.
__device__ __forceinline__ void scheduling_fence() { asm volatile("pmevent 0;"); }

/// PDL: waits until the stream's previous kernel has finished and its writes are visible, then lets
/// the dependent kernel launch.
__device__ __forceinline__ void wait_grid_dependency() {
#if __CUDA_ARCH__ >= 900
  scheduling_fence();  // keeps the prologue before the wait, where it overlaps the previous kernel
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Spins until `cycles` have passed since clock() gave `start`.
__device__ __forceinline__ void spin_for_cycles(unsigned start, unsigned cycles) {
  while (static_cast<unsigned>(clock()) - start < cycles) {
  }
}

/// A named barrier of `thread_count` threads. ID 0 is __syncthreads().
struct NamedBarrier {
  int id;
  int thread_count;

  __device__ __forceinline__ void sync() const {
    asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(thread_count) : "memory");
  }
  /// Slightly faster than sync(), but all waiting warps must execute the same instruction.
  __device__ __forceinline__ void sync_aligned() const {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(thread_count) : "memory");
  }
  __device__ __forceinline__ void arrive() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(thread_count) : "memory");
  }
};

/// An mbarrier in shared memory. Unlike a NamedBarrier, waiters do not wait for each other.
struct Mbarrier {
  std::uint64_t state;

  __device__ __forceinline__ void init(std::uint32_t arrival_count) {
    ::cuda::ptx::mbarrier_init(&state, arrival_count);
  }
  __device__ __forceinline__ void arrive() { ::cuda::ptx::mbarrier_arrive(&state); }

  /// Makes one arrival for the whole warp.
  __device__ __forceinline__ void arrive_as_warp() {
    __syncwarp();
    if (get_lane_index() == 0) arrive();
  }

  /// Waits until the phase of parity `phase` has completed. On a new mbarrier, wait(1) returns at
  /// once.
  __device__ __forceinline__ void wait(std::uint32_t phase) {
#if __CUDA_ARCH__ >= 900
    while (!::cuda::ptx::mbarrier_try_wait_parity(&state, phase)) {
    }
#else
    while (!::cuda::ptx::mbarrier_test_wait_parity(&state, phase)) {
    }
#endif
  }

  __device__ __forceinline__ void sync(std::uint32_t phase) {
    arrive();
    wait(phase);
  }
};

/// The stage index and phase parity in a pipeline of `kStages` stages.
template <int kStages>
struct PipelineState {
  int index = 0;
  std::uint32_t phase = 0;

  __device__ __forceinline__ void advance(int count = 1) {
    index += count;
    if constexpr ((kStages & (kStages - 1)) == 0) {
      phase ^= unsigned(index) / kStages;
      index &= kStages - 1;
    } else if (index >= kStages) {
      index -= kStages;
      phase ^= 1;
    }
  }
};

/// Orders this thread's shared-memory writes before later accesses by bulk copies and wgmma.
__device__ __forceinline__ void fence_proxy_async() {
#if __CUDA_ARCH__ >= 900
  ::cuda::ptx::fence_proxy_async(::cuda::ptx::space_shared);
#endif
}

/// Lower or raise the warpgroup's registers per thread to `kRegisters`. No-ops except on sm_90a.
template <int kRegisters>
__device__ __forceinline__ void dealloc_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
#endif
}

template <int kRegisters>
__device__ __forceinline__ void alloc_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
#endif
}

}  // namespace mixmla::released::cuda::arch
