// The epilogue: a block combines one slice of the work tile that it shares with later blocks, if
// any.
//
// No fence or counter separates the last partial results from their combine. A block fills its
// partial rows with kSentinel in advance and passes the SplitBarrier during its mainloop; the
// reducers then poll the partial rows until no sentinel is left.
#pragma once

#include "cuda_released/cuda/decode_mma/shared_storage.cuh"
#include "cuda_released/gpu/combine.cuh"

namespace mixmla::released::cuda::decode_mma {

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

/// Called by all but the MMA warps. A split's state is written shortly before its values, so
/// polling the states first saves most of the L2 traffic of polling the values.
template <class Traits>
__device__ __forceinline__ void compute_combine_scales(const KernelParams& params,
                                                       SharedStorage<Traits>& storage, int warp) {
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
                                                SharedStorage<Traits>& storage, int warp) {
  storage.combine_ranges_ready.wait(0);
  std::uint32_t phase = 0;
  storage.combines.for_each_slice(params, [&](const CombineSlice& slice, bool /*is_exclusive*/) {
    const PartialLoader loader(params, slice, storage.combine, warp);
    arch::scheduling_fence();  // keeps the address arithmetic ahead of the wait
    storage.combine_states_ready.sync(phase);
    do {
      loader.load_async();
      arch::cp_async_wait_all();
    } while (!loader.are_values_ready());
    storage.combine_scales_ready.sync(phase);
    phase ^= 1;
    PartialReducer(slice, storage.combine).reduce(params.call.out.dtype, warp);
  });
}

}  // namespace mixmla::released::cuda::decode_mma
