// Properties of the Stream-K scheduler over seeded random batches, tilings and worker counts.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "core/scheduler.hpp"

namespace mixmla::core {
namespace {

constexpr int kNumSeeds = 1500;

struct AssignedSplit {
  int worker;
  BasicSplit<2> split;
};

/// The splits of each work tile, keyed by its first query token and its first row.
using WorkTiles = std::map<std::pair<int, int>, std::vector<AssignedSplit>>;

/// A ragged batch with a tiling and a worker count.
struct Scenario {
  std::vector<int> lengths;
  std::vector<int> extra_lengths{};  ///< of a second segment; empty if there is none
  std::vector<int> query_counts{};   ///< empty: one query token each, and no q_indptr
  int padding_tokens = 0;
  int heads = 16;
  int workers = 1;
  Tiling tiling{.tile_tokens = 64, .work_tile_rows = 16, .overhead_tiles = 1, .invariant = false};
};

Scenario make_random_scenario(int seed, bool invariant) {
  std::mt19937 engine(seed);
  const auto draw_below = [&](int limit) { return static_cast<int>(engine() % limit); };
  const auto draw_one_of = [&](std::vector<int> values) {
    return values[engine() % values.size()];
  };

  Scenario scenario;
  const bool has_two_segments = draw_below(3) == 0;
  const bool ragged_queries = draw_below(2) == 0;
  for (int remaining = draw_below(draw_one_of({3, 10, 60})); remaining > 0; --remaining) {
    scenario.lengths.push_back(draw_below(draw_one_of({1, 3, 130, 3000, 3000, 300000})));
    if (has_two_segments) scenario.extra_lengths.push_back(draw_below(draw_one_of({1, 130, 3000})));
    if (ragged_queries) scenario.query_counts.push_back(draw_below(4));
  }
  scenario.padding_tokens = scenario.query_counts.empty() ? 0 : draw_below(3);
  scenario.heads = draw_one_of({1, 5, 16, 20, 128});
  scenario.workers = draw_one_of({1, 2, 3, 7, 64, 132, 264});
  scenario.tiling = {draw_one_of({32, 48, 64}), draw_one_of({16, 64}), draw_one_of({1, 2, 3, 10}),
                     invariant};
  scenario.tiling.max_continuation_granules = draw_one_of({1, 8, 64});
  return scenario;
}

/// Collects the splits of every worker in a scenario.
class Schedule {
 public:
  explicit Schedule(const Scenario& scenario) : tiling(scenario.tiling) {
    set_segment(0, scenario.lengths);
    if (!scenario.extra_lengths.empty()) set_segment(call.num_segments++, scenario.extra_lengths);
    for (const int count : scenario.query_counts) q_indptr_.push_back(q_indptr_.back() + count);
    const bool ragged = !scenario.query_counts.empty();
    call.q.heads = scenario.heads;
    call.q.per_request = 1;
    call.q.indptr = ragged ? q_indptr_.data() : nullptr;
    call.q.tokens = ragged ? q_indptr_.back() + scenario.padding_tokens : call.get_batch_size();

    for (int request = 0; request < call.num_requests(); ++request) {
      offsets_.push_back(offsets_.back() +
                         tiling.get_request_cost(call, call.get_request(request)));
    }
    workers = static_cast<int>(std::clamp<std::int64_t>(get_total_cost(), 1, scenario.workers));
    const Partitioner partitioner(get_total_cost(), workers, tiling.overhead_tiles);
    for (int worker = 0; worker < workers; ++worker) run_worker(partitioner, worker);
  }

  std::int64_t get_total_cost() const { return offsets_.back(); }

  BasicDecodeParams<2> call{};
  Tiling tiling;
  int workers = 0;
  WorkTiles work_tiles;

 private:
  void set_segment(int index, const std::vector<int>& lengths) {
    std::vector<std::int32_t>& indptr = kv_indptrs_.at(index);
    indptr = {0};
    for (const int length : lengths) indptr.push_back(indptr.back() + length);
    KvSegment& segment = call.segments.at(index);
    segment.index.kind = Index::Kind::ragged;
    segment.index.batch = static_cast<int>(lengths.size());
    segment.index.indptr = indptr.data();
    segment.cache.num_pages = indptr.back();
    segment.cache.page_size = 1;
    segment.lookup = {segment.index, segment.cache};
  }

  PartitionStart find_start(const Partitioner& partitioner, int worker) const {
    if (worker == 0) return {};
    std::vector<PartitionStart> starts;
    for (int request = 0; request < call.num_requests(); ++request) {
      if (partitioner.starts_within(worker, offsets_[request], offsets_[request + 1])) {
        starts.push_back({request, offsets_[request]});
      }
    }
    EXPECT_EQ(starts.size(), 1U);
    return starts.at(0);
  }

  void run_worker(const Partitioner& partitioner, int worker) {
    TileScheduler scheduler(partitioner, worker, find_start(partitioner, worker));
    for (BasicSplit<2> split; scheduler.next(call, tiling, split);) {
      work_tiles[{split.request.first_token, split.first_row}].push_back({worker, split});
    }
  }

  std::vector<std::int64_t> offsets_{0};
  std::array<std::vector<std::int32_t>, 2> kv_indptrs_;
  std::vector<std::int32_t> q_indptr_{0};
};

void expect_each_tile_once(const Schedule& schedule, const std::vector<AssignedSplit>& splits) {
  const auto& request = splits.front().split.request;
  std::array<int, 2> next_tile_in_segment{};
  int next_tile = 0;
  for (const auto& [worker, split] : splits) {
    EXPECT_EQ(split.begin_tile, next_tile);
    EXPECT_GE(split.end_tile, split.begin_tile);
    EXPECT_EQ(split.is_unsplit, splits.size() == 1);
    next_tile = split.end_tile;
    for (const int segment : {0, 1}) {
      const TileRange tiles = schedule.tiling.get_segment_tiles(
          schedule.call.mask, request, {split.begin_tile, split.end_tile}, segment);
      EXPECT_EQ(tiles.begin, next_tile_in_segment.at(segment));
      next_tile_in_segment.at(segment) = tiles.end;
    }
  }
  for (const int segment : {0, 1}) {
    EXPECT_EQ(next_tile_in_segment.at(segment),
              ceil_div(request.sequences[segment].length, schedule.tiling.tile_tokens));
  }
  EXPECT_EQ(next_tile, next_tile_in_segment[0] + next_tile_in_segment[1]);
}

void expect_each_token_once(const Schedule& schedule) {
  std::size_t num_work_tiles = 0;
  for (int index = 0; index < schedule.call.num_requests(); ++index) {
    const auto request = schedule.call.get_request(index);
    for (int row = 0; row < request.tokens * schedule.call.q.heads;
         row += schedule.tiling.work_tile_rows) {
      expect_each_tile_once(schedule, schedule.work_tiles.at({request.first_token, row}));
      ++num_work_tiles;
    }
  }
  EXPECT_EQ(schedule.work_tiles.size(), num_work_tiles);
}

TEST(Schedule, EveryWorkTileCoversEveryKvTileOnce) {
  for (int seed = 0; seed < kNumSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    expect_each_token_once(Schedule(make_random_scenario(seed, false)));
    expect_each_token_once(Schedule(make_random_scenario(seed, true)));
  }
}

TEST(Schedule, PartialIndicesAreDistinctAndTwoPerWorker) {
  for (int seed = 0; seed < kNumSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Schedule schedule(make_random_scenario(seed, false));
    std::set<int> partial_indices;
    for (const auto& [key, splits] : schedule.work_tiles) {
      if (splits.size() == 1) continue;
      for (const auto& [worker, split] : splits) {
        const int partial_index = split.work_tile.get_partial_index(worker);
        EXPECT_TRUE(partial_indices.insert(partial_index).second);
        EXPECT_EQ(partial_index / 2, worker);
      }
    }
  }
}

void expect_consecutive_workers(const std::vector<AssignedSplit>& splits) {
  const WorkTile& work_tile = splits.front().split.work_tile;
  ASSERT_EQ(work_tile.count_splits(), static_cast<int>(splits.size()));
  for (int i = 0; i < work_tile.count_splits(); ++i)
    EXPECT_EQ(splits[i].worker, work_tile.get_first_worker() + i);
}

TEST(Schedule, SplitsBelongToConsecutiveWorkers) {
  for (int seed = 0; seed < kNumSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Schedule schedule(make_random_scenario(seed, false));
    for (const auto& [key, splits] : schedule.work_tiles) expect_consecutive_workers(splits);
  }
}

TEST(Schedule, SplitWorkTilesHaveReducersAndNoWorkerReducesTwo) {
  for (int seed = 0; seed < kNumSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::set<int> reducers;
    for (const auto& [key, splits] : Schedule(make_random_scenario(seed, false)).work_tiles) {
      const WorkTile& work_tile = splits.front().split.work_tile;
      if (work_tile.count_splits() == 1) continue;
      EXPECT_GE(work_tile.count_reducers(), work_tile.count_splits() - 1);
      ASSERT_LE(work_tile.count_reducers(), work_tile.count_splits());
      for (int i = 0; i < work_tile.count_reducers(); ++i) {
        const int worker = splits[i].worker;
        EXPECT_TRUE(reducers.insert(worker).second);
        EXPECT_EQ(work_tile.get_partial_index(worker), WorkTile::get_reducer_partial_index(worker));
      }
    }
  }
}

TEST(Schedule, LoadIsBalanced) {
  for (int seed = 0; seed < kNumSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Schedule schedule(make_random_scenario(seed, false));
    std::vector<std::int64_t> tiles(schedule.workers);
    for (const auto& [key, splits] : schedule.work_tiles) {
      for (const auto& [worker, split] : splits) tiles[worker] += split.end_tile - split.begin_tile;
    }
    const std::int64_t mean_cost = schedule.get_total_cost() / schedule.workers;
    EXPECT_LE(std::ranges::max(tiles), mean_cost + mean_cost / 256 + 2);
  }
}

TEST(Schedule, EqualRequestsThatDivideEvenlyAreNotSplit) {
  const Schedule schedule({.lengths = std::vector<int>(264, 1000), .workers = 132});
  ASSERT_EQ(schedule.work_tiles.size(), 264U);
  for (const auto& [key, splits] : schedule.work_tiles)
    EXPECT_TRUE(splits.front().split.is_unsplit);
}

TEST(Schedule, OffsetsNearABoundarySnapToIt) {
  // The costs are 100, 101 and 100, so both boundaries are a third of a tile inside request 1.
  const Schedule schedule({.lengths = {99 * 64, 100 * 64, 99 * 64}, .workers = 3});
  ASSERT_EQ(schedule.work_tiles.size(), 3U);
  for (const auto& [key, splits] : schedule.work_tiles)
    EXPECT_TRUE(splits.front().split.is_unsplit);
}

TEST(Schedule, MaxLengthDoesNotOverflow) {
  Scenario scenario{.lengths = {kMaxLength, 1}, .heads = 128, .workers = 264};
  expect_each_token_once(Schedule(scenario));
  scenario.tiling.invariant = true;
  expect_each_token_once(Schedule(scenario));
}

std::vector<int> get_end_tiles(const std::vector<AssignedSplit>& splits) {
  std::vector<int> end_tiles;
  for (const auto& [worker, split] : splits) {
    EXPECT_EQ(split.first_granule, static_cast<int>(end_tiles.size()));
    end_tiles.push_back(split.end_tile);
  }
  return end_tiles;
}

TEST(Schedule, InvariantSplitsDependOnlyOnTheRequest) {
  for (int seed = 0; seed < kNumSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Schedule batch(make_random_scenario(seed, true));
    for (const auto& [key, splits] : batch.work_tiles) {
      const auto& [first, second] = splits.front().split.request.sequences;
      const Schedule single_request(
          {.lengths = {first.length}, .extra_lengths = {second.length}, .tiling = batch.tiling});
      EXPECT_EQ(get_end_tiles(splits), get_end_tiles(single_request.work_tiles.at({0, 0})));
    }
  }
}

TEST(Schedule, InvariantContinuationsFitTheSharesOfTheirWorkers) {
  for (int seed = 0; seed < kNumSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Schedule schedule(make_random_scenario(seed, true));
    std::set<int> workers;
    for (const auto& [key, splits] : schedule.work_tiles) {
      const WorkTile& work_tile = splits.front().split.work_tile;
      const int first_worker = work_tile.get_first_worker();
      const auto num_continuations = std::ranges::count_if(
          splits, [&](const AssignedSplit& split) { return split.worker != first_worker; });
      EXPECT_EQ(work_tile.get_first_granule(first_worker + 1, schedule.tiling),
                work_tile.num_granules - num_continuations);
      EXPECT_LE(num_continuations,
                schedule.tiling.max_continuation_granules * (work_tile.count_splits() - 1));
      for (int worker = first_worker + 1; worker <= work_tile.get_last_worker(); ++worker) {
        EXPECT_TRUE(workers.insert(worker).second);
      }
    }
  }
}

TEST(Schedule, GranulesAreAtMostMaxInvariantSplits) {
  const Tiling tiling{
      .tile_tokens = 64, .work_tile_rows = 16, .overhead_tiles = 1, .invariant = true};
  for (int tiles = 0; tiles < 100000; ++tiles)
    ASSERT_LE(tiling.count_granules(tiles), kMaxInvariantSplits) << tiles << " tiles";
}

}  // namespace
}  // namespace mixmla::core
