// Device-side Stream-K scheduling: each block derives its work from the lengths in device memory.
#pragma once

#include <climits>
#include <cstdint>

#include "cuda_released/core/scheduler.hpp"
#include "cuda_released/cuda/arch/mma.cuh"
#include "cuda_released/cuda/arch/sync.cuh"
#include "cuda_released/gpu/params.cuh"

namespace mixmla::released::cuda {

/// A split, restricted to this block's query rows.
struct WorkInfo {
  core::Split split;
  int first_row;  ///< index within the request's query rows
  int num_rows;

  __device__ __forceinline__ int count_tiles() const { return split.end_tile - split.begin_tile; }
};

/// Sets `work.first_row` and `work.num_rows`, and returns whether this block has any rows of the
/// split. With `params.is_uniform` it always has.
__device__ __forceinline__ bool select_block_rows(const KernelParams& params,
                                                  const TileConfig& config, WorkInfo& work) {
  work.first_row = work.split.first_row + blockIdx.y * config.block_rows;
  work.num_rows =
      min(work.split.request.tokens * params.call.q.heads - work.first_row, config.block_rows);
  return params.is_uniform || work.num_rows > 0;
}

__device__ __forceinline__ bool get_next_work(const KernelParams& params, const TileConfig& config,
                                              core::TileScheduler& scheduler, WorkInfo& work) {
  while (scheduler.next(params.call, config.get_tiling(params), work.split)) {
    if (select_block_rows(params, config, work)) return true;
  }
  return false;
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

/// Sums `value`, which must be in [0, 2^54), over the warp.
__device__ __forceinline__ std::int64_t warp_sum(std::int64_t value) {
  constexpr int kLowBits = 27;
  const unsigned low = __reduce_add_sync(arch::kFullMask, unsigned(value) % (1U << kLowBits));
  const unsigned high = __reduce_add_sync(arch::kFullMask, unsigned(value >> kLowBits));
  return (std::int64_t{high} << kLowBits) + low;
}

/// Uses fewer workers than blocks if there are too few tiles, or if that avoids splitting
/// equal-length requests at a small cost.
__device__ __forceinline__ core::Partitioner make_partitioner(const KernelParams& params,
                                                              const TileConfig& config,
                                                              std::int64_t total_cost) {
  const int cost = static_cast<int>(std::min<std::int64_t>(total_cost, INT_MAX));
  const int num_requests = params.call.index.batch;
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
  if (scheduler.step(call, tiling, request, work.split) & select_block_rows(params, config, work)) {
    notify(work);
  } else {
    work.num_rows = 0;
  }
  schedule.scheduler = scheduler;
  schedule.first_work = work;
  return true;
}

/// Returns the first partial row of `partial_index` for blocks with this blockIdx.y.
__device__ __forceinline__ int get_first_partial_row(const KernelParams& params,
                                                     const TileConfig& config, int partial_index) {
  return partial_index * params.work_tile_rows + blockIdx.y * config.block_rows;
}

/// In a batch-invariant call each request has consecutive partial rows for its splits. The result
/// fits an int: no workspace has 2^31 partial rows.
__device__ __forceinline__ int get_first_invariant_partial_row(const KernelParams& params,
                                                               const core::Request& request,
                                                               int split) {
  return (request.first_token * params.invariant_splits + split * request.tokens) *
         params.call.q.heads;
}

/// The pointers and mask of one query row. Padding rows repeat the last query and have null output
/// pointers.
struct alignas(16) QueryRowInfo {
  const std::uint8_t* q_latent = nullptr;
  const std::uint8_t* q_rope = nullptr;
  uint4* values = nullptr;        ///< in the output, or in `partials` for a split work tile
  PartialState* state = nullptr;  ///< split work tiles only
  float* lse = nullptr;           ///< unsplit work tiles only, if requested
  float sink_logit = -INFINITY;   ///< unsplit work tiles only; in base 2
  int kv_end = INT_MAX;           ///< the row attends to positions below this

  __device__ __forceinline__ void store_softmax_state(core::SoftmaxState softmax) const {
    __builtin_assume(__isGlobal(state) && __isGlobal(lse));
    if (state != nullptr) state->softmax = softmax;
    if (lse != nullptr) *lse = softmax.get_lse();
  }

  __device__ __forceinline__ void store_descale(float descale) const {
    __builtin_assume(__isGlobal(state));
    if (state != nullptr) state->descale = descale;
  }
};

/// Returns the output pointers and sink logit of (`token`, `head`).
__device__ __forceinline__ QueryRowInfo get_output_row(const core::DecodeParams& call, int token,
                                                       int head) {
  const core::Output& out = call.out;
  return {.values = reinterpret_cast<uint4*>(out.rows.row(token, head)),
          .lse = out.lse != nullptr ? out.lse + (token * call.q.heads + head) : nullptr,
          .sink_logit = core::get_sink_logit(out.sinks, head)};
}

__device__ __forceinline__ QueryRowInfo get_query_row(const KernelParams& params,
                                                      const TileConfig& config,
                                                      const WorkInfo& work, int block_row) {
  const core::DecodeParams& call = params.call;
  const core::Split& split = work.split;
  const int request_row = work.first_row + min(block_row, work.num_rows - 1);
  const int request_token = request_row / params.heads_divisor;
  const int head = request_row % params.heads_divisor;
  const int token = split.request.first_token + request_token;

  QueryRowInfo row;
  if (split.is_unsplit) {
    row = get_output_row(call, token, head);
  } else {
    const std::int64_t partial_row =
        call.batch_invariant
            ? get_first_invariant_partial_row(params, split.request, split.first_granule) +
                  request_row
            : get_first_partial_row(params, config, split.work_tile.get_partial_index(blockIdx.x)) +
                  block_row;
    row.values = params.partials.values + partial_row * (call.cache.latent_dim / kVectorColumns);
    row.state = params.partials.states + partial_row;
  }
  if (block_row >= work.num_rows) row = {};
  row.q_latent = call.q.latent.row(token, head);
  row.q_rope = call.q.rope.row(token, head);
  row.kv_end = call.get_kv_end(split.request, request_token);
  return row;
}

}  // namespace mixmla::released::cuda
