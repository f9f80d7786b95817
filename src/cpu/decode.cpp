// Distributes a decode call over threads. The splits and their combine order are fixed before any
// thread starts, so the result does not depend on how many threads OpenMP supplies.
#include <omp.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/scheduler.hpp"
#include "cpu/backend.hpp"
#include "cpu/isa.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"
#include "cpu/workspace.hpp"

namespace mixmla::cpu {
namespace {

/// A thread gets several workers only if each has this many KV tiles: every split costs a combine.
constexpr int kMinTilesPerExtraWorker = 32;

/// The most KV tiles in one Task. Rounding errors would grow in an fp32 accumulator over many more.
constexpr int kMaxTaskTiles = 2048;

/// Returns an upper bound on the query rows of one request.
int get_max_request_rows(const core::Query& q) {
  return std::max(q.heads * (q.indptr != nullptr ? q.tokens : q.per_request), 1);
}

/// Makes a request's work tiles equal if its row count is known, because the scheduler gives them
/// equal costs. A row's bits depend on the other rows of its work tile, so an invariant call always
/// divides a request at multiples of kMaxWorkTileRows.
int choose_work_tile_rows(const DecodeParams& call) {
  const int rows = get_max_request_rows(call.q);
  if (call.q.indptr != nullptr || call.batch_invariant) return std::min(rows, kMaxWorkTileRows);
  const int num_groups = core::ceil_div(rows, kRowGroup);
  return core::ceil_div(num_groups, core::ceil_div(rows, kMaxWorkTileRows)) * kRowGroup;
}

class DecodeRunner {
 public:
  DecodeRunner(const DecodeParams& call, void* workspace)
      : call_(call),
        kernels_(get_kernels()),
        tiling_{.tile_tokens = kTileTokens,
                .work_tile_rows = choose_work_tile_rows(call),
                .overhead_tiles = 1,
                .invariant = call.batch_invariant},
        workspace_(call.get_latent_dim(), tiling_.work_tile_rows, workspace) {
    for (int request = 0; request < call.num_requests(); ++request)
      total_cost_ += get_cost(request);
    num_threads_ = total_cost_ > tiling_.get_work_tile_cost(1) ? get_num_decode_threads() : 1;
  }

  /// Runs an equal partition on every worker, then combines the work tiles that were split.
  void run_stream_k() const {
    const core::Partitioner partitioner(total_cost_, choose_num_workers(), tiling_.overhead_tiles);
    const int num_workers = partitioner.get_num_workers();
    find_partition_starts(partitioner);
#pragma omp parallel num_threads(num_threads_)
    {
#pragma omp for schedule(dynamic)
      for (int worker = 0; worker < num_workers; ++worker) run_worker(partitioner, worker);

#pragma omp for collapse(2) nowait
      for (int row = 0; row < tiling_.work_tile_rows; ++row) {
        for (int worker = 0; worker < num_workers; ++worker) {
          const Split& first_split = workspace_.get_split(worker);
          if (first_split.is_unsplit) continue;
          const core::WorkTile& work_tile = first_split.work_tile;
          combine_splits(first_split, row, work_tile.count_splits(),
                         [&](int i) { return work_tile.get_partial_index(worker + i); });
        }
      }
    }
  }

  /// Every split of an invariant call needs its own partial, so the work tiles run in waves that
  /// fit the workspace.
  void run_invariant() const {
    core::TileScheduler scheduler({total_cost_, 1, tiling_.overhead_tiles}, 0, {});
    int num_splits = 0;
    for (Split split; scheduler.next(call_, tiling_, split);) {
      if (split.first_granule == 0 &&
          num_splits + split.work_tile.num_granules > Workspace::get_num_partials()) {
        run_wave(num_splits);
        num_splits = 0;
      }
      workspace_.get_split(num_splits++) = split;
    }
    run_wave(num_splits);
  }

 private:
  std::int64_t get_cost(int request) const {
    return tiling_.get_request_cost(call_, call_.get_request(request));
  }

  int choose_num_workers() const {
    if (num_threads_ == 1) return 1;
    const std::int64_t per_thread = total_cost_ / num_threads_ / kMinTilesPerExtraWorker;
    const std::int64_t num_workers =
        num_threads_ * std::clamp<std::int64_t>(per_thread, 1, kMaxWorkersPerThread);
    return static_cast<int>(std::min(num_workers, total_cost_));
  }

  void find_partition_starts(const core::Partitioner& partitioner) const {
    core::PartitionStart start;
    for (int worker = 0; worker < partitioner.get_num_workers(); ++worker) {
      while (worker > 0 && start.request + 1 < call_.num_requests()) {
        const std::int64_t next_offset = start.offset + get_cost(start.request);
        if (partitioner.starts_within(worker, start.offset, next_offset)) break;
        start = {start.request + 1, next_offset};
      }
      workspace_.get_partition_start(worker) = start;
    }
  }

  /// If the worker runs the first split of a split work tile, stores it in get_split(worker).
  /// Otherwise leaves `is_unsplit` set there.
  void run_worker(const core::Partitioner& partitioner, int worker) const {
    Split& first_split = workspace_.get_split(worker);
    first_split.is_unsplit = true;
    core::TileScheduler scheduler(partitioner, worker, workspace_.get_partition_start(worker));
    for (Split split; scheduler.next(call_, tiling_, split);) {
      run_split(split, split.work_tile.get_partial_index(worker));
      if (!split.is_unsplit && split.work_tile.get_first_worker() == worker) first_split = split;
    }
  }

  void run_wave(int num_splits) const {
#pragma omp parallel num_threads(num_threads_)
    {
#pragma omp for schedule(dynamic)
      for (int index = 0; index < num_splits; ++index)
        run_split(workspace_.get_split(index), index);

#pragma omp for collapse(2) nowait
      for (int row = 0; row < tiling_.work_tile_rows; ++row) {
        for (int index = 0; index < num_splits; ++index) {
          const Split& split = workspace_.get_split(index);
          if (split.is_unsplit || split.first_granule != 0) continue;
          combine_splits(split, row, split.work_tile.num_granules,
                         [&](int i) { return index + i; });
        }
      }
    }
  }

  QueryRows get_query_rows(const Split& split) const {
    const int remaining_rows = split.request.tokens * call_.q.heads - split.first_row;
    return {split.request, split.first_row, std::min(remaining_rows, tiling_.work_tile_rows)};
  }

  /// Writes the result of an unsplit work tile to the output, and any other to `partial_index`.
  void run_split(const Split& split, int partial_index) const {
    const QueryRows rows = get_query_rows(split);
    const Partial result = compute_split(split, rows);
    if (split.is_unsplit) {
      for (int row = 0; row < rows.num_rows; ++row) kernels_.finalize_row(call_, rows, result, row);
    } else {
      // Copied, not accumulated in place: another thread may be writing the adjacent partial.
      const Partial partial = workspace_.get_partial(partial_index);
      std::copy_n(result.states, rows.num_rows, partial.states);
      std::copy_n(result.acc_o, rows.num_rows * call_.get_latent_dim(), partial.acc_o);
    }
  }

  /// Runs the split's tiles in each segment as tasks, and combines them in the thread's memory.
  Partial compute_split(const Split& split, const QueryRows& rows) const {
    const int thread = omp_get_thread_num();
    const Scratch scratch = workspace_.get_scratch(thread);
    const Partial total = workspace_.get_split_result(thread);
    const Partial task_result = workspace_.get_task_result(thread);
    std::fill_n(total.states, rows.num_rows, core::SoftmaxState{});  // a split may have no tiles

    bool is_first_task = true;
    for (int segment = 0; segment < call_.num_segments; ++segment) {
      const core::TileRange tiles = tiling_.get_segment_tiles(
          call_.mask, split.request, {split.begin_tile, split.end_tile}, segment);
      for (int tile = tiles.begin; tile < tiles.end; tile += kMaxTaskTiles) {
        const int end_tile = std::min(tile + kMaxTaskTiles, tiles.end);
        const Task task{rows, segment, {tile * kTileTokens, end_tile * kTileTokens}};
        kernels_.compute_attention(call_, task, scratch, is_first_task ? total : task_result);
        if (std::exchange(is_first_task, false)) continue;
        for (int row = 0; row < rows.num_rows; ++row) {
          kernels_.combine_row(call_, total, task_result, row);
        }
      }
    }
    return total;
  }

  /// Combines `row` over a work tile's splits, in their order, and writes it to the output.
  template <class GetPartialIndex>
  void combine_splits(const Split& first_split, int row, int num_splits,
                      GetPartialIndex get_partial_index) const {
    const QueryRows rows = get_query_rows(first_split);
    if (row >= rows.num_rows) return;
    const Partial total = workspace_.get_partial(get_partial_index(0));
    for (int i = 1; i < num_splits; ++i) {
      kernels_.combine_row(call_, total, workspace_.get_partial(get_partial_index(i)), row);
    }
    kernels_.finalize_row(call_, rows, total, row);
  }

  const DecodeParams& call_;
  const Kernels& kernels_;
  core::Tiling tiling_;
  Workspace workspace_;
  std::int64_t total_cost_ = 0;
  int num_threads_ = 1;
};

}  // namespace

std::size_t get_workspace_bytes(const DecodeParams& call) {
  // The size must be monotonic in the number of query tokens, and choose_work_tile_rows is not.
  const int rows = std::min(get_max_request_rows(call.q), kMaxWorkTileRows);
  return Workspace(call.get_latent_dim(), rows, nullptr).get_bytes();
}

void decode(const DecodeParams& call, void* workspace) {
  const DecodeRunner runner(call, workspace);
  if (call.batch_invariant) {
    runner.run_invariant();
  } else {
    runner.run_stream_k();
  }
}

}  // namespace mixmla::cpu
