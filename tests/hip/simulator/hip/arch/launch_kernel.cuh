// Replaces src/hip/arch/launch_kernel.cuh: the kernel has finished when the launch returns.
#pragma once

#include "arch/types.cuh"
#include "scheduler.hpp"

namespace mixmla::arch {

template <class Params>
hipError_t launch_kernel(void (*kernel)(Params), dim3 blocks, int threads, hipStream_t /*stream*/,
                         Params params) {
  simulator::run_grid(blocks, threads, [&] { kernel(params); });
  return hipSuccess;
}

}  // namespace mixmla::arch
