// A circular buffer of stages between producer and consumer threads, guarded by two barriers per
// stage.
#pragma once

#include <cstdint>

#include "arch/sync.cuh"

namespace mixmla::gpu {

/// A stage index and its phase parity. A role either advances one of these, or counts iterations
/// and converts them, which takes one register less but a division.
template <int kStages>
struct PipelineState {
  int index = 0;
  std::uint32_t phase = 0;

  PipelineState() = default;

  /// The state after `iteration` stages.
  __device__ __forceinline__ PipelineState(unsigned iteration)
      : index(static_cast<int>(iteration % kStages)), phase(iteration / kStages % 2) {}

  /// A state that names no stage.
  __device__ __forceinline__ static PipelineState make_invalid() {
    PipelineState state;
    state.index = -1;
    return state;
  }
  __device__ __forceinline__ bool is_valid() const { return index >= 0; }

  /// `count` is at most kStages.
  __device__ __forceinline__ void advance(int count = 1) {
    index += count;
    if constexpr ((kStages & (kStages - 1)) == 0) {
      phase ^= unsigned(index) / kStages;
      index &= kStages - 1;
    } else if (index >= kStages) {
      index -= kStages;
      phase ^= 1;
    }
  }
};

/// Arrival counts are in threads: every producer and consumer thread arrives for itself.
template <int kStages>
struct Pipeline {
  using State = PipelineState<kStages>;

  arch::Mbarrier full[kStages];
  arch::Mbarrier empty[kStages];

  __device__ __forceinline__ static int get_stage(State state) { return state.index; }

  __device__ __forceinline__ void init_stage(int stage, int producer_threads,
                                             int consumer_threads) {
    full[stage].init(producer_threads);
    empty[stage].init(consumer_threads);
  }
  __device__ __forceinline__ void init(int producer_threads, int consumer_threads) {
    for (int stage = 0; stage < kStages; ++stage)
      init_stage(stage, producer_threads, consumer_threads);
  }

  __device__ __forceinline__ void producer_acquire(State state) {
    empty[state.index].wait(state.phase ^ 1);
  }
  __device__ __forceinline__ void producer_commit(State state) { full[state.index].arrive(); }
  __device__ __forceinline__ void consumer_wait(State state) {
    full[state.index].wait(state.phase);
  }
  __device__ __forceinline__ void consumer_release(State state) { empty[state.index].arrive(); }

  /// Waits until every consumer has released the stage.
  __device__ __forceinline__ void wait_released(State state) {
    empty[state.index].wait(state.phase);
  }

  /// Waits for the release of every iteration before `iteration`.
  __device__ __forceinline__ void drain(unsigned iteration) {
    for (int i = 0; i < kStages; ++i) producer_acquire(iteration + i);
  }
};

}  // namespace mixmla::gpu
