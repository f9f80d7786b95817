// Barriers and fences. CDNA has one barrier per block, at which every wave must arrive.
#pragma once

#include <cstdint>

#include "arch/warp.cuh"

namespace mixmla::arch {

/// A block barrier that orders only LDS accesses, so global loads stay in flight across it.
__device__ __forceinline__ void sync_shared() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

// Each XCD has its own L2. A release writes its dirty lines back, and an acquire invalidates it.

__device__ __forceinline__ void release_to_device() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
}

__device__ __forceinline__ void acquire_from_device() {
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
}

/// The compiler moves no instruction across this, which bounds the registers that it needs.
__device__ __forceinline__ void scheduling_fence() { __builtin_amdgcn_sched_barrier(0); }

/// The kernels of a HIP stream do not overlap.
__device__ __forceinline__ void wait_grid_dependency() {}

/// The block's barrier, under the two interfaces through which src/gpu uses one.
struct NamedBarrier {
  __device__ __forceinline__ static void sync() { __syncthreads(); }
};

struct Mbarrier {
  __device__ __forceinline__ static void init(std::uint32_t /*arrival_count*/) {}
  __device__ __forceinline__ static void sync(std::uint32_t /*phase*/) { __syncthreads(); }
};

}  // namespace mixmla::arch
