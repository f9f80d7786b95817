// Asynchronous copies from global to shared memory.
#pragma once

#include <cstdint>

#include "arch/sync.cuh"

namespace mixmla::arch {

__device__ __forceinline__ std::uint32_t get_shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Vector stores through a pointer from keep_in_register, whose alignment the compiler loses.

__device__ __forceinline__ void store_shared(float4* destination, float4 value) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(get_shared_address(destination)),
               "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

__device__ __forceinline__ void store_shared(void* destination, std::uint32_t first,
                                             std::uint32_t second) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(get_shared_address(destination)),
               "r"(first), "r"(second)
               : "memory");
}

/// Copies 16 bytes asynchronously, bypassing L1.
__device__ __forceinline__ void cp_async_16(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(get_shared_address(shared)),
               "l"(global)
               : "memory");
}

/// Keeps the phase of `barrier` from completing until this thread's cp_async_16 copies complete.
__device__ __forceinline__ void cp_async_arrive(Mbarrier& barrier) {
  ::cuda::ptx::cp_async_mbarrier_arrive(&barrier.state);
}

/// Waits for all of this thread's cp.async copies.
__device__ __forceinline__ void cp_async_wait_all() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// The functions below require sm_90.

/// Adds `bytes` of bulk copies to the transaction count that the phase of `barrier` waits for.
__device__ __forceinline__ void expect_tx(Mbarrier& barrier, std::uint32_t bytes) {
  ::cuda::ptx::mbarrier_expect_tx(::cuda::ptx::sem_relaxed, ::cuda::ptx::scope_cta,
                                  ::cuda::ptx::space_shared, &barrier.state, bytes);
}

/// Returns an L2 cache policy: evict_first if `read_once`, else evict_normal.
__device__ __forceinline__ std::uint64_t make_l2_policy(bool read_once) {
  std::uint64_t policy = 0;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

/// Both addresses and `bytes` must be multiples of 16. With a `shared::cluster` destination, sm_120
/// would make a system call instead.
__device__ __forceinline__ void cp_async_bulk(void* shared, const void* global, std::uint32_t bytes,
                                              Mbarrier& barrier, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(get_shared_address(shared)),
      "l"(global), "r"(bytes), "r"(get_shared_address(&barrier)), "l"(policy)
      : "memory");
}

}  // namespace mixmla::arch
