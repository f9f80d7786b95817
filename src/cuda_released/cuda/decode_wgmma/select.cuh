// The WGMMA kernel: 64 query rows per block, on Hopper.
#pragma once

#include <optional>

#include "cuda_released/gpu/params.cuh"

namespace mixmla::released::cuda::decode_wgmma {

/// Returns the kernel for a call with about `rows` query rows per request, or nullopt if the call
/// needs the MMA kernel. Each format is instantiated in its own translation unit.
template <class Format>
std::optional<Kernel> select_kernel(const core::DecodeParams& call, int rows, int device);

}  // namespace mixmla::released::cuda::decode_wgmma
