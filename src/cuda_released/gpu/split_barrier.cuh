// A barrier among the blocks that share a split work tile. It assigns the slices of the combine.
//
// The blocks are not guaranteed to be co-resident, so the wait has a timeout. If any block has
// timed out, the last to arrive combines all slices. The result is the same either way.
#pragma once

#include <cuda/atomic>

#include <cstdint>

#include "cuda_released/gpu/combine.cuh"
#include "cuda_released/gpu/scheduler.cuh"

namespace mixmla::released::cuda {

/// One block's handle on the barrier. The counter packs the numbers of arrivals, releases and
/// timeouts. The last block to release it resets it to zero.
class SplitBarrier {
 public:
  /// The slices [first_slice, end_slice) that this block must combine.
  struct CombineRange {
    int first_slice;
    int end_slice;
    bool is_exclusive;  ///< no other block reads these slices
  };

  /// Each lane may handle a different barrier. Inactive lanes pass `num_splits` = 0.
  __device__ __forceinline__ SplitBarrier(Counter* counter, int num_splits)
      : counter_(counter->value), num_splits_(num_splits) {}

  /// The block's earlier writes become visible to every block that gets a non-empty range. Waits
  /// only if `slice` < `num_slices`, and calls `on_delay` after kDelayPolls polls.
  template <class Action>
  __device__ __forceinline__ CombineRange arrive_and_wait(int slice, int num_slices,
                                                          Action on_delay) {
    std::uint32_t observed = fetch_add(1, ::cuda::memory_order_acq_rel) + 1;
    const bool combines_all = count_arrivals(observed) == num_splits_ && observed >= kTimedOut;
    const bool has_slice = slice < num_slices;
    const auto is_pending = [&] { return has_slice && count_arrivals(observed) < num_splits_; };
#pragma unroll 1
    for (int polls = 0; polls < kTimeoutPolls; ++polls) {
      const bool is_waiting = is_pending() && observed < kTimedOut;
      if (!__any_sync(arch::kFullMask, is_waiting)) break;
      if (polls == kDelayPolls) on_delay();
      if (is_waiting) observed = counter_.load(::cuda::memory_order_acquire);
    }
    const bool timed_out = is_pending();
    bool combines_slice = has_slice;
    if (__any_sync(arch::kFullMask, timed_out)) {
      // The last block may have arrived since the final poll, and then relies on this one.
      combines_slice &= count_arrivals(fetch_add(timed_out ? kTimedOut : 0,
                                                 ::cuda::memory_order_acquire)) == num_splits_;
    }
    return {.first_slice = combines_all ? 0 : slice,
            .end_slice = combines_all ? num_slices : slice + (combines_slice ? 1 : 0),
            .is_exclusive = !timed_out && observed < kTimedOut};
  }

  /// Separate from arrive_and_wait(), to keep this round trip off the critical path.
  __device__ __forceinline__ void release_counter() const {
    if (count_releases(fetch_add(kReleased, ::cuda::memory_order_relaxed)) + 1 == num_splits_) {
      counter_.store(0, ::cuda::memory_order_relaxed);
    }
  }

 private:
  static constexpr int kDelayPolls = 8;
  /// About 150 us: longer than the skew between co-resident blocks.
  static constexpr int kTimeoutPolls = 400;
  static constexpr std::uint32_t kReleased = 1 << 10;
  static constexpr std::uint32_t kTimedOut = 1 << 20;
  static_assert(kMaxBlocks < kReleased);

  __device__ __forceinline__ static int count_arrivals(std::uint32_t value) {
    return value % kReleased;
  }
  __device__ __forceinline__ static int count_releases(std::uint32_t value) {
    return value % kTimedOut / kReleased;
  }

  __device__ __forceinline__ std::uint32_t fetch_add(std::uint32_t amount,
                                                     ::cuda::memory_order order) const {
    return num_splits_ > 0 ? counter_.fetch_add(amount, order) : 0;
  }

  ::cuda::atomic_ref<std::uint32_t, ::cuda::thread_scope_device> counter_;
  int num_splits_;
};

/// The block's split work tiles, in shared memory. `count` must be initialized to zero.
struct PendingCombines {
  struct alignas(16) Entry {
    SplitRows rows;
    int first_worker;
    SplitBarrier::CombineRange range;
  };

  Entry entries[2];
  int count;

  /// Returns whether `work` is a split that this kernel combines.
  __device__ __forceinline__ static bool is_required_for(const KernelParams& params,
                                                         const WorkInfo& work) {
    return !work.split.is_unsplit && !params.call.batch_invariant;
  }

  /// Called by one warp. The work tile's first `num_slices` workers will each combine one slice.
  __device__ __forceinline__ void add_work(const KernelParams& params, const TileConfig& config,
                                           const WorkInfo& work, int num_slices) {
    const core::WorkTile& work_tile = work.split.work_tile;
    const int first_worker = work_tile.get_first_worker();
    if (arch::get_lane_index() != 0) return;
    Entry& entry = entries[count++];
    entry.rows = {
        .first_row = work.split.request.first_token * params.call.q.heads + work.first_row,
        .num_rows = work.num_rows,
        .num_splits = work_tile.count_splits(),
        .num_slices = num_slices,
        .shifted_split = work_tile.count_reducers(),
        .first_partial_row = get_first_partial_row(
            params, config, core::WorkTile::get_reducer_partial_index(first_worker)),
        .split_stride = core::WorkTile::get_reducer_partial_index(1) * params.work_tile_rows,
        .shift = params.work_tile_rows};
    entry.first_worker = first_worker;
  }

  /// Called by one warp, with one lane per entry. Calls `notify` once every `range` is stored.
  template <class Action, class Notify>
  __device__ __forceinline__ void arrive_and_wait(const KernelParams& params, Action on_delay,
                                                  Notify notify) {
    __syncwarp();
    if (count == 0) return notify();
    const bool is_active = arch::get_lane_index() < count;
    Entry& entry = entries[is_active ? arch::get_lane_index() : 0];
    Counter* const counter = params.counters + (entry.first_worker * gridDim.y + blockIdx.y);
    __builtin_assume(__isGlobal(counter));
    SplitBarrier barrier(counter, is_active ? entry.rows.num_splits : 0);
    const SplitBarrier::CombineRange range =
        barrier.arrive_and_wait(blockIdx.x - entry.first_worker, entry.rows.num_slices, on_delay);
    if (is_active) entry.range = range;
    notify();
    barrier.release_counter();
  }

  /// Calls `combine(slice, is_exclusive)` for each slice in the block's ranges.
  template <class Combine>
  __device__ __forceinline__ void for_each_slice(const KernelParams& params,
                                                 Combine combine) const {
#pragma unroll 1
    for (int i = count - 1; i >= 0; --i) {
      const Entry& entry = entries[i];
#pragma unroll 1
      for (int slice = entry.range.first_slice; slice < entry.range.end_slice; ++slice) {
        combine(CombineSlice(params, entry.rows, slice), entry.range.is_exclusive);
      }
    }
  }
};

}  // namespace mixmla::released::cuda
