// Copies from global memory to LDS. They pass through registers, so the compiler inserts the waits.
#pragma once

#include "arch/sync.cuh"

namespace mixmla::arch {

__device__ __forceinline__ void cp_async_16(uint4* shared, const uint4* global) {
  *shared = *global;
}

__device__ __forceinline__ void cp_async_wait_all() {}

}  // namespace mixmla::arch
