// Stream-K scheduling with split-KV, shared by CPU threads and GPU blocks (the workers).
//
// A work tile is up to `work_tile_rows` query rows against all KV tiles of one request. The work
// tiles' costs are concatenated, and each worker takes an equal partition of the total. A worker
// needs only the total cost and the request in which its partition starts; it then iterates
// independently. A work tile that crosses a partition boundary is divided into splits, whose
// partial results are combined.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/macros.hpp"
#include "cuda_released/core/decode.hpp"
#include "cuda_released/core/math.hpp"

namespace mixmla::released::core {

/// The maximum number of splits of a work tile in a batch-invariant call.
inline constexpr int kMaxInvariantSplits = 64;

/// A kernel's tile sizes and cost model. Costs are in KV tiles.
struct Tiling {
  int tile_tokens;                ///< tokens in a KV tile; splits start at multiples of it
  int work_tile_rows;             ///< query rows that share one read of the KV tiles
  int overhead_tiles;             ///< the cost of a split's prologue and epilogue
  bool invariant;                 ///< splits depend only on the request's length, not on the batch
  bool single_work_tile = false;  ///< every request is known to have exactly one work tile

  MIXMLA_INLINE int count_tiles(int length) const {
    return static_cast<int>(static_cast<unsigned>(length + tile_tokens - 1) / tile_tokens);
  }

  MIXMLA_INLINE int count_work_tiles(const DecodeParams& call, const Request& request) const {
    return single_work_tile ? 1 : ceil_div(request.tokens * call.q.heads, work_tile_rows);
  }

  /// Returns the KV tiles in a granule, the unit that is never divided. An invariant call makes
  /// each granule a split: about sqrt(tiles) of them give a small batch parallelism and keep a
  /// large batch's combine cheap.
  MIXMLA_INLINE int get_granule_tiles(int tiles) const {
    if (!invariant) return 1;
    constexpr int kMinGranuleTiles = 4;
    int granule = kMinGranuleTiles;
    while (granule * std::min(granule, int{kMaxInvariantSplits}) < tiles) granule *= 2;
    return granule;
  }

  /// An empty work tile has one granule too, so that a worker writes its result.
  MIXMLA_INLINE int count_granules(int tiles) const {
    return std::max(invariant ? ceil_div(tiles, get_granule_tiles(tiles)) : tiles, 1);
  }

  /// Returns an upper bound on count_granules(t) for every t <= tiles in an invariant call.
  MIXMLA_INLINE int get_max_invariant_splits(int tiles) const {
    return clamp(tiles, 1, std::min(get_granule_tiles(tiles), int{kMaxInvariantSplits}));
  }

  MIXMLA_INLINE int get_work_tile_cost(int tiles) const {
    return tiles + overhead_tiles * (invariant ? count_granules(tiles) : 1);
  }

  MIXMLA_INLINE std::int64_t get_request_cost(const DecodeParams& call,
                                              const Request& request) const {
    return std::int64_t{count_work_tiles(call, request)} *
           get_work_tile_cost(count_tiles(request.kv_range.length));
  }
};

/// Cost offsets are fixed-point numbers: worker w's partition starts at w * kPartitionSize.
inline constexpr int kPartitionBits = 16;
inline constexpr int kPartitionSize = 1 << kPartitionBits;

/// A work tile's range [begin, end) of fixed-point offsets, which determines its workers.
struct WorkTile {
  int begin = 0;
  int end = 0;
  int first_granule_offset = 0;  ///< offsets below this stand for the overhead
  int num_granules = 0;

  MIXMLA_INLINE int get_last_worker() const { return std::max(end - 1, 0) >> kPartitionBits; }
  MIXMLA_INLINE int get_first_worker() const {
    return std::min(begin >> kPartitionBits, get_last_worker());
  }
  MIXMLA_INLINE int count_splits() const { return get_last_worker() - get_first_worker() + 1; }

  /// Returns the number of workers whose partition ends in this work tile, and which can therefore
  /// reduce it: all of its workers, or all but the last.
  MIXMLA_INLINE int count_reducers() const { return (end >> kPartitionBits) - get_first_worker(); }

  /// Returns the index of the partial result of `worker`'s split. A worker has two: one for the
  /// work tile in which its partition ends, and one for a work tile in which it only starts.
  MIXMLA_INLINE int get_partial_index(int worker) const {
    return get_reducer_partial_index(worker) + (worker < end >> kPartitionBits ? 0 : 1);
  }
  MIXMLA_INLINE static int get_reducer_partial_index(int worker) { return 2 * worker; }

  /// Returns the first granule of `worker` or a later worker. The result need only be monotonic in
  /// `worker` and identical in every caller, so it is rounded in floating point: it is on the
  /// critical path to a GPU's first load.
  MIXMLA_INLINE int get_first_granule(int worker) const {
    const float granules_per_offset =
        fast_divide(static_cast<float>(num_granules),
                    static_cast<float>(std::max(end - first_granule_offset, 1)));
    const auto distance = static_cast<float>(
        std::max(std::min(worker * kPartitionSize, end) - first_granule_offset, 0));
    const int granule =
        std::min(static_cast<int>(fmaf(distance, granules_per_offset, 0.5F)), num_granules);
    return worker > get_last_worker() ? num_granules : granule;
  }
};

/// Converts cumulative costs to fixed-point offsets. An offset near a partition boundary snaps to
/// it, because a very short split would cost its worker a full overhead.
class Partitioner {
 public:
  /// `workers` is at most `total_cost`, or is 1.
  MIXMLA_INLINE Partitioner(std::int64_t total_cost, int workers, int overhead_tiles)
      : num_workers_(workers),
        offset_per_tile_(fast_divide(static_cast<float>(workers * kPartitionSize),
                                     static_cast<float>(std::max<std::int64_t>(total_cost, 1)))) {
    constexpr float kMinMargin = 0x1p-10F * kPartitionSize;  // exceeds an offset's rounding error
    const float margin = fmaxf(kMarginTiles * offset_per_tile_, kMinMargin);
    const auto overhead = static_cast<float>(overhead_tiles);
    // snap_before_ + snap_after_ is at most kPartitionSize.
    snap_before_ =
        static_cast<int>(fminf(fmaf(overhead, offset_per_tile_, margin), 0.625F * kPartitionSize));
    snap_after_ = static_cast<int>(fminf(margin, 0.375F * kPartitionSize));
  }

  MIXMLA_INLINE int get_num_workers() const { return num_workers_; }

  /// Returns whether `worker`'s partition starts within the cumulative costs [begin, end). For
  /// worker > 0 this holds for exactly one request.
  MIXMLA_INLINE bool starts_within(int worker, std::int64_t begin, std::int64_t end) const {
    return (to_fixed_point(begin) <= worker * kPartitionSize) &
           (worker * kPartitionSize < to_fixed_point(end));
  }

  /// Returns the fixed-point offset of the cumulative cost `offset`.
  MIXMLA_INLINE int to_fixed_point(std::int64_t offset) const {
    const int exact = static_cast<int>(static_cast<float>(offset) * offset_per_tile_);
    const int boundary = (exact + snap_before_) & -kPartitionSize;
    return exact - boundary <= snap_after_ ? boundary : exact;
  }

  /// Every worker pays one overhead at the start of its partition, so the overhead reduces a
  /// worker's tiles only if the work tile starts granule the partition.
  MIXMLA_INLINE WorkTile make_work_tile(int begin, int end, int num_granules) const {
    const int overhead = (begin & (kPartitionSize - 1)) != 0 ? snap_before_ - snap_after_ : 0;
    return {begin, end, begin + overhead, num_granules};
  }

 private:
  static constexpr float kMarginTiles = 0.5F;

  int num_workers_;
  float offset_per_tile_;
  int snap_before_ = 0;  ///< an offset at most this far before a boundary snaps to it
  int snap_after_ = 0;   ///< and so does one at most this far after it
};

/// One worker's part of one work tile. It may have no KV tiles.
struct Split {
  Request request;
  WorkTile work_tile;
  int first_row = 0;  ///< among the request's query rows
  int first_granule = 0;
  int begin_tile = 0;
  int end_tile = 0;
  bool is_unsplit = false;  ///< the work tile has no other split, so this result is final
};

/// The request at which a worker starts to iterate: the one for which Partitioner::starts_within
/// holds, or any earlier one. Worker 0 starts at request 0.
struct PartitionStart {
  int request = 0;
  std::int64_t offset = 0;  ///< the cost of the requests before it
};

/// Iterates over one worker's splits in order.
class TileScheduler {
 public:
  MIXMLA_INLINE TileScheduler(Partitioner partitioner, int worker, PartitionStart start)
      : partitioner_(partitioner),
        worker_(worker),
        request_(start.request),
        offset_(start.offset),
        fixed_offset_(partitioner.to_fixed_point(start.offset)) {}

  /// Fills `split` and returns true, or returns false at the end of the partition.
  MIXMLA_INLINE bool next(const DecodeParams& call, const Tiling& tiling, Split& split) {
    while (!is_done(call)) {
      if (step(call, tiling, call.get_request(request_), split)) return true;
    }
    return false;
  }

  // The steps of `next`, for a caller that has already loaded the request.

  MIXMLA_INLINE bool is_done(const DecodeParams& call) const {
    return (request_ >= call.num_requests()) | (fixed_offset_ > (worker_ + 1) * kPartitionSize);
  }

  /// Advances by one work tile of `request`, or by one granule in an invariant call. `request` must
  /// be the scheduler's current request. Returns whether `split` belongs to this worker.
  MIXMLA_INLINE bool step(const DecodeParams& call, const Tiling& tiling, const Request& request,
                          Split& split) {
    const int num_work_tiles = tiling.count_work_tiles(call, request);
    if (num_work_tiles == 0) {
      ++request_;
      return false;
    }
    const int tiles = tiling.count_tiles(request.kv_range.length);
    const int granule_tiles = tiling.get_granule_tiles(tiles);
    const std::int64_t end_offset = offset_ + tiling.get_work_tile_cost(tiles);
    const WorkTile work_tile = partitioner_.make_work_tile(
        fixed_offset_, partitioner_.to_fixed_point(end_offset), tiling.count_granules(tiles));
    const int begin = tiling.invariant && next_granule_ > 0 ? next_granule_
                                                            : work_tile.get_first_granule(worker_);
    const int worker_end = work_tile.get_first_granule(worker_ + 1);
    const int end = tiling.invariant ? std::min(begin + 1, worker_end) : worker_end;
    split = {.request = request,
             .work_tile = work_tile,
             .first_row = tiling.single_work_tile ? 0 : work_tile_index_ * tiling.work_tile_rows,
             .first_granule = begin,
             .begin_tile = std::min(begin * granule_tiles, tiles),
             .end_tile = std::min(end * granule_tiles, tiles),
             .is_unsplit =
                 tiling.invariant ? work_tile.num_granules == 1 : work_tile.count_splits() == 1};

    next_granule_ = end;
    if (end == worker_end) finish_work_tile(work_tile, end_offset, num_work_tiles);
    if (tiling.invariant) return begin < end;
    return (work_tile.get_first_worker() <= worker_) & (worker_ <= work_tile.get_last_worker());
  }

 private:
  MIXMLA_INLINE void finish_work_tile(const WorkTile& work_tile, std::int64_t end_offset,
                                      int num_work_tiles) {
    offset_ = end_offset;
    fixed_offset_ = work_tile.end;
    next_granule_ = 0;
    work_tile_index_ =
        num_work_tiles > 1 && work_tile_index_ + 1 < num_work_tiles ? work_tile_index_ + 1 : 0;
    if (work_tile_index_ == 0) ++request_;
  }

  Partitioner partitioner_;
  int worker_;
  int request_;
  std::int64_t offset_;
  int fixed_offset_;  ///< `offset_` in fixed point
  int work_tile_index_ = 0;
  int next_granule_ = 0;
};

}  // namespace mixmla::released::core
