// Selection and launch of the MFMA kernel's variants.
#pragma once

#include <optional>

#include "hip/decode_mfma/kernel.cuh"
#include "hip/decode_mfma/select.cuh"

namespace mixmla::hip::decode_mfma {

template <class Traits>
void launch_variant(const KernelParams& params, dim3 grid, DeviceStream stream) {
  launch<decode_kernel<Traits>>({grid, kThreads}, stream, params);
}

template <class Format>
std::optional<Kernel> select_kernel(const core::DecodeParams& call) {
  return select_for_dims<Format>(call, [&]<int kLatentDim, int kRopeDim> {
    return Kernel{make_tile_config<Format>(call),
                  launch_variant<KernelTraits<Format, kLatentDim, kRopeDim>>};
  });
}

}  // namespace mixmla::hip::decode_mfma
