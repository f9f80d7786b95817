// The MMA decode kernel: a persistent, warp-specialized FlashAttention kernel on mma.sync.
//
// One block of 16 warps runs on each SM and processes one Stream-K partition: a sequence of work
// items, each 16 or 32 query rows against a range of one request's KV tiles of 32 tokens.
//
//   warps 0-7    MMA. Each owns an eighth of the latent columns. It dequantizes them, computes
//                their partial scores (QK GEMM), accumulates acc_o (PV GEMM) and stores it. At
//                startup these warps scan the lengths for the block's first work item.
//   warps 8-11   Softmax. They compute the RoPE part's scores, sum the partial scores, and run the
//                online softmax, which yields the probabilities and the rescale factors.
//   warp 12      Scheduler (scheduler.cuh). It writes a WorkDescriptor for each work item, then
//                waits at the SplitBarrier for the blocks that share a work tile with this one.
//   warps 13-15  Producers (producer.cuh). Round-robin over tiles, they look up the tokens' cache
//                rows and copy them, still quantized, into a pipeline stage.
//
// The MMA and softmax warps belong to the `Mainloop` policy (column_split/mainloop.cuh), with the
// buffers between them. The rest of the shared memory (shared_storage.cuh) is two pipelines:
//
//   descriptor_pipeline   scheduler -> all            per work item   KV range, rows, destination
//   kv_pipeline           producer -> MMA, softmax    per KV tile     rows, scales, valid mask
//
// An unsplit work tile writes the output directly; a split writes partial results to the workspace.
// After the last work item all warps run the split-KV combine (epilogue.cuh), whose buffers alias
// the KV stages: the MMA warps load and reduce the partial outputs, and the others compute their
// scales. docs/design/mma-kernel.md explains the design decisions.
#pragma once

#include "cuda/decode_mma/epilogue.cuh"

#include "cuda/decode_mma/producer.cuh"
#include "cuda/decode_mma/scheduler.cuh"
#include "cuda/decode_mma/shared_storage.cuh"

namespace mixmla::cuda::decode_mma {

inline constexpr int kThreads = kWarps * arch::kWarpSize;

// PDL: each role does the setup that needs no global memory before it waits for the previous
// kernel.

template <class Mainloop>
__device__ __forceinline__ void run_mma_warp(const KernelParams& params,
                                             SharedStorage<Mainloop>& storage, int warp_index) {
  typename Mainloop::MmaWarp mma_warp(params, storage.block, storage.mainloop, warp_index);
  schedule_first_work(params, storage.block, warp_index);
  mma_warp.run();
  reduce_partials(params, storage.block, arch::get_warp_index());
}

/// Runs a softmax, scheduler or producer warp. `warp_index` counts from the first softmax warp.
template <class Mainloop>
__device__ __forceinline__ void run_auxiliary_warp(const KernelParams& params,
                                                   SharedStorage<Mainloop>& storage,
                                                   int warp_index) {
  using Traits = typename Mainloop::Traits;
  if (warp_index < kSoftmaxWarps) {
    typename Mainloop::SoftmaxWarp softmax(params, storage.block, storage.mainloop, warp_index);
    arch::wait_grid_dependency();
    softmax.run();
  } else if (warp_index == kSoftmaxWarps) {
    run_scheduler(params, storage.block);
  } else {
    const int producer_index = warp_index - kSoftmaxWarps - 1;
    Producer<Traits> producer(params, storage.block, producer_index);
    if (producer_index == kProducerWarps - 1) prefetch_first_tile<Traits>(params);
    arch::wait_grid_dependency();
    if (producer_index < Traits::kProducers) producer.run();
  }
  compute_combine_scales(params, storage.block, warp_index);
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
template <class Mainloop>
__device__ __forceinline__ void run_block(const KernelParams& launch_params,
                                          const KernelParams& params) {
  // The four warps of a hardware warp scheduler share 512 registers per lane.
  constexpr int kAuxiliaryRegisters = 256 - Mainloop::kMmaRegisters;

  extern __shared__ __align__(128) std::uint8_t shared[];
  auto& storage =
      *arch::keep_in_uniform_register(reinterpret_cast<SharedStorage<Mainloop>*>(shared));
  const int warp = arch::get_warp_index();
  if (arch::get_lane_index() == 0) {
    // Softmax warps initialize no barriers, and each hardware warp scheduler has one of them.
    const unsigned softmax_warp = warp - kMmaWarps;
    if (softmax_warp < kSoftmaxWarps)
      storage.block.constant_cache_sink[softmax_warp] = warm_constant_cache(launch_params);
    storage.block.init(warp);
    storage.mainloop.init(warp);
    arch::fence_proxy_async();
  }
  __syncthreads();

  if (warp < kMmaWarps) {
    arch::alloc_registers<Mainloop::kMmaRegisters>();
    run_mma_warp(params, storage, warp);
  } else {
    arch::dealloc_registers<kAuxiliaryRegisters>();
    run_auxiliary_warp(params, storage, warp - kMmaWarps);
  }
}

}  // namespace mixmla::cuda::decode_mma
