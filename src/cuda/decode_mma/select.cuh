// The MMA kernel: 16 or 32 query rows per block, on Ampere and later.
#pragma once

#include <optional>

#include "gpu/decode_kernel.cuh"

namespace mixmla::cuda::decode_mma {

/// Returns the variant for a call whose requests have about `num_rows` query rows. There is one for
/// every valid call. Each format's variants are compiled in their own translation unit.
template <class Format>
std::optional<Kernel> select_kernel(const core::DecodeParams& call, int num_rows, int device);

}  // namespace mixmla::cuda::decode_mma
