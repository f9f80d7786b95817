// The shared memory and barriers through which the MMA kernel's scheduler, producers and mainloop
// communicate.
#pragma once

#include <cstdint>

#include "cuda/decode_mma/traits.cuh"
#include "gpu/combine.cuh"
#include "gpu/pipeline.cuh"
#include "gpu/query_row.cuh"
#include "gpu/split_barrier.cuh"

namespace mixmla::cuda::decode_mma {

/// A pipeline stage: one KV tile, in the cache's own format.
template <class Traits>
struct alignas(Traits::kStageAlignment) Stage {
  std::uint8_t rows[kTileTokens][Traits::kRowBytes];  ///< zeros for invalid tokens
  typename Traits::Scales::StageStorage scales;
  alignas(8) std::uint32_t valid_mask;  ///< one bit per token
  std::uint32_t out_of_range;
};

/// One work item, as the scheduler publishes it to the other roles.
template <class Traits>
struct alignas(16) WorkDescriptor {
  static constexpr int kEndOfWork = -1;  ///< a value of `num_tiles`

  // Valid after `kv_range_ready`.
  core::KvSequence sequence;
  int begin_tile;
  int num_tiles;
  int uses_fallback;  ///< set by a producer before it commits a tile; see gpu/fp32_fallback.cuh

  // Valid once the descriptor is committed.
  Destination destination;
  bool begins_split;
  QueryRowInfo rows[Traits::kRows];
  AccBound acc_bounds[Traits::kRows];  ///< zero; the mainloop raises them for a partial

  // Valid after `epilogue_ready`.
  bool needs_row_epilogue;
  WorkInfo work;
};

/// The part of the shared memory that does not depend on the mainloop.
template <class Traits>
struct BlockStorage {
  using DescriptorState = PipelineState<Traits::kDescriptors>;

  union {
    Stage<Traits> stages[Traits::kStages];
    CombineBuffers<Traits::kRows, 1> combine;  ///< valid after `combine_states_ready`
  };

  WorkDescriptor<Traits> descriptors[Traits::kDescriptors];
  SchedulerStorage schedule;
  PendingCombines combines;
  CombineStates combine_states;
  std::uint32_t constant_cache_sink[kSoftmaxWarps];  ///< see warm_constant_cache

  /// Producer to MMA and softmax warps. With kOneTilePerProducer its producer releases a stage too.
  Pipeline<Traits::kStages> kv_pipeline;
  /// Scheduler to MMA and softmax warps. The producers release a descriptor too.
  Pipeline<Traits::kDescriptors> descriptor_pipeline;
  /// Scheduler to producers: the first fields of the descriptor are written.
  arch::Mbarrier kv_range_ready[Traits::kDescriptors];
  /// Softmax warps and scheduler: the rows' scales and the sentinels are written, so the results
  /// may be stored.
  arch::Mbarrier epilogue_ready[Traits::kDescriptors];
  /// One thread of the MMA warps to scheduler, once: `schedule` is written.
  arch::Mbarrier first_work_ready;
  /// Scheduler to all, once: `combines` is final.
  arch::Mbarrier combine_ranges_ready;
  /// All warps: `combine_states` is written, and `stages` is no longer in use.
  arch::Mbarrier combine_states_ready;
  /// All warps: `combine` holds the scales and partial outputs, and `combine_states` is reusable.
  arch::Mbarrier combine_scales_ready;

  /// Called by lane 0 of each warp. Arrival counts are in threads: every reader and writer arrives.
  __device__ __forceinline__ void init(int warp) {
    static_assert(Traits::kStages <= kWarps);
    constexpr int kConsumerWarps = kMmaWarps + kSoftmaxWarps;
    if (warp < Traits::kStages) {
      kv_pipeline.init_stage(
          warp, arch::kWarpSize,
          (kConsumerWarps + (Traits::kOneTilePerProducer ? 1 : 0)) * arch::kWarpSize);
    }
    if (warp < Traits::kDescriptors) {
      kv_range_ready[warp].init(1);
      // The caller of publish_kv_range and the scheduler warp both commit.
      descriptor_pipeline.init_stage(warp, 1 + arch::kWarpSize,
                                     (kConsumerWarps + Traits::kProducers) * arch::kWarpSize);
      epilogue_ready[warp].init((kSoftmaxWarps + 1) * arch::kWarpSize);
    }
    if (warp == kWarps - 2) {
      schedule.init();
      combine_states_ready.init(kWarps * arch::kWarpSize);
      combine_scales_ready.init(kWarps * arch::kWarpSize);
    }
    if (warp == kWarps - 1) {
      first_work_ready.init(1);
      combine_ranges_ready.init(arch::kWarpSize);
      combines.count = 0;
    }
  }

  __device__ __forceinline__ WorkDescriptor<Traits>& wait_descriptor(DescriptorState state) {
    descriptor_pipeline.consumer_wait(state);
    return descriptors[state.index];
  }

  __device__ __forceinline__ void wait_epilogue_ready(DescriptorState state) {
    epilogue_ready[state.index].wait(state.phase);
  }
};

template <class Mainloop>
struct SharedStorage {
  BlockStorage<typename Mainloop::Traits> block;
  typename Mainloop::Storage mainloop;
};

}  // namespace mixmla::cuda::decode_mma
