// Asynchronous copies from global to shared memory.
#pragma once

#include <cstdint>

#include "cuda_released/cuda/arch/sync.cuh"

namespace mixmla::released::cuda::arch {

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
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(get_shared_address(&barrier))
               : "memory");
}

/// Waits for all of this thread's cp.async copies.
__device__ __forceinline__ void cp_async_wait_all() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// If `predicate`, loads two pairs of floats that another block may be writing. Each pair is one
/// atomic 64-bit load.
__device__ __forceinline__ void load_relaxed_if(bool predicate, float4& value, const void* global) {
  asm volatile(
      "{.reg .pred p; .reg .b64 low, high; setp.ne.b32 p, %5, 0;"
      " mov.b64 low, {%0, %1}; mov.b64 high, {%2, %3};"
      " @p ld.relaxed.gpu.global.v2.b64 {low, high}, [%4];"
      " mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high;}"
      : "+f"(value.x), "+f"(value.y), "+f"(value.z), "+f"(value.w)
      : "l"(global), "r"(int{predicate})
      : "memory");
}

/// Discards an aligned 128-byte L2 line without write-back. Its contents become undefined.
__device__ __forceinline__ void discard_line(const void* global) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(global) : "memory");
}

__device__ __forceinline__ void prefetch_to_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// The functions below require sm_90.

/// Adds `bytes` of bulk copies to the transaction count that the phase of `barrier` waits for.
__device__ __forceinline__ void expect_tx(Mbarrier& barrier, std::uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(get_shared_address(&barrier)),
               "r"(bytes)
               : "memory");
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

/// Both addresses and `bytes` must be multiples of 16.
__device__ __forceinline__ void cp_async_bulk(void* shared, const void* global, std::uint32_t bytes,
                                              Mbarrier& barrier, std::uint64_t policy) {
  asm volatile(
#if __CUDA_ARCH__ >= 1200  // where a cluster destination costs a device system call
      "cp.async.bulk.shared::cta"
#else
      "cp.async.bulk.shared::cluster"
#endif
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(get_shared_address(shared)),
      "l"(global), "r"(bytes), "r"(get_shared_address(&barrier)), "l"(policy)
      : "memory");
}

}  // namespace mixmla::released::cuda::arch
