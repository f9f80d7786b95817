// The declaration of the MFMA kernel's selection, which launch.cuh defines for one format at a
// time.
#pragma once

#include <optional>

#include "gpu/decode_kernel.cuh"

namespace mixmla::hip::decode_mfma {

/// Returns nullopt for dimensions that `Format` does not support.
template <class Format>
std::optional<Kernel> select_kernel(const core::DecodeParams& call);

}  // namespace mixmla::hip::decode_mfma
