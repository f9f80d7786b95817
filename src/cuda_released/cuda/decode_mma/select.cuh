// The MMA kernel: 16 or 32 query rows per block, on Ampere and later.
#pragma once

#include "cuda_released/gpu/params.cuh"

namespace mixmla::released::cuda::decode_mma {

/// Returns the variant for a call whose requests have about `num_rows` query rows. Each format's
/// variants are compiled in their own translation unit.
template <class Format>
Kernel select_kernel(const core::DecodeParams& call, int num_rows, int architecture);

}  // namespace mixmla::released::cuda::decode_mma
