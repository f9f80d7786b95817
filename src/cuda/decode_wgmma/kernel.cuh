// The wide kernel: 64 query rows a block, on wgmma. docs/wide-kernel.md gives the reasons.
//
//   warps  0..3   loader   look tokens up and copy them                   -> tiles
//          4..7   score    logits and softmax of a tile                   -> weights, results
//          8..15  value    two warpgroups, each summing half the columns  -> output or partials
//          8      planner  between its sums, finds the block's next job   -> jobs
//
// Every arrow is a Channel, and no role waits for the others at the end of a job, so one job's
// loads and logits overlap the previous one's stores. At the end the first loader meets the blocks
// with which this one shares an item, and the value warpgroups merge their slice of it.
//
// A `Method` (methods.cuh) supplies the layout of the tiles and the two products.
#pragma once

#include <cstdint>

#include "cuda/decode_wgmma/load.cuh"
#include "cuda/decode_wgmma/scheduler.cuh"
#include "cuda/decode_wgmma/shared_storage.cuh"
#include "cuda/decode_wgmma/softmax.cuh"

namespace mixmla::cuda::decode_wgmma {

/// Weights count turns by tiles, but query rows may take turns in the ring of tiles too.
template <class Mainloop>
__device__ __forceinline__ unsigned ring_turn(unsigned iteration, unsigned work_number) {
  return iteration + Mainloop::kQueryTurns * (work_number + 1);
}

template <class Mainloop>
__device__ __forceinline__ void load_tiles(const LaunchParams& launch,
                                           SharedStorage<Mainloop>& storage, int producer) {
  unsigned iteration = 0;
  storage.for_each_work([&](const WorkInfo& work, unsigned /*number*/) {
    const int begin_tile = uniform(work.split.begin_tile);
    const int end_tile = uniform(work.split.end_tile);
    Run next{};
    const auto look_up = [&](int tile) {
      if (tile == end_tile) return;
      next =
          Run::at(launch, work.split.request.kv_range, tile * kTileTokens + producer * kRunTokens);
    };
    if constexpr (Mainloop::kQueryTurns > 0) {
      load_query(Load{next, launch, producer, iteration++}, work, storage.mainloop,
                 storage.buffers);
    }
    look_up(begin_tile);
    for (int tile = begin_tile; tile < end_tile; ++tile, ++iteration) {
      load_tile(Load{next, launch, producer, iteration}, storage.mainloop, storage.buffers,
                [&] { look_up(tile + 1); });
    }
  });
  // The cluster's other block arrives at these barriers, so they must outlive its last tile.
  storage.mainloop.drain(iteration);
}

/// The tensor cores would idle during a softmax if the previous tile were summed by then. So a
/// tile's weights fall due, and most of its sums start, only when the next tile's logits are under
/// way.
template <class Mainloop>
__device__ __forceinline__ void score_work(const LaunchParams& launch,
                                           SharedStorage<Mainloop>& storage, const WorkInfo& work,
                                           unsigned number, unsigned& iteration) {
  const KernelParams& params = launch.params;
  typename Mainloop::Score score(launch, work,
                                 ring_turn<Mainloop>(iteration, number) - Mainloop::kQueryTurns,
                                 storage.mainloop, storage.buffers);
  bool faulty = work.split.request.kv_range.out_of_range;
  const int begin_tile = uniform(work.split.begin_tile);
  const int end_tile = uniform(work.split.end_tile);

  for (int tile = begin_tile; tile < end_tile; ++tile, ++iteration) {
    AccFragment logits;
    const ValidMask valid_mask =
        score.multiply(ring_turn<Mainloop>(iteration, number), logits, [&] {
          if (tile > begin_tile) storage.get_pv_start_barrier(iteration - 1).arrive_as_warp();
          storage.prob_pipeline.producer_acquire(iteration);
        });
    faulty |= valid_mask.out_of_range != 0;
    score.mask(logits, valid_mask, tile * kTileTokens);
    score.weigh(logits, storage.probs(iteration));
    storage.prob_pipeline.producer_commit(iteration);
  }
  if (end_tile > begin_tile) storage.get_pv_start_barrier(iteration - 1).arrive_as_warp();

  RowState state = score.finish();
  storage.result_pipeline.producer_acquire(number);
  if (state.row < kRows) {
    if (faulty) state.softmax.sum = NAN;
    const QueryRowInfo row = get_query_row(params, get_tile_config(), work, state.row);
    row.record(state.softmax);
    storage.results[state.row] = {row.values, state.softmax.get_output_scale(row.sink_logit) *
                                                  Mainloop::Value::get_descale(params.call.cache)};
  }
  storage.result_pipeline.producer_commit(number);
}

/// Changes the factors to those that bring a piece's sums into fp16's range, and records the rest.
__device__ __forceinline__ void fit_to_fp16(const Partials& partials, Result (&results)[kRows]) {
  get_value_barrier().sync();
  const unsigned row = arch::read_thread_index() % kValueThreads;
  if (row < kRows && results[row].values != nullptr) {
    Result& result = results[row];
    const Fp16Scale by = result.bound.rescale();
    const auto partial = (result.values - partials.values) / (kLatentDim / kVectorColumns);
    partials.states[partial].descale = result.factor * by.inverse;
    result.factor = by.factor;
  }
  get_value_barrier().sync();
}

template <class Mainloop>
__device__ __forceinline__ void value_work(const LaunchParams& launch,
                                           SharedStorage<Mainloop>& storage, const WorkInfo& work,
                                           unsigned number, unsigned& iteration, int half) {
  typename Mainloop::Value value{half};
  for (const unsigned end = iteration + uniform(work.count_tiles()); iteration != end;
       ++iteration) {
    storage.prob_pipeline.consumer_wait(iteration);
    arch::fence_proxy_async();  // on behalf of the score warpgroup, which has less time
    value.add(
        launch, ring_turn<Mainloop>(iteration, number), storage.probs(iteration), storage.mainloop,
        storage.buffers, [&] {
          storage.get_pv_start_barrier(iteration).wait(storage.prob_pipeline.get_phase(iteration));
        });
    storage.prob_pipeline.consumer_release(iteration);
  }
  storage.result_pipeline.consumer_wait(number);
  const bool is_unsplit = uniform(work.split.is_unsplit) != 0;
  if (!is_unsplit) {
    value.compute_acc_bound(storage.results);
    fit_to_fp16(launch.params.partials, storage.results);
  }
  const bool fp16 = !is_unsplit || launch.params.call.out.dtype == DType::fp16;
  fp16 ? value.template store<arch::Fp16>(storage.results)
       : value.template store<arch::Bf16>(storage.results);
  storage.result_pipeline.consumer_release(number);
}

template <class Mainloop>
__device__ __forceinline__ void sum_values(const LaunchParams& launch,
                                           SharedStorage<Mainloop>& storage, int warp) {
  schedule_first_work(launch.params, storage, warp);
  unsigned iteration = 0;
  for (unsigned number = 0;; ++number) {
    if (warp == 0) plan_ahead(launch.params, storage, number);
    const WorkInfo* const work = storage.wait_work(number);
    if (work == nullptr) return;
    value_work(launch, storage, *work, number, iteration, warp / kGroupWarps);
    storage.work_pipeline.consumer_release(number);
  }
}

/// The value warpgroups and the warp that attends the meetings.
__device__ __forceinline__ arch::NamedBarrier get_combine_barrier(NamedBarrierId team) {
  return {team, kValueThreads + arch::kWarpSize};
}

/// A block arrives only when its pieces are stored.
__device__ __forceinline__ void attend_meetings(const KernelParams& params,
                                                PendingCombines& combines) {
  get_combine_barrier(kStoredTeam).sync();
  combines.arrive_and_wait(params, [] {}, [] { get_combine_barrier(kMetTeam).sync(); });
}

/// By the value warpgroups, once they have stored their last job.
__device__ __forceinline__ void combine_splits(const KernelParams& params,
                                               const PendingCombines& combines,
                                               CombineStorage<kRows>& combine) {
  static_assert(kValueWarps == kCombineWarps && kValueWarps == kScanWarps);
  get_combine_barrier(kStoredTeam).sync();
  get_combine_barrier(kMetTeam).sync();
  combines.for_each_slice(params, [&](const CombineSlice& slice, bool alone) {
    combine_slice(params, slice, combine, get_value_barrier(), arch::get_warp_index() % kValueWarps,
                  alone);
  });
}

template <class Mainloop>
__device__ __forceinline__ void run_block(const LaunchParams& launch) {
  extern __shared__ arch::SwizzledTile shared_subtiles[];
  auto& storage = *reinterpret_cast<SharedStorage<Mainloop>*>(shared_subtiles);
  const KernelParams& params = launch.params;

  if (threadIdx.x == 0) {
    storage.init(launch.cluster_blocks);
    if (launch.has_tensor_map) arch::prefetch_tensor_map(launch.tensor_map);
  }
  __syncthreads();
  if (launch.cluster_blocks > 1) arch::sync_cluster();

  const int warp = arch::get_warp_index();
  const int group = warp / kGroupWarps;
  if (group == 0) {
    arch::dealloc_registers<Mainloop::kProducerRegisters>();
    arch::wait_grid_dependency();
    load_tiles(launch, storage, warp);
    if (warp == 0) attend_meetings(params, storage.combines);
  } else if (group == 1) {
    constexpr int kLaneRegisters = 512;
    constexpr int kRegisters =
        kLaneRegisters - Mainloop::kProducerRegisters - kHalves * Mainloop::kValueRegisters;
    arch::alloc_registers<kRegisters>();
    arch::wait_grid_dependency();
    // The first job is a microsecond away, and would otherwise wait for this behind its queries.
    if (params.call.cache.format == Format::fp8) arch::prefetch_to_l1(params.call.cache.scale);
    unsigned iteration = 0;
    storage.for_each_work([&](const WorkInfo& work, unsigned number) {
      score_work(launch, storage, work, number, iteration);
    });
  } else {
    arch::alloc_registers<Mainloop::kValueRegisters>();
    sum_values(launch, storage, warp - kProducerWarps - kGroupWarps);
    combine_splits(params, storage.combines, storage.combine);
  }
}

}  // namespace mixmla::cuda::decode_wgmma
