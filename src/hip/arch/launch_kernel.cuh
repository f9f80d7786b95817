// The launch of a kernel that has one parameter and static LDS.
#pragma once

#include "arch/types.cuh"

namespace mixmla::arch {

template <class Params>
hipError_t launch_kernel(void (*kernel)(Params), dim3 blocks, int threads, hipStream_t stream,
                         Params params) {
  void* arguments[] = {&params};
  return hipLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, dim3(threads), arguments, 0,
                         stream);
}

}  // namespace mixmla::arch
