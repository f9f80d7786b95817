// The work split, shared by CPU threads and GPU blocks.
//
// An item is one pass of up to `pass_rows` query rows over one request's tokens. Items lie end to
// end on a line, each as long as its cost, and every worker takes an equal stretch of that line. A
// worker needs only the total cost and the request in which its stretch begins; from there it walks
// by itself. An item that crosses a boundary is cut into pieces, whose results are merged.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/decode.hpp"
#include "core/macros.hpp"

namespace mixmla::core {

/// The most pieces that a batch-invariant call cuts an item into.
inline constexpr int kMaxInvariantSplits = 64;

/// How a kernel takes its work.
struct Tiling {
  int tile_tokens;     ///< items are cut at multiples of this
  int work_tile_rows;  ///< query rows that share one pass over the tokens
  int overhead_tiles;  ///< the cost of starting and finishing a piece
  bool invariant;      ///< cut an item by its own length alone, whatever else is in the batch
  bool single_work_tile = false;  ///< every request is known to need exactly one pass

  MIXMLA_INLINE int count_tiles(int length) const {
    return static_cast<int>(static_cast<unsigned>(length + tile_tokens - 1) / tile_tokens);
  }

  MIXMLA_INLINE int count_work_tiles(const DecodeParams& call, const Request& request) const {
    return single_work_tile ? 1 : ceil_div(request.tokens * call.q.heads, work_tile_rows);
  }

  /// Tiles in a grain, the unit that is never cut. An invariant call makes each grain a piece:
  /// about sqrt(tiles) of them keeps a small batch parallel and a large one's merge cheap.
  MIXMLA_INLINE int get_granule_tiles(int tiles) const {
    if (!invariant) return 1;
    constexpr int kSmallest = 4;
    int granule = kSmallest;
    while (granule * std::min(granule, int{kMaxInvariantSplits}) < tiles) granule *= 2;
    return granule;
  }

  /// An empty item has one grain too: somebody must write its result.
  MIXMLA_INLINE int count_granules(int tiles) const {
    return std::max(invariant ? ceil_div(tiles, get_granule_tiles(tiles)) : tiles, 1);
  }

  /// A bound on grains(t) for every t <= tiles in an invariant call.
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

/// Points on the line are fixed-point numbers: worker w's stretch begins at w * kStretch.
inline constexpr int kPartitionBits = 16;
inline constexpr int kPartitionSize = 1 << kPartitionBits;

/// An item's part of the line, and the workers that share it.
struct WorkTile {
  int begin = 0;
  int end = 0;
  int first_granule_offset = 0;  ///< the overhead lies before this point
  int num_granules = 0;

  MIXMLA_INLINE int get_last_worker() const { return std::max(end - 1, 0) >> kPartitionBits; }
  MIXMLA_INLINE int get_first_worker() const {
    return std::min(begin >> kPartitionBits, get_last_worker());
  }
  MIXMLA_INLINE int count_splits() const { return get_last_worker() - get_first_worker() + 1; }

  /// The sharers that have nothing to do after this item: all, or all but the last.
  MIXMLA_INLINE int count_reducers() const { return (end >> kPartitionBits) - get_first_worker(); }

  /// Where a sharer leaves its piece of a cut item. A worker has two slots: one for the item that
  /// ends its stretch, and one for an item that only begins it.
  MIXMLA_INLINE int get_partial_index(int worker) const {
    return get_reducer_partial_index(worker) + (worker < end >> kPartitionBits ? 0 : 1);
  }
  MIXMLA_INLINE static int get_reducer_partial_index(int worker) { return 2 * worker; }

  /// The first grain that belongs to `worker` or a later one. It need only grow with `worker` and
  /// be the same for whoever asks, so it is rounded in floating point: a GPU waits for it.
  MIXMLA_INLINE int get_first_granule(int worker) const {
    const float granules_per_point =
        fast_divide(static_cast<float>(num_granules),
                    static_cast<float>(std::max(end - first_granule_offset, 1)));
    const auto points = static_cast<float>(
        std::max(std::min(worker * kPartitionSize, end) - first_granule_offset, 0));
    const int inside =
        std::min(static_cast<int>(fmaf(points, granules_per_point, 0.5F)), num_granules);
    return worker > get_last_worker() ? num_granules : inside;
  }
};

/// Turns sums of costs into points. An item that would begin near a boundary begins on it: a sliver
/// of a piece would cost its worker a whole overhead.
class Partitioner {
 public:
  /// There may be no more workers than the total cost, unless there is only one.
  MIXMLA_INLINE Partitioner(std::int64_t total_cost, int workers, int overhead_tiles)
      : workers_(workers),
        tile_points_(fast_divide(static_cast<float>(workers * kPartitionSize),
                                 static_cast<float>(std::max<std::int64_t>(total_cost, 1)))) {
    constexpr float kLeast = 0x1p-10F * kPartitionSize;  // more than rounding moves a point
    const float margin = fmaxf(kMarginTiles * tile_points_, kLeast);
    const auto overhead = static_cast<float>(overhead_tiles);
    // Between them the two reach over one stretch at most.
    reach_before_ =
        static_cast<int>(fminf(fmaf(overhead, tile_points_, margin), 0.625F * kPartitionSize));
    reach_after_ = static_cast<int>(fminf(margin, 0.375F * kPartitionSize));
  }

  MIXMLA_INLINE int get_num_workers() const { return workers_; }

  /// Whether the worker's stretch begins among the items from cost `begin` to cost `end`. For any
  /// worker but the first, that is so of exactly one request.
  MIXMLA_INLINE bool starts_within(int worker, std::int64_t begin, std::int64_t end) const {
    return (to_fixed_point(begin) <= worker * kPartitionSize) &
           (worker * kPartitionSize < to_fixed_point(end));
  }

  /// The point after items that cost `offset` in all.
  MIXMLA_INLINE int to_fixed_point(std::int64_t offset) const {
    const int exact = static_cast<int>(static_cast<float>(offset) * tile_points_);
    const int boundary = (exact + reach_before_) & -kPartitionSize;
    return exact - boundary <= reach_after_ ? boundary : exact;
  }

  /// A worker that begins with this item would pay an overhead whatever it began with, so only one
  /// that turns to it midway is given fewer tiles.
  MIXMLA_INLINE WorkTile make_work_tile(int begin, int end, int num_granules) const {
    const int overhead = (begin & (kPartitionSize - 1)) != 0 ? reach_before_ - reach_after_ : 0;
    return {begin, end, begin + overhead, num_granules};
  }

 private:
  static constexpr float kMarginTiles = 0.5F;

  int workers_;
  float tile_points_;
  int reach_before_ = 0;  ///< a boundary draws in points that lie this far before it ...
  int reach_after_ = 0;   ///< ... or this far after
};

/// What one worker does of one item. A piece may have no tiles.
struct Split {
  Request request;
  WorkTile work_tile;
  int first_row = 0;  ///< among the request's query rows
  int first_granule = 0;
  int begin_tile = 0;
  int end_tile = 0;
  bool is_unsplit = false;  ///< the item is not cut, so this piece's result is final
};

/// Where a worker begins: at the request that it starts within (see Line), or any before. Worker 0
/// begins at request 0.
struct PartitionStart {
  int request = 0;
  std::int64_t offset = 0;  ///< the cost of the requests before it
};

/// Yields one worker's pieces in order.
class TileScheduler {
 public:
  MIXMLA_INLINE TileScheduler(Partitioner partitioner, int worker, PartitionStart start)
      : partitioner_(partitioner),
        worker_(worker),
        request_(start.request),
        offset_(start.offset),
        point_(partitioner.to_fixed_point(start.offset)) {}

  /// Fills `piece` and returns true, or returns false at the end of the stretch.
  MIXMLA_INLINE bool next(const DecodeParams& call, const Tiling& tiling, Split& split) {
    while (!is_done(call)) {
      if (step(call, tiling, call.get_request(request_), split)) return true;
    }
    return false;
  }

  // The parts of `next`, for a caller that has already read the request.

  MIXMLA_INLINE bool is_done(const DecodeParams& call) const {
    return (request_ >= call.num_requests()) | (point_ > (worker_ + 1) * kPartitionSize);
  }

  /// Moves on by an item or a grain of `request`, which is the one that the walker has come to.
  /// Returns whether that gave a piece.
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
        point_, partitioner_.to_fixed_point(end_offset), tiling.count_granules(tiles));
    const int begin = tiling.invariant && next_granule_ > 0 ? next_granule_
                                                            : work_tile.get_first_granule(worker_);
    const int own_end = work_tile.get_first_granule(worker_ + 1);
    const int end = tiling.invariant ? std::min(begin + 1, own_end) : own_end;
    split = {.request = request,
             .work_tile = work_tile,
             .first_row = tiling.single_work_tile ? 0 : pass_ * tiling.work_tile_rows,
             .first_granule = begin,
             .begin_tile = std::min(begin * granule_tiles, tiles),
             .end_tile = std::min(end * granule_tiles, tiles),
             .is_unsplit =
                 tiling.invariant ? work_tile.num_granules == 1 : work_tile.count_splits() == 1};

    next_granule_ = end;
    if (end == own_end) finish_work_tile(work_tile, end_offset, num_work_tiles);
    if (tiling.invariant) return begin < end;
    return (work_tile.get_first_worker() <= worker_) & (worker_ <= work_tile.get_last_worker());
  }

 private:
  MIXMLA_INLINE void finish_work_tile(const WorkTile& work_tile, std::int64_t end_offset,
                                      int num_work_tiles) {
    offset_ = end_offset;
    point_ = work_tile.end;
    next_granule_ = 0;
    pass_ = num_work_tiles > 1 && pass_ + 1 < num_work_tiles ? pass_ + 1 : 0;
    if (pass_ == 0) ++request_;
  }

  Partitioner partitioner_;
  int worker_;
  int request_;
  std::int64_t offset_;
  int point_;  ///< of `offset_`
  int pass_ = 0;
  int next_granule_ = 0;
};

}  // namespace mixmla::core
