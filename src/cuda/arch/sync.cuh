// Barriers, programmatic dependent launch (PDL) and register reallocation.
#pragma once

#include <cuda/ptx>

#include <cstdint>

#include "arch/warp.cuh"

namespace mixmla::arch {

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

}  // namespace mixmla::arch
