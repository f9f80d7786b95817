// The scheduler warp iterates over the block's partition and writes a WorkDescriptor for each work
// item. It then waits at the SplitBarrier for the blocks that share a work tile with this one.
#pragma once

#include "arch/copy.cuh"
#include "cuda/decode_mma/epilogue.cuh"
#include "cuda/decode_mma/shared_storage.cuh"
#include "gpu/fp32_fallback.cuh"
#include "gpu/row_epilogue.cuh"

namespace mixmla::cuda::decode_mma {

/// Called by one thread. Writes the descriptor fields that the producers need. `work.num_rows` = 0
/// signals the end of the block's work.
template <class Traits>
__device__ __forceinline__ void publish_kv_range(const KernelParams& params,
                                                 BlockStorage<Traits>& storage,
                                                 PipelineState<Traits::kDescriptors> state,
                                                 const WorkInfo& work) {
  WorkDescriptor<Traits>& descriptor = storage.descriptors[state.index];
  descriptor.sequence = work.split.request.sequences[0];
  descriptor.begin_tile = work.begin_tile;
  if constexpr (Traits::Scales::kHasBlockScales) {
    descriptor.uses_fallback = is_softmax_scale_too_large(params.call);
  }
  descriptor.num_tiles =
      work.num_rows > 0 ? work.count_tiles() : WorkDescriptor<Traits>::kEndOfWork;
  storage.kv_range_ready[state.index].arrive();
  storage.descriptor_pipeline.producer_commit(state);
}

/// Called by the scheduler warp. Writes the remaining fields. Set `prefetch_query` only if the
/// scheduler is ahead of the other roles; otherwise the L2 prefetch would delay their loads.
template <class Traits>
__device__ __forceinline__ void publish_query_rows(const KernelParams& params,
                                                   BlockStorage<Traits>& storage,
                                                   PipelineState<Traits::kDescriptors> state,
                                                   const WorkInfo& work, bool prefetch_query) {
  const QueryRowInfo row =
      get_query_row(params, Traits::get_tile_config(), work, arch::get_lane_index());
  WorkDescriptor<Traits>& descriptor = storage.descriptors[state.index];
  if (arch::get_lane_index() < Traits::kRows) {
    descriptor.rows[arch::get_lane_index()] = row;
    descriptor.acc_bounds[arch::get_lane_index()] = {};
  }
  if (arch::get_lane_index() == 0) {
    descriptor.destination = work.destination;
    descriptor.begins_split = work.begins_split();
  }
  storage.descriptor_pipeline.producer_commit(state);
  if (!prefetch_query || arch::get_lane_index() >= work.num_rows) return;
  const int value_bytes = params.call.q.dtype == DType::e4m3 ? 1 : 2;
#pragma unroll
  for (int column = 0; column < Traits::kLatentDim; column += arch::kCacheLineBytes / 2) {
    arch::prefetch_to_l2(row.q_latent + column * value_bytes);
  }
  if constexpr (Traits::kRopeDim > 0) arch::prefetch_to_l2(row.q_rope);
}

/// Called by the MMA warps, which are idle until then. Waits for the previous kernel.
template <class Traits>
__device__ __forceinline__ void schedule_first_work(const KernelParams& params,
                                                    BlockStorage<Traits>& storage, int warp) {
  const auto notify = [&](const WorkInfo& work) { publish_kv_range(params, storage, {}, work); };
  if (find_first_work(params, Traits::get_tile_config(), storage.schedule, warp, notify)) {
    storage.first_work_ready.arrive();
  }
}

/// With fewer requests than blocks, nearly every block ends in a split work tile. Writes its
/// sentinels once the loads of the lengths have been issued: memory is idle from then until the
/// first tile is known. Returns the partial index, or -1 if nothing was written.
template <class Traits>
__device__ __forceinline__ int write_sentinels_early(const KernelParams& params) {
  // A short delay suits blocks of one tile; a long one keeps the stores from delaying the
  // scheduling of an uneven batch. That matters for a compute-bound format, which cannot recover
  // from a slow start.
  constexpr unsigned kDelayCycles = Traits::Scales::kIsComputeBound ? 700 : 100;
  if (params.call.get_batch_size() >= gridDim.x || params.call.batch_invariant) return -1;
  const int partial_index = core::WorkTile::get_reducer_partial_index(blockIdx.x);
  arch::spin_for_cycles(clock(), kDelayCycles);
  write_sentinels<Traits>(params, partial_index);
  return partial_index;
}

/// Called by the scheduler warp. Prepares what the epilogue of `work` needs.
template <class Traits>
__device__ __forceinline__ void prepare_epilogue(const KernelParams& params,
                                                 BlockStorage<Traits>& storage,
                                                 PipelineState<Traits::kDescriptors> state,
                                                 const WorkInfo& work, int early_partial_index) {
  constexpr TileConfig kConfig = Traits::get_tile_config();
  if (PendingCombines::is_required_for(params, work)) {
    const int partial_index = work.split.work_tile.get_partial_index(blockIdx.x);
    if (partial_index != early_partial_index) write_sentinels<Traits>(params, partial_index);
    storage.combines.add_work(params, kConfig, work, work.split.work_tile.count_reducers());
  }
  if (arch::get_lane_index() == 0) {
    WorkDescriptor<Traits>& descriptor = storage.descriptors[state.index];
    descriptor.needs_row_epilogue = needs_row_epilogue(params, work);
    descriptor.work = work;
    record_deferred_combine(params, kConfig, work);
  }
  storage.epilogue_ready[state.index].arrive();
}

template <class Traits>
__device__ __forceinline__ void run_scheduler(const KernelParams& params,
                                              BlockStorage<Traits>& storage) {
  using State = PipelineState<Traits::kDescriptors>;
  arch::wait_grid_dependency();
  if (arch::get_lane_index() == 0) clear_deferred_combine(params);
  const int early_partial_index = write_sentinels_early<Traits>(params);
  storage.first_work_ready.wait(0);
  core::TileScheduler scheduler = storage.schedule.scheduler;
  WorkInfo work = storage.schedule.first_work;
  State state;
  State previous_state = State::make_invalid();
  while (true) {
    if (work.num_rows > 0) {
      publish_query_rows(params, storage, state, work, previous_state.is_valid());
      prepare_epilogue(params, storage, state, work, early_partial_index);
      previous_state = state;
      state.advance();
      storage.descriptor_pipeline.producer_acquire(state);
    }
    get_next_work(params, Traits::get_tile_config(), scheduler, work, work);
    if (arch::get_lane_index() == 0) publish_kv_range(params, storage, state, work);
    if (work.num_rows == 0) break;
  }
  storage.descriptor_pipeline.producer_commit(state);

  // Wait for this block's last split first, so that its run time does not count against
  // `kTimeoutPolls`.
  storage.combines.arrive_and_wait(
      params, [&] { storage.wait_epilogue_ready(previous_state); },
      [&] { storage.combine_ranges_ready.arrive(); });
}

/// Waits for the previous kernel. Memory would then be idle while the lengths are scanned, so this
/// predicts the block's first tile from one length, as if all were equal, and prefetches it to L2.
/// A misprediction still fetches tokens that some block needs.
template <class Traits>
__device__ __forceinline__ void prefetch_first_tile(const KernelParams& params) {
  const core::Cache& cache = params.call.segments[0].cache;
  const core::Index& index = params.call.segments[0].index;
  constexpr float kRoundingMargin = 0x1p-14F;
  const float start = fmaf(blockIdx.x, params.requests_per_worker, kRoundingMargin);
  const int request = static_cast<int>(start);
  const float fraction = start - request;
  // A block table row has a known address, so its entries can load concurrently with the length.
  const int column = static_cast<int>(fraction * index.num_entries);
  const std::int32_t* entry =
      index.entries + core::multiply_stride(index.entry_stride, request) + column;
  const bool has_table_entry =
      index.kind == core::Index::Kind::block_table && column < index.num_entries;
  arch::wait_grid_dependency();
  if (request >= index.batch) return;
  if (has_table_entry) arch::prefetch_to_l1(entry);

  const core::KvSequence sequence = params.call.segments[0].lookup.get_sequence(request);
  const int tile = __float2int_rn(
      fraction * Traits::get_tile_config().get_tiling(params).count_tiles(sequence.length));
  const core::RowLocation location =
      params.call.segments[0].lookup.locate(sequence, tile * kTileTokens + arch::get_lane_index());
  if (location.kind != core::RowLocation::Kind::row) return;
#pragma unroll
  for (int byte_offset = 0; byte_offset < Traits::kRowBytes; byte_offset += arch::kCacheLineBytes) {
    arch::prefetch_to_l2(cache.row(location) + byte_offset);
  }
  Traits::Scales::prefetch(cache, location);
}

}  // namespace mixmla::cuda::decode_mma
