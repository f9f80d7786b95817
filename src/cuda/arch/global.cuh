// Global-memory accesses that synchronize blocks, and cache control.
#pragma once

#include <cuda/atomic>

#include <cstdint>

namespace mixmla::arch {

/// Lets the compiler use global instead of generic addressing.
__device__ __forceinline__ void assume_global(const void* pointer) {
  __builtin_assume(__isGlobal(pointer));
}

/// An atomic view of a word that all blocks of the device may access.
using DeviceAtomicRef = ::cuda::atomic_ref<std::uint32_t, ::cuda::thread_scope_device>;
using MemoryOrder = ::cuda::memory_order;

// Relaxed accesses at device scope, for data that one block polls while another writes it. Each
// 32-bit element is atomic by itself, and the elements of a vector are unordered.

/// Leaves `value` unchanged unless `predicate`.
__device__ __forceinline__ void load_relaxed_if(bool predicate, uint4& value, const void* global) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, "
      "[%4];}"
      : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
      : "l"(global), "r"(int{predicate})
      : "memory");
}

__device__ __forceinline__ void store_relaxed_if(bool predicate, void* global, uint4 value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, "
      "%4};}" ::"l"(global),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(int{predicate})
      : "memory");
}

__device__ __forceinline__ void store_relaxed(void* global, float first, float second) {
  asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(global), "f"(first), "f"(second)
               : "memory");
}

__device__ __forceinline__ void store_relaxed(void* global, float value) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(global), "f"(value) : "memory");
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

}  // namespace mixmla::arch
