// Selection and launch of the MMA kernel's variants.
#pragma once

#include <cstddef>
#include <optional>

#include "core/dims.hpp"
#include "cuda/decode_mma/column_split/mainloop.cuh"
#include "cuda/decode_mma/kernel.cuh"
#include "cuda/decode_mma/select.cuh"
#include "cuda/launch.cuh"

namespace mixmla::cuda::decode_mma {

inline constexpr int kHopper = 90;

template <class BaseTraits, bool kIsHopper>
using MainloopFor = ColumnSplitMainloop<ArchTraits<BaseTraits, kIsHopper>>;

/// Variants that only Hopper launches compile to empty kernels on other architectures.
template <class BaseTraits, bool kIsCommon>
__global__ void __launch_bounds__(kThreads, 1)
    decode_kernel(const __grid_constant__ KernelParams params) {
#ifdef __CUDA_ARCH__
  constexpr bool kOnHopper = __CUDA_ARCH__ / 10 == kHopper;
  using Mainloop = MainloopFor<BaseTraits, kOnHopper>;
  if constexpr (kIsCommon && kOnHopper) {
    run_block<Mainloop>(
        params, specialize_common<BaseTraits::kCommonQueryType, BaseTraits::kLatentDim>(params));
  } else if constexpr (!kIsCommon && (kOnHopper || BaseTraits::kMTiles == 1)) {
    run_block<Mainloop>(params, params);
  }
#endif
}

template <class BaseTraits>
void launch_variant(const KernelParams& params, dim3 grid, DeviceStream stream) {
  constexpr std::size_t kHopperBytes = sizeof(SharedStorage<MainloopFor<BaseTraits, true>>);
  constexpr std::size_t kOtherBytes = sizeof(SharedStorage<MainloopFor<BaseTraits, false>>);
  static_assert(kHopperBytes <= 227 * 1024 &&
                (BaseTraits::kMTiles > 1 || kOtherBytes <= 99 * 1024));
  const bool is_hopper = get_device_info(stream.device).architecture == kHopper;
  const LaunchConfig launch_config{grid, kThreads, is_hopper ? kHopperBytes : kOtherBytes};
  if constexpr (core::Dims{BaseTraits::kLatentDim, BaseTraits::kRopeDim} == core::kDims.front() &&
                BaseTraits::kQueryParts == 1) {
    if (is_hopper && is_common_call(params, BaseTraits::kCommonQueryType)) {
      return launch<decode_kernel<BaseTraits, true>>(launch_config, stream, params);
    }
  }
  launch<decode_kernel<BaseTraits, false>>(launch_config, stream, params);
}

template <class BaseTraits>
constexpr Kernel kKernel{BaseTraits::get_tile_config(), launch_variant<BaseTraits>};

template <class Format, int kLatentDim, int kRopeDim>
Kernel select_variant(const core::DecodeParams& call, int num_rows, int architecture) {
  using Operands = OperandTraits<Format>;
  if constexpr (Operands::kScaling == Scaling::none) {
    // A second M tile helps only memory-bound formats, and needs Hopper's registers.
    if (num_rows > kMTileRows && architecture == kHopper && call.q.is_aligned()) {
      return kKernel<KernelTraits<Format, kLatentDim, kRopeDim, 2, false>>;
    }
  } else if constexpr (std::is_same_v<typename Operands::Operand, arch::Bf16>) {
    if (call.q.dtype == DType::fp16)
      return kKernel<KernelTraits<Format, kLatentDim, kRopeDim, 1, true>>;
  }
  return kKernel<KernelTraits<Format, kLatentDim, kRopeDim, 1, false>>;
}

template <class Format>
std::optional<Kernel> select_kernel(const core::DecodeParams& call, int num_rows, int device) {
  return select_for_dims<Format>(call, [&]<int kLatentDim, int kRopeDim> {
    return select_variant<Format, kLatentDim, kRopeDim>(call, num_rows,
                                                        get_device_info(device).architecture);
  });
}

}  // namespace mixmla::cuda::decode_mma
