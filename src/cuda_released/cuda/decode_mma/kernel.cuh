// The MMA decode kernel: a persistent, warp-specialized FlashAttention kernel on mma.sync.
//
// One block of 16 warps runs on each SM and processes one Stream-K partition: a sequence of splits,
// each 16 or 32 query rows against a range of one request's KV tiles of 32 tokens.
//
// Roles
//   warps 0-7    MMA (mainloop.cuh). Each owns an eighth of the latent columns. It dequantizes
//                them, computes their partial scores (QK GEMM), accumulates `acc_o` (PV GEMM) and
//                stores it. At startup these warps scan the lengths for the block's first split.
//   warps 8-11   Softmax (softmax.cuh). They compute the RoPE part's scores, sum the partial
//                scores, and run the online softmax, which yields `probs` and `rescale_factors`.
//   warp 12      Scheduler (scheduler.cuh). It writes a WorkDescriptor for each split, then waits
//                at the SplitBarrier for the blocks that share a work tile with this one.
//   warps 13-15  Producers (producer.cuh). Round-robin over tiles, they look up the tokens' cache
//                rows and copy them, still quantized, into a pipeline stage.
//
// Shared memory and synchronization (shared_storage.cuh). All barriers but one are mbarriers.
//   buffer           writer -> readers         ready when                  reusable when
//   descriptors      scheduler -> producers    kv_range_ready              descriptor_empty
//                    scheduler -> MMA, softmax descriptor_full             descriptor_empty
//   stages           producer -> MMA, softmax  stage_full                  stage_empty
//   latent_scores    MMA -> softmax            get_scores_barrier()        probs_ready
//   rope_scores      softmax -> softmax        get_scores_barrier()        (double-buffered)
//   probs,           softmax -> MMA            probs_ready                 get_scores_barrier()
//   rescale_factors
//   output_scales    softmax -> MMA            epilogue_ready              descriptor_empty
//
// With kOverlap, the MMA warps run the QK GEMM of tile i + 1 during the softmax of tile i.
//
// An unsplit work tile writes the output directly; a split writes partial results to the workspace.
// After the last split all warps run the split-KV combine (epilogue.cuh), whose buffers alias
// `stages`: the MMA warps load and reduce the partial outputs, and the others compute their scales.
// docs/design/mma-kernel.md explains the design decisions.
#pragma once

#include "cuda_released/cuda/decode_mma/epilogue.cuh"
#include "cuda_released/cuda/decode_mma/mainloop.cuh"
#include "cuda_released/cuda/decode_mma/producer.cuh"
#include "cuda_released/cuda/decode_mma/scheduler.cuh"
#include "cuda_released/cuda/decode_mma/shared_storage.cuh"
#include "cuda_released/cuda/decode_mma/softmax.cuh"
#include "cuda_released/cuda/launch.cuh"

namespace mixmla::released::cuda::decode_mma {

inline constexpr int kThreads = kWarps * arch::kWarpSize;
inline constexpr int kHopper = 90;

// PDL: each role does the setup that needs no global memory before it waits for the previous
// kernel.

template <class Traits>
__device__ __forceinline__ void run_mma_warp(const KernelParams& params,
                                             SharedStorage<Traits>& storage, int warp_index) {
  MmaWarp<Traits> mma_warp(params, storage, warp_index);
  schedule_first_work(params, storage, warp_index);
  mma_warp.run();
  reduce_partials(params, storage, warp_index);
}

/// Runs a softmax, scheduler or producer warp. `warp_index` counts from the first softmax warp.
template <class Traits>
__device__ __forceinline__ void run_auxiliary_warp(const KernelParams& params,
                                                   SharedStorage<Traits>& storage, int warp_index) {
  if (warp_index < kSoftmaxWarps) {
    SoftmaxWarp<Traits> softmax(params, storage, warp_index);
    arch::wait_grid_dependency();
    softmax.run();
  } else if (warp_index == kSoftmaxWarps) {
    run_scheduler(params, storage);
  } else {
    const int producer_index = warp_index - kSoftmaxWarps - 1;
    Producer<Traits> producer(params, storage, producer_index);
    if (producer_index == kProducerWarps - 1) prefetch_first_tile<Traits>(params);
    arch::wait_grid_dependency();
    if (producer_index < Traits::kProducers) producer.run();
  }
  compute_combine_scales(params, storage, warp_index);
}

/// Reads each constant-cache line of the parameters. A first read takes 80 cycles, and all would be
/// on the critical path to the first tile. The result must be stored, or the reads are eliminated.
__device__ __forceinline__ std::uint32_t warm_constant_cache(const KernelParams& constant_params) {
  constexpr int kLineBytes = 64;
  const auto* const bytes = reinterpret_cast<const std::uint8_t*>(&constant_params);
  std::uint32_t checksum = 0;
#pragma unroll
  for (int byte_offset = 0; byte_offset < int{sizeof(KernelParams)}; byte_offset += kLineBytes)
    checksum ^= bytes[byte_offset];
  return checksum;
}

/// `params` is `launch_params`, or its copy from specialize_common().
template <class Traits>
__device__ __forceinline__ void run_block(const KernelParams& launch_params,
                                          const KernelParams& params) {
  // The four warps of a hardware warp scheduler share 512 registers per lane.
  constexpr int kAuxiliaryRegisters = 88;
  constexpr int kMmaRegisters = 256 - kAuxiliaryRegisters;

  extern __shared__ __align__(128) std::uint8_t shared[];
  auto& storage = *arch::keep_in_uniform_register(reinterpret_cast<SharedStorage<Traits>*>(shared));
  const int warp = arch::get_warp_index();
  if (arch::get_lane_index() == 0) {
    // Softmax warps initialize no barriers, and each hardware warp scheduler has one of them.
    const unsigned softmax_warp = warp - kMmaWarps;
    if (softmax_warp < kSoftmaxWarps)
      storage.constant_cache_sink[softmax_warp] = warm_constant_cache(launch_params);
    storage.init(warp);
  }
  __syncthreads();

  if (warp < kMmaWarps) {
    arch::alloc_registers<kMmaRegisters>();
    run_mma_warp(params, storage, warp);
  } else {
    arch::dealloc_registers<kAuxiliaryRegisters>();
    run_auxiliary_warp(params, storage, warp - kMmaWarps);
  }
}

/// Variants that only Hopper launches compile to empty kernels on other architectures.
template <class BaseTraits, bool kIsCommon>
__global__ void __launch_bounds__(kThreads, 1)
    decode_kernel(const __grid_constant__ KernelParams params) {
#ifdef __CUDA_ARCH__
  constexpr bool kOnHopper = __CUDA_ARCH__ / 10 == kHopper;
  using Traits = ArchTraits<BaseTraits, kOnHopper>;
  if constexpr (kIsCommon && kOnHopper) {
    run_block<Traits>(
        params, specialize_common<BaseTraits::kCommonQueryType, BaseTraits::kLatentDim>(params));
  } else if constexpr (!kIsCommon && (kOnHopper || BaseTraits::kMTiles == 1)) {
    run_block<Traits>(params, params);
  }
#endif
}

template <class BaseTraits>
void launch_variant(const KernelParams& params, dim3 grid, DeviceStream stream) {
  constexpr std::size_t kHopperBytes = sizeof(SharedStorage<ArchTraits<BaseTraits, true>>);
  constexpr std::size_t kOtherBytes = sizeof(SharedStorage<ArchTraits<BaseTraits, false>>);
  static_assert(kHopperBytes <= 227 * 1024 &&
                (BaseTraits::kMTiles > 1 || kOtherBytes <= 99 * 1024));
  const bool is_hopper = get_device_info(stream.device).architecture == kHopper;
  const LaunchConfig launch_config{grid, kThreads, is_hopper ? kHopperBytes : kOtherBytes};
  if constexpr (BaseTraits::kLatentDim == 512 && BaseTraits::kRopeDim == 64 &&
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
Kernel select_kernel(const core::DecodeParams& call, int num_rows, int architecture) {
  if constexpr (Format::kFormat != mixmla::Format::fp8_block) {
    const int rope_dim = call.cache.rope_dim;
    if (call.cache.latent_dim == 256) {
      return rope_dim == 32 ? select_variant<Format, 256, 32>(call, num_rows, architecture)
                            : select_variant<Format, 256, 64>(call, num_rows, architecture);
    }
    if (rope_dim == 0) return select_variant<Format, 512, 0>(call, num_rows, architecture);
  }
  return select_variant<Format, 512, 64>(call, num_rows, architecture);
}

}  // namespace mixmla::released::cuda::decode_mma
