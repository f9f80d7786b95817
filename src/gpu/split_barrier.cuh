// The blocks that share a cut item meet at a counter, to settle who merges which slice of it.
//
// Nothing guarantees that they run at the same time, so a block waits only so long. If any has
// deserted, the last to arrive merges everything. The arithmetic does not depend on who does it.
#pragma once

#include <cuda/atomic>

#include <cstdint>

#include "gpu/combine.cuh"
#include "gpu/scheduler.cuh"

namespace mixmla::cuda {

/// A block's part in one meeting. The counter holds arrivals, desertions and departures. The last
/// to depart clears it.
class SplitBarrier {
 public:
  /// What the block must merge.
  struct CombineRange {
    int first_slice;
    int end_slice;
    bool alone;  ///< no other block reads these slices
  };

  /// A warp attends several meetings at once. Its other lanes have no sharers.
  __device__ __forceinline__ SplitBarrier(Counter* counter, int num_splits)
      : count_(counter->value), num_splits_(num_splits) {}

  /// Whatever the block wrote before this is visible to a sharer that has a duty. Only a block
  /// whose `slice` is one of the `slices` waits; it calls `on_delay` if others are slow to come.
  template <class Action>
  __device__ __forceinline__ CombineRange arrive_and_wait(int slice, int slices, Action on_delay) {
    std::uint32_t seen = add(1, ::cuda::memory_order_acq_rel) + 1;
    const bool inherits = arrivals(seen) == num_splits_ && seen >= kTimedOut;
    const bool has_slice = slice < slices;
    const auto misses = [&] { return has_slice && arrivals(seen) < num_splits_; };
#pragma unroll 1
    for (int polls = 0; polls < kTimeoutPolls; ++polls) {
      const bool waits = misses() && seen < kTimedOut;
      if (!__any_sync(arch::kFullMask, waits)) break;
      if (polls == kPromptPolls) on_delay();
      if (waits) seen = count_.load(::cuda::memory_order_acquire);
    }
    const bool deserts = misses();
    bool merges = has_slice;
    if (__any_sync(arch::kFullMask, deserts)) {
      // The last may have arrived since the final poll, and so counts on us.
      merges &= arrivals(add(deserts ? kTimedOut : 0, ::cuda::memory_order_acquire)) == num_splits_;
    }
    return {.first_slice = inherits ? 0 : slice,
            .end_slice = inherits ? slices : slice + (merges ? 1 : 0),
            .alone = !deserts && seen < kTimedOut};
  }

  /// Apart from attend(), so that nobody waits for the round trip.
  __device__ __forceinline__ void release_counter() const {
    if (departures(add(kReleased, ::cuda::memory_order_relaxed)) + 1 == num_splits_) {
      count_.store(0, ::cuda::memory_order_relaxed);
    }
  }

 private:
  static constexpr int kPromptPolls = 8;
  /// About 150 us: longer than blocks that run together drift apart.
  static constexpr int kTimeoutPolls = 400;
  static constexpr std::uint32_t kReleased = 1 << 10;
  static constexpr std::uint32_t kTimedOut = 1 << 20;
  static_assert(kMaxBlocks < kReleased);

  __device__ __forceinline__ static int arrivals(std::uint32_t count) { return count % kReleased; }
  __device__ __forceinline__ static int departures(std::uint32_t count) {
    return count % kTimedOut / kReleased;
  }

  __device__ __forceinline__ std::uint32_t add(std::uint32_t amount,
                                               ::cuda::memory_order order) const {
    return num_splits_ > 0 ? count_.fetch_add(amount, order) : 0;
  }

  ::cuda::atomic_ref<std::uint32_t, ::cuda::thread_scope_device> count_;
  int num_splits_;
};

/// The items that a block shares with others, in shared memory. `count` must start at zero.
struct PendingCombines {
  struct alignas(16) Cut {
    SplitRows rows;
    int first_worker;
    SplitBarrier::CombineRange range;
  };

  Cut combines[2];
  int count;

  /// Whether the job is part of such an item.
  __device__ __forceinline__ static bool is_required_for(const KernelParams& params,
                                                         const WorkInfo& work) {
    return !work.split.is_unsplit && !params.call.batch_invariant;
  }

  /// By a warp. The item will be merged in `slices` slices, by as many of its first sharers.
  __device__ __forceinline__ void add_work(const KernelParams& params, const TileConfig& config,
                                           const WorkInfo& work, int slices) {
    const core::WorkTile& work_tile = work.split.work_tile;
    const int first = work_tile.get_first_worker();
    if (arch::get_lane_index() != 0) return;
    Cut& cut = combines[count++];
    cut.rows = {
        .first_row = work.split.request.first_token * params.call.q.heads + work.first_row,
        .rows = work.rows,
        .num_splits = work_tile.count_splits(),
        .slices = slices,
        .shifted_split = work_tile.count_reducers(),
        .first_partial =
            get_first_partial_row(params, config, core::WorkTile::get_reducer_partial_index(first)),
        .split_stride = core::WorkTile::get_reducer_partial_index(1) * params.work_tile_rows,
        .shift = params.work_tile_rows};
    cut.first_worker = first;
  }

  /// By a warp, a lane for each cut. It calls `announce` once the duties are known.
  template <class Action, class Announce>
  __device__ __forceinline__ void arrive_and_wait(const KernelParams& params, Action on_delay,
                                                  Announce announce) {
    __syncwarp();
    if (count == 0) return announce();
    const bool attends = arch::get_lane_index() < count;
    Cut& cut = combines[attends ? arch::get_lane_index() : 0];
    Counter* const counter = params.counters + (cut.first_worker * gridDim.y + blockIdx.y);
    __builtin_assume(__isGlobal(counter));
    SplitBarrier barrier(counter, attends ? cut.rows.num_splits : 0);
    const SplitBarrier::CombineRange range =
        barrier.arrive_and_wait(blockIdx.x - cut.first_worker, cut.rows.slices, on_delay);
    if (attends) cut.range = range;
    announce();
    barrier.release_counter();
  }

  /// Calls `merge(slice, alone)` for each slice of the block's duties.
  template <class Combine>
  __device__ __forceinline__ void for_each_slice(const KernelParams& params, Combine merge) const {
#pragma unroll 1
    for (int i = count - 1; i >= 0; --i) {
      const Cut& cut = combines[i];
#pragma unroll 1
      for (int slice = cut.range.first_slice; slice < cut.range.end_slice; ++slice) {
        merge(CombineSlice(params, cut.rows, slice), cut.range.alone);
      }
    }
  }
};

}  // namespace mixmla::cuda
