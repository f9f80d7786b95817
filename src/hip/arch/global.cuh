// Global-memory accesses that synchronize blocks.
#pragma once

#include <cstdint>

#include "arch/types.cuh"

namespace mixmla::arch {

/// The compiler infers the address space of pointers that derive from kernel arguments.
__device__ __forceinline__ void assume_global(const void* /*pointer*/) {}

enum class MemoryOrder : int {
  relaxed = __ATOMIC_RELAXED,
  acquire = __ATOMIC_ACQUIRE,
  acq_rel = __ATOMIC_ACQ_REL
};

/// An atomic view of a word that all blocks of the device may access.
class DeviceAtomicRef {
 public:
  __device__ __forceinline__ explicit DeviceAtomicRef(std::uint32_t& word) : word_(&word) {}

  __device__ __forceinline__ std::uint32_t load(MemoryOrder order) const {
    return __hip_atomic_load(word_, static_cast<int>(order), __HIP_MEMORY_SCOPE_AGENT);
  }
  __device__ __forceinline__ void store(std::uint32_t value, MemoryOrder order) const {
    __hip_atomic_store(word_, value, static_cast<int>(order), __HIP_MEMORY_SCOPE_AGENT);
  }
  __device__ __forceinline__ std::uint32_t fetch_add(std::uint32_t value, MemoryOrder order) const {
    return __hip_atomic_fetch_add(word_, value, static_cast<int>(order), __HIP_MEMORY_SCOPE_AGENT);
  }

 private:
  std::uint32_t* word_;
};

// The accesses to partial results. They are plain, because no block polls a partial: a reader
// acquires the SplitBarrier's counter after every writer has released it.

__device__ __forceinline__ void load_relaxed_if(bool predicate, uint4& value, const void* global) {
  if (predicate) value = *static_cast<const uint4*>(global);
}

__device__ __forceinline__ void store_relaxed_if(bool predicate, void* global, uint4 value) {
  if (predicate) *static_cast<uint4*>(global) = value;
}

__device__ __forceinline__ void store_relaxed(void* global, float first, float second) {
  *static_cast<float2*>(global) = {first, second};
}

__device__ __forceinline__ void store_relaxed(void* global, float value) {
  *static_cast<float*>(global) = value;
}

/// CDNA cannot discard a dirty L2 line.
__device__ __forceinline__ void discard_line(const void* /*global*/) {}

}  // namespace mixmla::arch
