// The wide kernel: 64 query rows a block, on Hopper.
#pragma once

#include <optional>

#include "gpu/params.cuh"

namespace mixmla::cuda::decode_wgmma {

/// The kernel for a call whose requests have about `rows` query rows, or nothing if the call is the
/// narrow kernel's. Each format is compiled in a file of its own.
template <class Format>
std::optional<Kernel> choose(const core::DecodeParams& call, int rows, int device);

}  // namespace mixmla::cuda::decode_wgmma
