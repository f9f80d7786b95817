// Computes a block's work items, one ahead of the current one. The first PV warp does so while its
// warpgroup waits for a work item's first P, when it is idle and acc_o occupies no registers.
#pragma once

#include "cuda/decode_wgmma/shared_storage.cuh"
#include "gpu/fp32_fallback.cuh"
#include "gpu/invariant_combine.cuh"
#include "gpu/scheduler.cuh"
#include "gpu/split_barrier.cuh"

namespace mixmla::cuda::decode_wgmma {

/// Called by all PV warps. Includes the PDL wait for the previous kernel.
template <class Mainloop>
__device__ __forceinline__ void schedule_first_work(const KernelParams& params,
                                                    SharedStorage<Mainloop>& storage, int warp) {
  find_first_work(params, Mainloop::get_tile_config(), storage.schedule, warp,
                  [&](const WorkInfo& work) {
                    storage.work_infos[0] = work;
                    storage.get_fallback_flag(0) = is_softmax_scale_too_large(params.call);
                    storage.work_pipeline.producer_commit(0);
                  });
  if (warp == 0 && arch::get_lane_index() == 0) clear_deferred_combine(params);
  get_pv_barrier().sync();
}

/// Schedules work item `work_index`. Returns false if the block's partition has ended.
template <class Mainloop>
__device__ __forceinline__ bool schedule_work(const KernelParams& params,
                                              SharedStorage<Mainloop>& storage,
                                              unsigned work_index) {
  WorkInfo& work = storage.work_infos[storage.work_pipeline.get_stage(work_index)];
  if (work_index > 0 || arch::make_warp_uniform(storage.schedule.first_work.num_rows) == 0) {
    storage.work_pipeline.producer_acquire(work_index);
    if (arch::get_lane_index() == 0) {
      const WorkInfo& previous =
          work_index > 0 ? storage.work_infos[storage.work_pipeline.get_stage(work_index - 1)]
                         : storage.schedule.first_work;
      get_next_work(params, Mainloop::get_tile_config(), storage.schedule.scheduler, previous,
                    work);
      storage.get_fallback_flag(work_index) = is_softmax_scale_too_large(params.call);
      storage.work_pipeline.producer_commit(work_index);
    }
    arch::sync_warp();
  }
  if (arch::make_warp_uniform(work.num_rows) == 0) return false;
  if (arch::get_lane_index() == 0)
    record_deferred_combine(params, Mainloop::get_tile_config(), work);
  if (PendingCombines::is_required_for(params, work)) {
    storage.combines.add_work(params, Mainloop::get_tile_config(), work,
                              work.split.work_tile.count_splits());
  }
  arch::sync_warp();
  return true;
}

/// Schedules work item `work_index` + 1, before the PV GEMMs of `work_index`.
template <class Mainloop>
__device__ __forceinline__ void schedule_ahead(const KernelParams& params,
                                               SharedStorage<Mainloop>& storage,
                                               unsigned work_index) {
#pragma unroll 1
  for (unsigned next_index = work_index == 0 ? 0 : work_index + 1; next_index <= work_index + 1;
       ++next_index) {
    if (!schedule_work(params, storage, next_index)) return;
  }
}

}  // namespace mixmla::cuda::decode_wgmma
