// The WGMMA decode kernel: persistent and warp-specialised, with one block of four warpgroups per
// SM. A block runs its Stream-K partition as a sequence of work items (`WorkInfo`). Each is one
// split of the KV range for 64 query rows, in KV tiles of 64 tokens.
//
//   warps 0..3   producer     Each resolves 16 tokens of a KV tile to cache rows and loads them
//                             with TMA or cp.async. Warp 0 finally waits at the split barriers.
//   warps 4..7   QK consumer  QK GEMM, masking and online softmax. Writes P to shared memory.
//   warps 8..15  PV consumer  Two warpgroups, each with 256 columns of acc_o: PV GEMM, epilogue
//                             (output or split-KV partials) and, after the last work item, combine.
//   warp  8      scheduler    Also computes the next work item, before the first PV GEMM of each.
//
// The roles synchronise through mbarriers, in full/empty pairs except for pv_start_barriers:
//
//   work_pipeline      scheduler -> all     per work item  its WorkInfo
//   mainloop           producer  -> QK, PV  per KV tile    K = V and a ValidMask; PV releases it
//   prob_pipeline      QK        -> PV      per KV tile    P and rescale_factor
//   pv_start_barriers  QK        -> PV      per KV tile    the next tile's QK GEMM is issued
//   epilogue_pipeline  QK        -> PV      per work item  each row's output pointer and scale
//
// No block-wide barrier separates work items, so the loads and QK GEMM of one overlap the epilogue
// of the previous one. Named barriers synchronise within a role, and order the combine after the
// stores of this block's partials and the arrival of the other splits' blocks.
//
// Shared memory (`SharedStorage`) holds the mbarriers with the small values above, two stages of P,
// and the mainloop's Q and KV stages, which the combine reuses for partials. The `Mainloop`
// (mainloop.cuh) supplies that layout, the loads and the two GEMMs for a cache format.
#pragma once

#include <cstdint>

#include "cuda_released/cuda/decode_wgmma/load.cuh"
#include "cuda_released/cuda/decode_wgmma/scheduler.cuh"
#include "cuda_released/cuda/decode_wgmma/shared_storage.cuh"
#include "cuda_released/cuda/decode_wgmma/softmax.cuh"

namespace mixmla::released::cuda::decode_wgmma {

/// Converts a prob_pipeline `iteration`, which counts KV tiles, to an iteration of the KV pipeline,
/// where Q may take `kQueryIterations` more for each work item.
template <class Mainloop>
__device__ __forceinline__ unsigned get_kv_iteration(unsigned iteration, unsigned work_index) {
  return iteration + Mainloop::kQueryIterations * (work_index + 1);
}

template <class Mainloop>
__device__ __forceinline__ void run_producer(const LaunchParams& launch,
                                             SharedStorage<Mainloop>& storage, int producer_warp) {
  unsigned iteration = 0;
  storage.for_each_work([&](const WorkInfo& work, unsigned /*work_index*/) {
    const int begin_tile = make_warp_uniform(work.split.begin_tile);
    const int end_tile = make_warp_uniform(work.split.end_tile);
    TokenRun next_run{};
    const auto locate_run = [&](int tile) {
      if (tile == end_tile) return;
      next_run = TokenRun::locate(launch, work.split.request.kv_range,
                                  tile * kTileTokens + producer_warp * kRunTokens);
    };
    if constexpr (Mainloop::kQueryIterations > 0) {
      load_query(LoadContext{next_run, launch, producer_warp, iteration++}, work, storage.mainloop,
                 storage.tensors);
    }
    locate_run(begin_tile);
    for (int tile = begin_tile; tile < end_tile; ++tile, ++iteration) {
      load_tile(LoadContext{next_run, launch, producer_warp, iteration}, storage.mainloop,
                storage.tensors, [&] { locate_run(tile + 1); });
    }
  });
  // The cluster's other block arrives at these mbarriers, so they must outlive its last tile.
  storage.mainloop.drain(iteration);
}

/// The tensor cores would idle during a softmax if the previous tile's PV GEMM had finished by
/// then. So a tile's pv_start_barrier, which most of its PV GEMM waits for, completes only when the
/// next tile's QK GEMM is issued.
template <class Mainloop>
__device__ __forceinline__ void run_qk_work(const LaunchParams& launch,
                                            SharedStorage<Mainloop>& storage, const WorkInfo& work,
                                            unsigned work_index, unsigned& iteration) {
  const KernelParams& params = launch.params;
  typename Mainloop::QkConsumer qk(
      launch, work, get_kv_iteration<Mainloop>(iteration, work_index) - Mainloop::kQueryIterations,
      storage.mainloop, storage.tensors);
  bool has_invalid_index = work.split.request.kv_range.out_of_range;
  const int begin_tile = make_warp_uniform(work.split.begin_tile);
  const int end_tile = make_warp_uniform(work.split.end_tile);

  for (int tile = begin_tile; tile < end_tile; ++tile, ++iteration) {
    AccFragment acc_s;
    const ValidMask valid_mask =
        qk.gemm_qk(get_kv_iteration<Mainloop>(iteration, work_index), acc_s, [&] {
          if (tile > begin_tile) storage.get_pv_start_barrier(iteration - 1).arrive_as_warp();
          storage.prob_pipeline.producer_acquire(iteration);
        });
    has_invalid_index |= valid_mask.out_of_range != 0;
    qk.apply_mask(acc_s, valid_mask, tile * kTileTokens);
    qk.compute_probs(acc_s, storage.get_probs(iteration));
    storage.prob_pipeline.producer_commit(iteration);
  }
  if (end_tile > begin_tile) storage.get_pv_start_barrier(iteration - 1).arrive_as_warp();

  RowState state = qk.finalize();
  storage.epilogue_pipeline.producer_acquire(work_index);
  if (state.row < kBlockRows) {
    if (has_invalid_index) state.softmax.sum = NAN;
    const QueryRowInfo row = get_query_row(params, get_tile_config(), work, state.row);
    row.store_softmax_state(state.softmax);
    storage.row_outputs[state.row] = {row.values,
                                      state.softmax.get_output_scale(row.sink_logit) *
                                          Mainloop::PvConsumer::get_descale(params.call.cache)};
  }
  storage.epilogue_pipeline.producer_commit(work_index);
}

/// Replaces each row's `scale` by a power of two that brings a split's acc_o into fp16's range, and
/// stores the remaining factor as the partial's `descale`.
__device__ __forceinline__ void prescale_partials(const Partials& partials,
                                                  RowOutput (&row_outputs)[kBlockRows]) {
  get_pv_barrier().sync();
  const unsigned row = arch::read_thread_index() % kPvThreads;
  if (row < kBlockRows && row_outputs[row].output != nullptr) {
    RowOutput& row_output = row_outputs[row];
    const Fp16Scale prescale = row_output.acc_bound.get_fp16_scale();
    const auto partial_index =
        (row_output.output - partials.values) / (kLatentDim / kVectorColumns);
    partials.states[partial_index].descale = row_output.scale * prescale.inverse;
    row_output.scale = prescale.factor;
  }
  get_pv_barrier().sync();
}

template <class Mainloop>
__device__ __forceinline__ void run_pv_work(const LaunchParams& launch,
                                            SharedStorage<Mainloop>& storage, const WorkInfo& work,
                                            unsigned work_index, unsigned& iteration, int half) {
  typename Mainloop::PvConsumer pv{half};
  for (const unsigned end = iteration + make_warp_uniform(work.count_tiles()); iteration != end;
       ++iteration) {
    storage.prob_pipeline.consumer_wait(iteration);
    arch::fence_proxy_async();  // for P; the QK warpgroup is on the critical path
    pv.gemm_pv(
        launch, get_kv_iteration<Mainloop>(iteration, work_index), storage.get_probs(iteration),
        storage.mainloop, storage.tensors, [&] {
          storage.get_pv_start_barrier(iteration).wait(storage.prob_pipeline.get_phase(iteration));
        });
    storage.prob_pipeline.consumer_release(iteration);
  }
  storage.epilogue_pipeline.consumer_wait(work_index);
  const bool is_unsplit = make_warp_uniform(work.split.is_unsplit) != 0;
  if (!is_unsplit) {
    pv.compute_acc_bound(storage.row_outputs);
    prescale_partials(launch.params.partials, storage.row_outputs);
  }
  const bool store_fp16 = !is_unsplit || launch.params.call.out.dtype == DType::fp16;
  store_fp16 ? pv.template store_output<arch::Fp16>(storage.row_outputs)
             : pv.template store_output<arch::Bf16>(storage.row_outputs);
  storage.epilogue_pipeline.consumer_release(work_index);
}

template <class Mainloop>
__device__ __forceinline__ void run_pv_consumer(const LaunchParams& launch,
                                                SharedStorage<Mainloop>& storage, int warp) {
  schedule_first_work(launch.params, storage, warp);
  unsigned iteration = 0;
  for (unsigned work_index = 0;; ++work_index) {
    if (warp == 0) schedule_ahead(launch.params, storage, work_index);
    const WorkInfo* const work = storage.wait_work(work_index);
    if (work == nullptr) return;
    run_pv_work(launch, storage, *work, work_index, iteration, warp / kWarpgroupWarps);
    storage.work_pipeline.consumer_release(work_index);
  }
}

/// A barrier of the PV warpgroups and the producer warp that waits at the split barriers.
__device__ __forceinline__ arch::NamedBarrier get_combine_barrier(NamedBarrierId barrier_id) {
  return {barrier_id, kPvThreads + arch::kWarpSize};
}

/// Arrives at the split barriers once this block's partials are stored, and waits for the other
/// splits.
__device__ __forceinline__ void wait_for_splits(const KernelParams& params,
                                                PendingCombines& combines) {
  get_combine_barrier(kPartialsStoredBarrier).sync();
  combines.arrive_and_wait(params, [] {}, [] { get_combine_barrier(kSplitsReadyBarrier).sync(); });
}

/// Called by the PV warpgroups after the epilogue of their last work item.
__device__ __forceinline__ void combine_splits(const KernelParams& params,
                                               const PendingCombines& combines,
                                               CombineStorage<kBlockRows>& combine) {
  static_assert(kPvWarps == kCombineWarps && kPvWarps == kScanWarps);
  get_combine_barrier(kPartialsStoredBarrier).sync();
  get_combine_barrier(kSplitsReadyBarrier).sync();
  combines.for_each_slice(params, [&](const CombineSlice& slice, bool is_exclusive) {
    combine_slice(params, slice, combine, get_pv_barrier(), arch::get_warp_index() % kPvWarps,
                  is_exclusive);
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
  const int warpgroup = warp / kWarpgroupWarps;
  if (warpgroup == 0) {
    arch::dealloc_registers<Mainloop::kProducerRegisters>();
    arch::wait_grid_dependency();
    run_producer(launch, storage, warp);
    if (warp == 0) wait_for_splits(params, storage.combines);
  } else if (warpgroup == 1) {
    constexpr int kLaneRegisters = 512;
    constexpr int kQkRegisters =
        kLaneRegisters - Mainloop::kProducerRegisters - kHalves * Mainloop::kPvRegisters;
    arch::alloc_registers<kQkRegisters>();
    arch::wait_grid_dependency();
    // The first work item is a microsecond away, and would otherwise load `scale` only after Q.
    if (params.call.cache.format == Format::fp8) arch::prefetch_to_l1(params.call.cache.scale);
    unsigned iteration = 0;
    storage.for_each_work([&](const WorkInfo& work, unsigned work_index) {
      run_qk_work(launch, storage, work, work_index, iteration);
    });
  } else {
    arch::alloc_registers<Mainloop::kPvRegisters>();
    run_pv_consumer(launch, storage, warp - kProducerWarps - kWarpgroupWarps);
    combine_splits(params, storage.combines, storage.combine);
  }
}

}  // namespace mixmla::released::cuda::decode_wgmma
