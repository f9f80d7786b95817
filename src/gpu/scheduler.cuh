// Device-side Stream-K scheduling: each block derives its work from the lengths in device memory.
#pragma once

#include <bit>
#include <climits>
#include <cstdint>

#include "arch/sync.cuh"
#include "core/scheduler.hpp"
#include "gpu/params.cuh"

namespace mixmla::gpu {

/// Where a mainloop stores the result of a work item.
enum class Destination : int {
  output,
  partial,  ///< for the combine of the work tile's splits
  carry     ///< added to the result of the split's earlier work items
};

/// A work item: this block's query rows of a split, against up to `max_work_item_tiles` of its
/// tiles. Nearly every split is a single work item.
struct WorkInfo {
  core::Split split;
  int first_row;  ///< index within the request's query rows
  int num_rows;
  int begin_tile;
  int end_tile;
  Destination destination;

  __device__ __forceinline__ int count_tiles() const { return end_tile - begin_tile; }
  __device__ __forceinline__ bool begins_split() const { return begin_tile == split.begin_tile; }
  __device__ __forceinline__ bool ends_split() const { return end_tile == split.end_tile; }

  /// Returns token * heads + head of the first row.
  __device__ __forceinline__ int get_first_call_row(const core::DecodeParams& call) const {
    return split.request.first_token * call.q.heads + first_row;
  }
};

/// Makes `work` the first work item of `work.split`. Returns whether this block has any rows of the
/// split, as it always has with `params.is_uniform`.
__device__ __forceinline__ bool begin_split(const KernelParams& params, const TileConfig& config,
                                            WorkInfo& work) {
  const core::Split& split = work.split;
  work.first_row = split.first_row + blockIdx.y * config.block_rows;
  work.num_rows =
      min(split.request.tokens * params.call.q.heads - work.first_row, config.block_rows);
  work.begin_tile = split.begin_tile;
  work.end_tile = min(split.begin_tile + config.max_work_item_tiles, split.end_tile);
  const Destination destination = split.is_unsplit ? Destination::output : Destination::partial;
  work.destination = work.ends_split() ? destination : Destination::carry;
  return params.is_uniform || work.num_rows > 0;
}

/// Sets `work` to the work item after `previous`, which may be the same object. After the last,
/// `work.num_rows` is 0.
__device__ __forceinline__ void get_next_work(const KernelParams& params, const TileConfig& config,
                                              core::TileScheduler& scheduler,
                                              const WorkInfo& previous, WorkInfo& work) {
  if (previous.num_rows > 0 && !previous.ends_split()) [[unlikely]] {
    work = previous;
    work.begin_tile = work.end_tile;
    work.end_tile = min(work.begin_tile + config.max_work_item_tiles, work.split.end_tile);
    return;
  }
  while (scheduler.next(params.call, config.get_tiling(params), work.split)) {
    if (begin_split(params, config, work)) return;
  }
  work.num_rows = 0;
}

inline constexpr int kScanWarps = 8;

/// The shared memory and the results of find_first_work.
struct alignas(16) SchedulerStorage {
  core::TileScheduler scheduler;  ///< the state after the first step
  WorkInfo first_work;            ///< the result of that step; rarely empty (`num_rows` = 0)
  std::int64_t warp_costs[kScanWarps];
  arch::Mbarrier costs_ready;

  __device__ __forceinline__ void init() { costs_ready.init(kScanWarps * arch::kWarpSize); }
};

/// Sums `value`, which must be in [0, 2^52), over the warp.
__device__ __forceinline__ std::int64_t warp_sum(std::int64_t value) {
  constexpr int kLowBits = 32 - std::countr_zero(unsigned{arch::kWarpSize});
  const unsigned low = arch::reduce_sum(unsigned(value) % (1U << kLowBits));
  const unsigned high = arch::reduce_sum(unsigned(value >> kLowBits));
  return (std::int64_t{high} << kLowBits) + low;
}

/// Uses fewer workers than blocks if there are too few tiles, or if that avoids splitting
/// equal-length requests at a small cost.
__device__ __forceinline__ core::Partitioner make_partitioner(const KernelParams& params,
                                                              const TileConfig& config,
                                                              std::int64_t total_cost) {
  const int cost = static_cast<int>(std::min<std::int64_t>(total_cost, INT_MAX));
  const int num_requests = params.call.get_batch_size();
  const int num_tiles = cost - num_requests * config.overhead_tiles;
  const int max_useful_workers = max(min(max(num_tiles, num_requests), cost), 1);
  const bool may_be_equal_lengths = cost % params.batch_divisor == 0;
  const int num_workers =
      may_be_equal_lengths && cost <= params.aligned_cost ? params.aligned_workers : gridDim.x;
  return {total_cost, min(num_workers, max_useful_workers), config.overhead_tiles};
}

/// Waits for the previous kernel, then scans the requests' costs with kScanWarps warps. The thread
/// that finds the start of the block's partition still has that request in registers, so it takes
/// the scheduler's first step. It calls `notify(work)` at once if the step produced work, and then
/// fills `schedule`. Only that thread returns true.
template <class Notify>
__device__ __forceinline__ bool find_first_work(const KernelParams& params,
                                                const TileConfig& config,
                                                SchedulerStorage& schedule, int warp,
                                                Notify notify) {
  const core::DecodeParams& call = params.call;
  const core::Tiling tiling = config.get_tiling(params);
  const int lane = arch::get_lane_index();
  const int num_requests = call.num_requests();
  const bool is_single_warp = num_requests <= arch::kWarpSize;
  const int requests_per_thread = (num_requests - 1U) / (kScanWarps * arch::kWarpSize) + 1;
  const int first_request = (warp * arch::kWarpSize + lane) * requests_per_thread;
  arch::wait_grid_dependency();
  if (is_single_warp && warp > 0) return false;

  // Iterate in reverse, so that `request` ends as the thread's first request.
  core::Request request;
  std::int64_t cost = 0;
  int request_index = first_request + requests_per_thread;
#pragma unroll 1
  do {
    --request_index;
    request = call.get_request(min(request_index, num_requests - 1));
    cost += request_index < num_requests ? tiling.get_request_cost(call, request) : 0;
  } while (request_index > first_request);

  std::int64_t total_cost = warp_sum(cost);
  std::int64_t end_cost = arch::inclusive_sum(cost);
  if (!is_single_warp) {
    if (lane == 0) schedule.warp_costs[warp] = total_cost;
    schedule.costs_ready.sync(0);
    const std::int64_t warp_cost = lane < kScanWarps ? schedule.warp_costs[lane] : 0;
    total_cost = warp_sum(warp_cost);
    end_cost += warp_sum(lane < warp ? warp_cost : 0);
  }

  const core::Partitioner partitioner = make_partitioner(params, config, total_cost);
  const bool is_idle = blockIdx.x >= partitioner.get_num_workers();
  const bool has_partition_start = partitioner.starts_within(blockIdx.x, end_cost - cost, end_cost);
  if (!(is_idle || blockIdx.x == 0 ? first_request == 0 : has_partition_start)) return false;

  core::TileScheduler scheduler(partitioner, blockIdx.x,
                                {is_idle ? num_requests : first_request, end_cost - cost});
  WorkInfo work;
  if (scheduler.step(call, tiling, request, work.split) & begin_split(params, config, work)) {
    notify(work);
  } else {
    work.num_rows = 0;
  }
  schedule.scheduler = scheduler;
  schedule.first_work = work;
  return true;
}

}  // namespace mixmla::gpu
