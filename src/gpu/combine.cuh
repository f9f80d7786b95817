// Merges one slice of a cut item, through shared memory that the tiles no longer need.
//
//   Weigher   turns the pieces' softmax states into weights, with a thread for each row and piece
//   Fetcher   copies all the pieces' values at once, so that they take one round trip
//   Adder     adds them up and writes the result
//
// Each stage takes kMergeThreads threads. The first can run beside the others, on other threads.
#pragma once

#include <cuda/std/bit>

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "cuda/arch/copy.cuh"
#include "cuda/arch/mma.cuh"
#include "gpu/scheduler.cuh"

namespace mixmla::cuda {

inline constexpr int kCombineThreadBits = 8;
inline constexpr int kCombineThreads = 1 << kCombineThreadBits;
inline constexpr int kCombineWarps = kCombineThreads / arch::kWarpSize;

/// No two slices share a cache line.
inline constexpr int kLineVectors = 128 / sizeof(uint4);

/// Marks a word of a piece that has yet to be written. No arithmetic gives these NaNs.
inline constexpr std::uint32_t kSentinel = 0xffffffff;

template <class Type>
__device__ __forceinline__ uint4 pack_vector(const float (&values)[kVectorColumns]) {
  return {Type::pack(values[0], values[1]), Type::pack(values[2], values[3]),
          Type::pack(values[4], values[5]), Type::pack(values[6], values[7])};
}

/// core::ceil_div for numbers below 2^20, in a third of the instructions.
__device__ __forceinline__ int small_ceil_div(int a, int b) {
  return static_cast<int>(
      core::fast_divide(static_cast<float>(a + b) - 0.5F, static_cast<float>(b)));
}

__device__ __forceinline__ int ceil_log2(int value) { return 32 - __clz(value - 1); }

/// Query rows whose pieces lie among the partials.
struct alignas(16) SplitRows {
  int first_row;  ///< token * heads + head
  int rows;
  int num_splits;
  int slices;         ///< `pieces`, or one fewer
  int shifted_split;  ///< if there is such a piece, it lies `shift` further on
  int first_partial;  ///< the partial row of row 0 and piece 0
  int split_stride;   ///< in partial rows, like `shift`
  int shift;

  __device__ __forceinline__ unsigned partial(int split) const {
    return first_partial + split * split_stride + (split == shifted_split ? shift : 0);
  }
};

/// Slices of three lines would straddle rows, and so many pieces have weights for only one.
__host__ __device__ constexpr int slice_lines(int least) { return least == 3 ? 4 : least; }

/// The vectors from `begin` to `end`, counted through the rows.
struct CombineSlice : SplitRows {
  int row_bits;   ///< a row has 2^row_bits vectors
  int lines = 0;  ///< in a full slice
  int begin = 0;
  int end = 0;

  __device__ __forceinline__ CombineSlice(const KernelParams& params, const SplitRows& cut,
                                          int slice)
      : SplitRows(cut), row_bits(params.call.cache.latent_dim == 512 ? 6 : 5) {
    const int vectors = rows << row_bits;
    lines = slice_lines(small_ceil_div(vectors / unsigned{kLineVectors}, slices));
    begin = slice * lines * kLineVectors;
    end = min(begin + lines * kLineVectors, vectors);
  }

  /// Weights lie in rows of 2^piece_bits, from the first row that the slice touches.
  __device__ __forceinline__ int split_bits() const { return ceil_log2(num_splits); }
  __device__ __forceinline__ int first_touched_row() const { return begin >> row_bits; }
};

/// What weighers hand to each other: [row][piece].
using CombineStates = core::SoftmaxState[kCombineThreads];

/// What weighers hand to adders.
struct CombineScaleStorage {
  float weights[kCombineThreads];  ///< [row][piece]
  uint4* destinations[kMaxBlockRows];
};

/// For items of up to kRows rows, merged in up to kSpared slices fewer than they have pieces.
template <int kRows, int kSpared>
struct CombineBuffers {
  /// The more pieces, the fewer vectors in a slice. Then 2^lane_bits lanes share each.
  __host__ __device__ static constexpr int lane_bits(unsigned num_splits) {
    return ::cuda::std::bit_width(num_splits / (kRows / 2));
  }

  /// From one piece's copy to the next. The gap keeps those lanes in different banks.
  __host__ __device__ static constexpr int split_vectors(int lines, int num_splits) {
    return lines * kLineVectors + (arch::kWarpSize >> lane_bits(num_splits)) % kLineVectors;
  }

  /// The room that any slice needs. Fails to compile unless there is a thread for every weight.
  static constexpr int most_vectors() {
    int most = 0;
    for (int num_splits = 2; num_splits <= kMaxBlocks; ++num_splits) {
      for (const int row_lines : {4, 8}) {
        for (int least = core::ceil_div(kRows * row_lines, num_splits - kSpared); least > 0;
             --least) {
          const int lines = slice_lines(least);
          const int touched_rows =
              core::ceil_div(lines - std::gcd(lines, row_lines), row_lines) + 1;
          if (touched_rows * ::cuda::std::bit_ceil(unsigned(num_splits)) > kCombineThreads)
            return -1;
          most = std::max(most, num_splits * split_vectors(lines, num_splits));
        }
      }
    }
    return most;
  }

  uint4 vectors[most_vectors()];  ///< [piece][vector]
  CombineScaleStorage scales;
};

class CombineScales {
 public:
  __device__ __forceinline__ CombineScales(const KernelParams& params, const CombineSlice& slice,
                                           int warp)
      : thread_(warp * arch::kWarpSize + arch::get_lane_index()), num_splits_(slice.num_splits) {
    own_row_ = thread_ >> slice.split_bits();
    split_ = thread_ - (own_row_ << slice.split_bits());
    const int row = slice.first_touched_row() + own_row_;
    const int first_vector = row << slice.row_bits;
    const bool touched = max(first_vector, slice.begin) < slice.end;
    weighs_ = touched & (split_ < num_splits_);
    source_ = params.partials.states + (slice.partial(split_) + row);

    const int call_row = slice.first_row + (touched ? row : 0);
    result_ = get_output_row(params.call, call_row / params.heads_divisor,
                             call_row % params.heads_divisor);
    if (first_vector < slice.begin) result_.lse = nullptr;  // an earlier slice writes it
  }

  __device__ __forceinline__ void read_state() {
    auto words = ::cuda::std::bit_cast<float4>(state_);
    arch::load_relaxed_if(weighs_, words, source_);
    state_ = {{words.x, words.y}, words.z};
  }

  /// Whether the warp's states had all been written.
  __device__ __forceinline__ bool has_state() const {
    return __all_sync(arch::kFullMask, max(__float_as_uint(state_.softmax.max),
                                           __float_as_uint(state_.descale)) != kSentinel);
  }

  __device__ __forceinline__ void share_state(CombineStates& shared) const {
    shared[thread_] = state_.softmax;
  }

  /// Once all have shared their states. A row of many pieces spans warps, and each sums all of it.
  __device__ __forceinline__ void weigh(const CombineStates& shared,
                                        CombineScaleStorage& storage) const {
    const core::SoftmaxState* const states = &shared[thread_ - (split_ & -arch::kWarpSize)];
    core::SoftmaxState all = states[0];
#pragma unroll 1
    for (int split = arch::kWarpSize; split < num_splits_; split += arch::kWarpSize) {
      all = all.combine_with(states[split]);
    }
#pragma unroll 1
    for (int distance = 1; distance < min(num_splits_, arch::kWarpSize); distance *= 2) {
      all = all.combine_with({__shfl_xor_sync(arch::kFullMask, all.max, distance),
                              __shfl_xor_sync(arch::kFullMask, all.sum, distance)});
    }
    storage.weights[thread_] = state_.softmax.get_sum_at(all.max) *
                               all.get_output_scale(result_.sink_logit) * state_.descale;
    if (weighs_ && split_ == 0) {
      storage.destinations[own_row_] = result_.values;
      result_.record(all);
    }
  }

 private:
  int thread_;
  int num_splits_;
  int own_row_;  ///< among those that the slice touches
  int split_;
  bool weighs_;
  const PartialState* source_;
  QueryRowInfo result_;
  PartialState state_{};
};

/// Brings every piece's values into shared memory. Threads form crews that ask L2 for whole lines:
/// with few pieces a crew walks along one, and with many it walks across them, from the last.
template <class SharedStorage>
class PartialLoader {
 public:
  __device__ __forceinline__ PartialLoader(const KernelParams& params, const CombineSlice& slice,
                                           SharedStorage& storage, int warp) {
    const bool across = slice.num_splits > kCombineThreads / kLineVectors;
    const int crew_bits =
        across ? ceil_log2(slice.lines * kLineVectors) : kCombineThreadBits - slice.split_bits();
    const int crew = 1 << crew_bits;
    const int crews = kCombineThreads >> crew_bits;
    const int thread = warp * arch::kWarpSize + arch::get_lane_index();
    const int split = slice.num_splits - 1 - (thread >> crew_bits);
    const int member = thread & (crew - 1);

    const auto source_of = [&](int any_split) {
      const std::int64_t row = std::int64_t{slice.partial(any_split)} << slice.row_bits;
      return params.partials.values + row + unsigned(slice.begin + member);
    };
    first_source_ = source_of(split);
    second_source_ = across ? source_of(split - crews) : first_source_ + crew;
    source_step_ = across ? -(crews * slice.split_stride << slice.row_bits) : crew;

    const int copy_stride = SharedStorage::split_vectors(slice.lines, slice.num_splits);
    first_copy_ = storage.vectors + (split * copy_stride + member);
    copy_step_ = across ? -crews * copy_stride : crew;

    const int vectors = slice.end - slice.begin;
    const auto turns = [&](int of_split, int of_member) {
      return across ? (of_split + crews) << crew_bits >> kCombineThreadBits
                    : (vectors - of_member + crew - 1) >> crew_bits;
    };
    most_turns_ = turns(slice.num_splits - 1, 0);
    own_turns_ = split >= 0 && member < vectors ? turns(split, member) : 0;
  }

  /// Starts this thread's copies.
  __device__ __forceinline__ void fetch() const {
    for_each_vector([](uint4* copy, const uint4* source) { arch::cp_async_16(copy, source); });
  }

  /// Once they have landed: whether the warp's values had all been written.
  __device__ __forceinline__ bool has_values() const {
    std::uint32_t highest = 0;
    for_each_vector([&](const uint4* copy, const uint4* /*source*/) {
      const auto [x, y, z, w] = *copy;
      highest = __vimax3_u32(__vimax3_u32(highest, x, y), z, w);
    });
    return __all_sync(arch::kFullMask, highest != kSentinel);
  }

  /// Partials that have been read are dead, and L2 would spend memory's time on writing them back.
  __device__ __forceinline__ void discard() const {
    for_each_vector([](const uint4* /*copy*/, const uint4* source) {
      if (arch::get_lane_index() % kLineVectors == 0) arch::discard_line(source);
    });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_vector(Visit visit) const {
    const uint4* source = first_source_;
    const uint4* next_source = second_source_;
    uint4* copy = first_copy_;
    int iteration = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < 4; ++i, ++iteration) {
        if (iteration < own_turns_) visit(copy, source);
        copy += copy_step_;
        source = next_source;
        next_source += source_step_;
      }
    } while (iteration < most_turns_);
  }

  const uint4* first_source_;  ///< only the last piece can lie out of step
  const uint4* second_source_;
  int source_step_;
  uint4* first_copy_;
  int copy_step_;
  int most_turns_;
  int own_turns_;
};

/// Adds the pieces up, once all copies have landed and the weights are known. Several lanes may
/// share a vector; they lie far apart, so that neighbours write neighbouring vectors.
template <class SharedStorage>
class PartialReducer {
 public:
  __device__ __forceinline__ PartialReducer(const CombineSlice& slice, const SharedStorage& storage)
      : slice_(slice), storage_(storage), lane_bits_(SharedStorage::lane_bits(slice.num_splits)) {}

  __device__ __forceinline__ void add(DType dtype, int warp) const {
    dtype == DType::fp16 ? add_as<arch::Fp16>(warp) : add_as<arch::Bf16>(warp);
  }

 private:
  __device__ __forceinline__ int warp_vectors() const { return arch::kWarpSize >> lane_bits_; }
  __device__ __forceinline__ int first_split() const {
    return (unsigned(arch::get_lane_index()) << lane_bits_) / arch::kWarpSize;
  }

  template <class Type>
  __device__ __forceinline__ void add_as(int warp) const {
#pragma unroll 1
    for (int first = slice_.begin + warp * warp_vectors(); first < slice_.end;
         first += kCombineWarps * warp_vectors()) {
      const int own = first + (arch::get_lane_index() & (warp_vectors() - 1));
      const int vector = min(own, slice_.end - 1);
      const int row = (vector >> slice_.row_bits) - slice_.first_touched_row();
      uint4* const destination =
          storage_.scales.destinations[row] + (vector & ((1 << slice_.row_bits) - 1));
      __builtin_assume(__isGlobal(destination));

      float sums[kVectorColumns] = {};
      sum_own_splits(vector, row, sums);
#pragma unroll 1
      for (int distance = warp_vectors(); distance < arch::kWarpSize; distance *= 2) {
#pragma unroll
        for (float& sum : sums) sum += __shfl_xor_sync(arch::kFullMask, sum, distance);
      }
      if (own == vector && first_split() == 0) *destination = pack_vector<Type>(sums);
    }
  }

  /// Two at a time. Beyond the last piece the weights are zero.
  __device__ __forceinline__ void sum_own_splits(int vector, int row,
                                                 float (&sums)[kVectorColumns]) const {
    const int stride = SharedStorage::split_vectors(slice_.lines, slice_.num_splits);
    const uint4* const copies = &storage_.vectors[vector - slice_.begin];
    const float* const weights = &storage_.scales.weights[row << slice_.split_bits()];
    int done = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int iteration = 0; iteration < 2; ++iteration, done += 1 << lane_bits_) {
        const int split = first_split() + done;
        const auto [x, y, z, w] = copies[min(split, slice_.num_splits - 1) * stride];
        const arch::Packed16x2 pairs[] = {x, y, z, w};
#pragma unroll
        for (int i = 0; i < kVectorColumns / 2; ++i) {
          sums[2 * i] += weights[split] * arch::Fp16::unpack(pairs[i]).x;
          sums[2 * i + 1] += weights[split] * arch::Fp16::unpack(pairs[i]).y;
        }
      }
    } while (done < slice_.num_splits);
  }

  const CombineSlice& slice_;
  const SharedStorage& storage_;
  int lane_bits_;
};

/// Shared memory for merge_slice.
template <int kRows>
struct CombineStorage {
  CombineBuffers<kRows, 0> storage;
  CombineStates states;
};

/// The threads of `team` do both jobs, on pieces that are known to be written. With `discards`,
/// nobody will read the slice again.
template <int kRows>
__device__ __forceinline__ void combine_slice(const KernelParams& params, const CombineSlice& slice,
                                              CombineStorage<kRows>& combine,
                                              arch::NamedBarrier team, int warp, bool discards) {
  auto& [storage, states] = combine;
  CombineScales scales(params, slice, warp);
  const PartialLoader loader(params, slice, storage, warp);
  scales.read_state();  // first, or it would queue behind the copies
  loader.fetch();
  scales.share_state(states);
  team.sync();
  scales.weigh(states, storage.scales);
  arch::cp_async_wait_all();
  team.sync();
  if (discards) loader.discard();
  PartialReducer(slice, storage).add(params.call.out.dtype, warp);
  team.sync();
}

}  // namespace mixmla::cuda
