// Selection and launch of the WGMMA kernel.
#pragma once

#include <array>

#include "cuda_released/cuda/decode_wgmma/kernel.cuh"
#include "cuda_released/cuda/decode_wgmma/mainloop.cuh"
#include "cuda_released/cuda/decode_wgmma/select.cuh"
#include "cuda_released/cuda/decode_wgmma/tensor_map.cuh"
#include "cuda_released/cuda/launch.cuh"

namespace mixmla::released::cuda::decode_wgmma {

// On every target but sm_90a the kernel is empty, which the host detects from maxThreadsPerBlock.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <class Format>
__global__ void __launch_bounds__(kThreads, 1)
    decode_kernel(const __grid_constant__ LaunchParams launch) {
  run_block<MainloopFor<Format>>(launch);
}
#else
template <class Format>
__global__ void __launch_bounds__(1)
    decode_kernel(const __grid_constant__ LaunchParams /*launch*/) {}
#endif

template <class Format>
bool is_available_on(int device) {
  static std::array<gpu::Once, kMaxDevices> queried;
  static std::array<bool, kMaxDevices> available;
  queried.at(device).run([device] {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes{};
    check_status(cudaFuncGetAttributes(&attributes, decode_kernel<Format>),
                 "loading the WGMMA kernel");
    available[device] = attributes.maxThreadsPerBlock == kThreads;
  });
  return available[device];
}

/// Two blocks form a multicast cluster if they are certain to get the same work items.
inline int get_cluster_blocks(const KernelParams& params, dim3 grid) {
  const core::Query& q = params.call.q;
  const bool single_work_tile = q.heads * q.per_request <= params.work_tile_rows;
  return q.indptr == nullptr && single_work_tile && grid.y % 2 == 0 ? 2 : 1;
}

template <class Format>
void launch_decode(const KernelParams& params, dim3 grid, DeviceStream stream) {
  LaunchParams launch{.tensor_map = {},
                      .params = params,
                      .has_tensor_map = false,
                      .cluster_blocks = get_cluster_blocks(params, grid)};
  launch.has_tensor_map =
      make_tensor_map(params.call, MainloopFor<Format>::kBox, launch.tensor_map);
  cuda::launch<decode_kernel<Format>>(
      {grid, kThreads, sizeof(SharedStorage<MainloopFor<Format>>), launch.cluster_blocks}, stream,
      launch);
}

template <class Format>
std::optional<Kernel> select_kernel(const core::DecodeParams& call, int rows, int device) {
  const bool is_supported = rows >= MainloopFor<Format>::kMinRows &&
                            call.cache.latent_dim == kLatentDim &&
                            call.cache.rope_dim == kRopeDim && call.q.is_aligned() &&
                            MainloopFor<Format>::supports_call(call);
  if (!is_supported || !is_available_on<Format>(device)) return {};
  return Kernel{get_tile_config(), launch_decode<Format>};
}

}  // namespace mixmla::released::cuda::decode_wgmma
