// The epilogue: a block combines one slice of the work tile that it shares with later blocks, if
// any.
//
// No fence or counter separates the last partial results from their combine. A block fills its
// partial rows with kSentinel in advance and passes the SplitBarrier during its mainloop; the
// reducers then poll the partial rows until no sentinel is left.
#pragma once

#include "cuda/decode_mma/shared_storage.cuh"
#include "gpu/combine.cuh"
#include "gpu/row_epilogue.cuh"

namespace mixmla::cuda::decode_mma {

/// Called by one warp, before the block arrives at the SplitBarrier.
template <class Traits>
__device__ __forceinline__ void write_sentinels(const KernelParams& params, int partial_index) {
  constexpr int kRowVectors = Traits::kLatentDim / kVectorColumns;
  const unsigned first_partial_row =
      get_first_partial_row(params, Traits::get_tile_config(), partial_index);
  constexpr uint4 kSentinels{kSentinel, kSentinel, kSentinel, kSentinel};
  reinterpret_cast<uint4&>(
      params.partials.states[first_partial_row + arch::get_lane_index() % Traits::kRows]) =
      kSentinels;
  uint4* const vectors =
      params.partials.values + (first_partial_row * kRowVectors + arch::get_lane_index());
#pragma unroll 2
  for (int vector = 0; vector < Traits::kRows * kRowVectors; vector += arch::kWarpSize) {
    vectors[vector] = kSentinels;
  }
}

/// Called by the MMA warps once they have stored a work item's result, or skipped that because of
/// `uses_fallback`. Releases the descriptor.
template <class Traits>
__device__ __forceinline__ void finish_work_item(const KernelParams& params,
                                                 BlockStorage<Traits>& storage,
                                                 PipelineState<Traits::kDescriptors> state,
                                                 bool uses_fallback) {
  const WorkDescriptor<Traits>& descriptor = storage.descriptors[state.index];
  if (!arch::vote_any(uses_fallback || descriptor.needs_row_epilogue)) [[likely]] {
    return storage.descriptor_pipeline.consumer_release(state);
  }
  const WorkInfo work = descriptor.work;
  storage.descriptor_pipeline.consumer_release(state);
  storage.descriptor_pipeline.wait_released(state);  // every warp has stored its part
  run_row_epilogue<typename Traits::Format>(params, Traits::get_tile_config(), work, uses_fallback,
                                            arch::get_warp_index());
}

/// Called by all but the MMA warps. A split's state is written shortly before its values, so
/// polling the states first saves most of the L2 traffic of polling the values.
template <class Traits>
__device__ __forceinline__ void compute_combine_scales(const KernelParams& params,
                                                       BlockStorage<Traits>& storage, int warp) {
  storage.combine_ranges_ready.wait(0);
  std::uint32_t phase = 0;
  storage.combines.for_each_slice(params, [&](const CombineSlice& slice, bool /*is_exclusive*/) {
    CombineScales scales(params, slice, warp);
    do {
      scales.load_state();
    } while (!scales.is_state_ready());
    scales.store_state_to_shared(storage.combine_states);
    storage.combine_states_ready.sync(phase);
    scales.compute_scales(storage.combine_states, storage.combine.scales);
    storage.combine_scales_ready.sync(phase);
    phase ^= 1;
  });
}

/// Called by the MMA warps.
template <class Traits>
__device__ __forceinline__ void reduce_partials(const KernelParams& params,
                                                BlockStorage<Traits>& storage, int warp) {
  storage.combine_ranges_ready.wait(0);
  std::uint32_t phase = 0;
  storage.combines.for_each_slice(params, [&](const CombineSlice& slice, bool /*is_exclusive*/) {
    const PartialLoader loader(params, slice, storage.combine, warp);
    arch::scheduling_fence();  // keeps the address arithmetic ahead of the wait
    storage.combine_states_ready.sync(phase);
    loader.poll_and_copy();
    storage.combine_scales_ready.sync(phase);
    phase ^= 1;
    PartialReducer(slice, storage.combine).reduce(params.call.out.dtype, warp);
  });
}

}  // namespace mixmla::cuda::decode_mma
