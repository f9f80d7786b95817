// Selection and launch of the WGMMA kernel.
#pragma once

#include <array>

#include "cuda/decode_wgmma/kernel.cuh"
#include "cuda/decode_wgmma/mainloop.cuh"
#include "cuda/decode_wgmma/select.cuh"
#include "cuda/decode_wgmma/tensor_map.cuh"
#include "cuda/launch.cuh"

namespace mixmla::cuda::decode_wgmma {

// On every target but sm_90a the kernel is empty, which the host detects from maxThreadsPerBlock.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <class Mainloop>
__global__ void __launch_bounds__(kThreads, 1)
    decode_kernel(const __grid_constant__ LaunchParams launch) {
  run_block<Mainloop>(launch);
}
#else
template <class Mainloop>
__global__ void __launch_bounds__(1)
    decode_kernel(const __grid_constant__ LaunchParams /*launch*/) {}
#endif

template <class Mainloop>
bool is_available_on(int device) {
  static std::array<Once, kMaxDevices> queried;
  static std::array<bool, kMaxDevices> available;
  queried.at(device).run([device] {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes{};
    check_status(cudaFuncGetAttributes(&attributes, decode_kernel<Mainloop>),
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

template <class Mainloop>
void launch_decode(const KernelParams& params, dim3 grid, DeviceStream stream) {
  LaunchParams launch{.tensor_map = {},
                      .params = params,
                      .has_tensor_map = false,
                      .cluster_blocks = get_cluster_blocks(params, grid)};
  launch.has_tensor_map = make_tensor_map(params.call, Mainloop::kBox, launch.tensor_map);
  cuda::launch<decode_kernel<Mainloop>>(
      {grid, kThreads, sizeof(SharedStorage<Mainloop>), launch.cluster_blocks}, stream, launch);
}

template <class Mainloop>
std::optional<Kernel> make_kernel(int device) {
  if (!is_available_on<Mainloop>(device)) return {};
  return Kernel{Mainloop::get_tile_config(), launch_decode<Mainloop>};
}

template <class Format, int kLatentDim, int kRopeDim>
std::optional<Kernel> select_variant(const core::DecodeParams& call, int num_rows, int device) {
  using Operands = OperandTraits<Format>;
  if constexpr (Operands::kScaling == Scaling::none) {
    // The MMA kernel takes up to two M tiles of a 16-bit cache at the speed of memory.
    if (num_rows <= 2 * kMinBlockRows) return {};
    return make_kernel<UnquantizedMainloop<KernelTraits<Format, kLatentDim, kRopeDim, 64>>>(device);
  } else {
    // Above this the MMA kernel needs two blocks, which dequantize every tile twice.
    if (num_rows <= kMinBlockRows) return {};
    if constexpr (std::is_same_v<typename Operands::Operand, arch::Bf16>) {
      if (call.q.dtype == DType::fp16) {
        return make_kernel<QuantizedMainloop<KernelTraits<Format, kLatentDim, kRopeDim, 32, true>>>(
            device);
      }
    }
    // Every block dequantizes every tile, so use the fewest blocks, and then the fewest rows.
    if constexpr (kLatentDim == core::kMaxLatentDim) {
      const int block_rows = core::ceil_div(num_rows, core::ceil_div(num_rows, kMaxBlockRows));
      if (block_rows <= 32)
        return make_kernel<QuantizedMainloop<KernelTraits<Format, kLatentDim, kRopeDim, 32>>>(
            device);
      if (block_rows <= 48)
        return make_kernel<QuantizedMainloop<KernelTraits<Format, kLatentDim, kRopeDim, 48>>>(
            device);
    }
    return make_kernel<QuantizedMainloop<KernelTraits<Format, kLatentDim, kRopeDim, 64>>>(device);
  }
}

template <class Format>
std::optional<Kernel> select_kernel(const core::DecodeParams& call, int num_rows, int device) {
  if (!call.q.is_aligned()) return {};
  return select_for_dims<Format>(call, [&]<int kLatentDim, int kRopeDim> {
    return select_variant<Format, kLatentDim, kRopeDim>(call, num_rows, device);
  });
}

}  // namespace mixmla::cuda::decode_wgmma
