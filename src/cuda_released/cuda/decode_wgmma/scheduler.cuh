// Computes a block's work items, one ahead of the current one. The first PV warp does so while its
// warpgroup waits for a work item's first P, when it is idle and acc_o occupies no registers.
#pragma once

#include "cuda_released/cuda/decode_wgmma/shared_storage.cuh"
#include "cuda_released/gpu/scheduler.cuh"
#include "cuda_released/gpu/split_barrier.cuh"

namespace mixmla::released::cuda::decode_wgmma {

/// Called by all PV warps. Includes the PDL wait for the previous kernel.
template <class Mainloop>
__device__ __forceinline__ void schedule_first_work(const KernelParams& params,
                                                    SharedStorage<Mainloop>& storage, int warp) {
  find_first_work(params, get_tile_config(), storage.schedule, warp, [&](const WorkInfo& work) {
    storage.work_infos[0] = work;
    storage.work_pipeline.producer_commit(0);
  });
  get_pv_barrier().sync();
}

/// Schedules work item `work_index`. Returns false if the block's partition has ended.
template <class Mainloop>
__device__ __forceinline__ bool schedule_work(const KernelParams& params,
                                              SharedStorage<Mainloop>& storage,
                                              unsigned work_index) {
  WorkInfo& work = storage.work_infos[storage.work_pipeline.get_stage(work_index)];
  if (work_index > 0 || make_warp_uniform(storage.schedule.first_work.num_rows) == 0) {
    storage.work_pipeline.producer_acquire(work_index);
    if (arch::get_lane_index() == 0) {
      if (!get_next_work(params, get_tile_config(), storage.schedule.scheduler, work)) {
        work.num_rows = 0;
      }
      storage.work_pipeline.producer_commit(work_index);
    }
    __syncwarp();
  }
  if (make_warp_uniform(work.num_rows) == 0) return false;
  if (PendingCombines::is_required_for(params, work)) {
    storage.combines.add_work(params, get_tile_config(), work, work.split.work_tile.count_splits());
  }
  __syncwarp();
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

}  // namespace mixmla::released::cuda::decode_wgmma
