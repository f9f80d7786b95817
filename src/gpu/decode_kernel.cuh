// The handle through which the dispatcher launches a decode kernel.
#pragma once

#include <cstddef>
#include <optional>

#include "core/dims.hpp"
#include "gpu/params.cuh"
#include "launch.cuh"  // from the vendor's directory

namespace mixmla::gpu {

struct Kernel {
  TileConfig config;
  void (*launch)(const KernelParams& params, dim3 blocks, DeviceStream stream);
};

/// Each vendor defines this.
Kernel select_decode_kernel(const core::DecodeParams& call, int device);

/// Returns `select.operator()<latent_dim, rope_dim>()` for the call's dimensions, searching those
/// that `Format` supports from index kIndex on.
template <class Format, std::size_t kIndex = 0, class Select>
std::optional<Kernel> select_for_dims(const core::DecodeParams& call, Select select) {
  if constexpr (kIndex < core::kDims.size()) {
    constexpr core::Dims kDims = core::kDims[kIndex];
    if constexpr (Format::template kSupportsDims<kDims.latent_dim, kDims.rope_dim>) {
      if (call.segments[0].cache.get_dims() == kDims) {
        return select.template operator()<kDims.latent_dim, kDims.rope_dim>();
      }
    }
    return select_for_dims<Format, kIndex + 1>(call, select);
  } else {
    return {};
  }
}

}  // namespace mixmla::gpu
