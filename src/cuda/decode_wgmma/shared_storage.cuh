// The WGMMA kernel's shared memory: the pipelines between warp roles, and the mainloop's tensors.
#pragma once

#include <cstdint>

#include "cuda/decode_wgmma/pipeline.cuh"
#include "gpu/combine.cuh"
#include "gpu/scheduler.cuh"
#include "gpu/split_barrier.cuh"

namespace mixmla::cuda::decode_wgmma {

/// The mbarriers and the small values that they guard.
template <class Mainloop>
struct BlockPipelineStorage {
  static constexpr int kWorkStages = 3;
  static constexpr int kProbStages = 2;

  typename Mainloop::PipelineStorage mainloop;

  Pipeline<kWorkStages> work_pipeline;
  WorkInfo work_infos[kWorkStages];  ///< one with num_rows == 0 ends the kernel
  /// Set by a producer before it commits a tile of the work item; see gpu/fp32_fallback.cuh.
  int uses_fallback[kWorkStages];

  Pipeline<kProbStages> prob_pipeline;
  arch::Mbarrier pv_start_barriers[kProbStages];  ///< see run_qk_work
  alignas(8) float rescale_factor[kProbStages][kMaxBlockRows];
  bool needs_rescale[kProbStages];

  Pipeline<1> epilogue_pipeline;
  RowOutput row_outputs[kMaxBlockRows];
  MeanWeights carry_weights[kMaxBlockRows];

  SchedulerStorage schedule;  ///< holds the TileScheduler while acc_o fills the registers
  PendingCombines combines;
};

template <class Mainloop>
struct SharedStorage : BlockPipelineStorage<Mainloop> {
  arch::SwizzledTile prob_subtiles[BlockPipelineStorage<Mainloop>::kProbStages];
  union {
    typename Mainloop::TensorStorage tensors;
    CombineStorage<kMaxBlockRows> combine;
  };

  __device__ __forceinline__ void init(int cluster_blocks) {
    this->mainloop.init(cluster_blocks);
    this->work_pipeline.init(1, kThreads);
    this->prob_pipeline.init(arch::kWarpgroupThreads, Mainloop::kHalves * arch::kWarpgroupThreads);
    for (arch::Mbarrier& barrier : this->pv_start_barriers) barrier.init(kWarpgroupWarps);
    this->epilogue_pipeline.init(arch::kWarpgroupThreads, kPvThreads);
    this->schedule.init();
    this->combines.count = 0;
  }

  __device__ __forceinline__ Probs get_probs(unsigned iteration) {
    const unsigned stage = this->prob_pipeline.get_stage(iteration);
    return {prob_subtiles[stage], this->rescale_factor[stage], this->needs_rescale[stage]};
  }

  __device__ __forceinline__ arch::Mbarrier& get_pv_start_barrier(unsigned iteration) {
    return this->pv_start_barriers[this->prob_pipeline.get_stage(iteration)];
  }

  __device__ __forceinline__ int& get_fallback_flag(unsigned work_index) {
    return this->uses_fallback[this->work_pipeline.get_stage(work_index)];
  }

  /// Valid once the work item's last tile is loaded.
  __device__ __forceinline__ bool is_fallback_used(unsigned work_index) {
    return Mainloop::Format::kBlockColumns > 0 && get_fallback_flag(work_index) != 0;
  }

  /// Waits for work item `work_index`. Returns null after the last one.
  __device__ __forceinline__ const WorkInfo* wait_work(unsigned work_index) {
    this->work_pipeline.consumer_wait(work_index);
    const WorkInfo& work = this->work_infos[this->work_pipeline.get_stage(work_index)];
    return arch::make_warp_uniform(work.num_rows) > 0 ? &work : nullptr;
  }

  /// Calls `callback(work, work_index)` for each of the block's work items.
  template <class Callback>
  __device__ __forceinline__ void for_each_work(Callback callback) {
    for (unsigned work_index = 0;; ++work_index) {
      const WorkInfo* const work = wait_work(work_index);
      if (work == nullptr) return;
      callback(*work, work_index);
      this->work_pipeline.consumer_release(work_index);
    }
  }
};

}  // namespace mixmla::cuda::decode_wgmma
