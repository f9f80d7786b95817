// The combine of a batch-invariant call, in a workspace that does not grow with the call.
//
// Each granule of a work tile is a split with an fp16 partial, and the result is their sum in
// order, whichever workers computed them. The first worker stores its partials in kScratchPartials
// buffers, and adds them to its work-tile carry when those are full. If it has every granule, it
// writes the output. Otherwise the later workers keep a continuation partial for each of theirs,
// and a second kernel finishes the sum.
#pragma once

#include "arch/sync.cuh"
#include "gpu/row_accumulator.cuh"

namespace mixmla::gpu {

/// Returns whether this block must call combine_scratch_row after `split`.
__device__ __forceinline__ bool is_scratch_complete(const KernelParams& params,
                                                    const core::Split& split) {
  const int num_finished = split.first_granule + 1;
  return params.call.batch_invariant && !split.is_unsplit &&
         blockIdx.x == split.work_tile.get_first_worker() &&
         (num_finished == split.work_tile.num_granules || num_finished % kScratchPartials == 0);
}

/// Called by one warp for each row of `work`.
__device__ __forceinline__ void combine_scratch_row(const KernelParams& params,
                                                    const TileConfig& config, const WorkInfo& work,
                                                    int block_row) {
  const int granule = arch::make_warp_uniform(work.split.first_granule);
  const ResultRow carry =
      get_carry_row(params, config, get_work_tile_carry_index(blockIdx.x), block_row);
  RowAccumulator accumulator(params);
  if (granule >= kScratchPartials) accumulator.load_carry(carry);
  accumulator.add_partials<kScratchPartials>(granule % kScratchPartials + 1, [&](int i) {
    return get_partial_row(params, config, get_scratch_index(blockIdx.x) + i, block_row);
  });
  if (granule + 1 < arch::make_warp_uniform(work.split.work_tile.num_granules)) {
    accumulator.store_carry(carry);
  } else {
    accumulator.store_output(
        get_output_row(params, work.get_first_call_row(params.call) + block_row),
        params.call.out.dtype);
  }
}

__device__ __forceinline__ DeferredCombine& get_deferred_combine(const KernelParams& params) {
  return params.deferred_combines[blockIdx.x * gridDim.y + blockIdx.y];
}

/// Called by one thread of each block, before it calls record_deferred_combine for each work item.
__device__ __forceinline__ void clear_deferred_combine(const KernelParams& params) {
  if (params.call.batch_invariant) get_deferred_combine(params).num_rows = 0;
}

__device__ __forceinline__ void record_deferred_combine(const KernelParams& params,
                                                        const TileConfig& config,
                                                        const WorkInfo& work) {
  if (!params.call.batch_invariant || work.split.is_unsplit) return;
  const core::WorkTile& work_tile = work.split.work_tile;
  const int first_worker = work_tile.get_first_worker();
  if (blockIdx.x == first_worker || work.split.first_granule + 1 < work_tile.num_granules) return;
  get_deferred_combine(params) = {
      .first_row = work.get_first_call_row(params.call),
      .num_rows = work.num_rows,
      .first_worker = first_worker,
      .first_continuation_granule = static_cast<std::int16_t>(
          work_tile.get_first_granule(first_worker + 1, config.get_tiling(params))),
      .num_granules = static_cast<std::int16_t>(work_tile.num_granules)};
}

inline constexpr int kInvariantCombineRows = 4;
inline constexpr int kInvariantCombineThreads = kInvariantCombineRows * arch::kWarpSize;

/// The body of the second kernel. blockIdx.x and blockIdx.y are those of the decode kernel, and
/// blockIdx.z selects kInvariantCombineRows rows, one per warp.
__device__ __forceinline__ void combine_deferred_rows(const KernelParams& params,
                                                      const TileConfig& config) {
  constexpr int kBatch = 8;  // partials whose loads are in flight together
  const int block_row = blockIdx.z * kInvariantCombineRows + arch::get_warp_index();
  arch::wait_grid_dependency();
  const DeferredCombine deferred = get_deferred_combine(params);
  if (block_row >= deferred.num_rows) return;

  const int first_worker = deferred.first_worker;
  const int num_scratch = deferred.first_continuation_granule % kScratchPartials;
  const int num_in_carry = deferred.first_continuation_granule - num_scratch;
  const int scratch_index = get_scratch_index(first_worker);
  const int continuation_index =
      get_continuation_index(first_worker, config.get_max_continuation_granules());
  const ResultRow output = get_output_row(params, deferred.first_row + block_row);

  RowAccumulator accumulator(params);
  if (num_in_carry > 0)
    accumulator.load_carry(
        get_carry_row(params, config, get_work_tile_carry_index(first_worker), block_row));
  accumulator.add_partials<kBatch>(deferred.num_granules - num_in_carry, [&](int i) {
    const int partial_index =
        i < num_scratch ? scratch_index + i : continuation_index + i - num_scratch;
    return get_partial_row(params, config, partial_index, block_row);
  });
  accumulator.store_output(output, params.call.out.dtype);
}

}  // namespace mixmla::gpu
