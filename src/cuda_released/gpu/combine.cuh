// Split-KV combine of one slice of a work tile, in shared memory that the mainloop no longer uses.
//
//   CombineScales    computes each split's scale from the softmax states, a thread per (row, split)
//   PartialLoader    copies all splits' partial outputs at once, in one memory round trip
//   PartialReducer   sums the scaled partial outputs and stores the result
//
// Each phase takes kCombineThreads threads. The first may run concurrently, on other threads.
#pragma once

#include <cuda/std/bit>

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "cuda_released/cuda/arch/copy.cuh"
#include "cuda_released/cuda/arch/mma.cuh"
#include "cuda_released/gpu/scheduler.cuh"

namespace mixmla::released::cuda {

inline constexpr int kCombineThreadBits = 8;
inline constexpr int kCombineThreads = 1 << kCombineThreadBits;
inline constexpr int kCombineWarps = kCombineThreads / arch::kWarpSize;

/// Vectors per cache line. Slices are multiples of it, so no two share a line.
inline constexpr int kLineVectors = 128 / sizeof(uint4);

/// The value of a word of a partial result that is not yet written: NaNs that no arithmetic
/// produces.
inline constexpr std::uint32_t kSentinel = 0xffffffff;

template <class Type>
__device__ __forceinline__ uint4 pack_vector(const float (&values)[kVectorColumns]) {
  return {Type::pack(values[0], values[1]), Type::pack(values[2], values[3]),
          Type::pack(values[4], values[5]), Type::pack(values[6], values[7])};
}

/// core::ceil_div for operands below 2^20, in a third of the instructions.
__device__ __forceinline__ int small_ceil_div(int a, int b) {
  return static_cast<int>(
      core::fast_divide(static_cast<float>(a + b) - 0.5F, static_cast<float>(b)));
}

__device__ __forceinline__ int ceil_log2(int value) { return 32 - __clz(value - 1); }

/// The query rows of a split work tile, and the location of their partial results.
struct alignas(16) SplitRows {
  int first_row;  ///< token * heads + head
  int num_rows;
  int num_splits;
  int num_slices;         ///< `num_splits`, or one fewer
  int shifted_split;      ///< if below `num_splits`, this split is offset by `shift`
  int first_partial_row;  ///< the partial row of row 0 and split 0
  int split_stride;       ///< in partial rows, like `shift`
  int shift;

  __device__ __forceinline__ unsigned get_partial_row(int split) const {
    return first_partial_row + split * split_stride + (split == shifted_split ? shift : 0);
  }
};

/// Rounds 3 up to 4: such slices would straddle rows, and at that `num_splits` there are threads
/// for the scales of only one row.
__host__ __device__ constexpr int round_slice_lines(int min_lines) {
  return min_lines == 3 ? 4 : min_lines;
}

/// The vectors [begin, end) of the rows, in row-major order.
struct CombineSlice : SplitRows {
  int row_bits;       ///< a row has 2^row_bits vectors
  int num_lines = 0;  ///< cache lines in a full slice
  int begin = 0;
  int end = 0;

  __device__ __forceinline__ CombineSlice(const KernelParams& params, const SplitRows& split_rows,
                                          int slice_index)
      : SplitRows(split_rows), row_bits(params.call.cache.latent_dim == 512 ? 6 : 5) {
    const int num_vectors = num_rows << row_bits;
    num_lines = round_slice_lines(small_ceil_div(num_vectors / unsigned{kLineVectors}, num_slices));
    begin = slice_index * num_lines * kLineVectors;
    end = min(begin + num_lines * kLineVectors, num_vectors);
  }

  /// Scales are stored in rows of 2^get_split_bits(), starting at get_first_slice_row().
  __device__ __forceinline__ int get_split_bits() const { return ceil_log2(num_splits); }
  __device__ __forceinline__ int get_first_slice_row() const { return begin >> row_bits; }
};

/// The softmax states that the threads of CombineScales exchange: [row][split].
using CombineStates = core::SoftmaxState[kCombineThreads];

/// The output of CombineScales, read by PartialReducer.
struct CombineScaleStorage {
  float split_scales[kCombineThreads];  ///< [row][split]
  uint4* output_rows[kMaxBlockRows];
};

/// For work tiles of up to kRows rows, with num_slices >= num_splits - kMaxNonReducers.
template <int kRows, int kMaxNonReducers>
struct CombineBuffers {
  /// 2^get_lane_bits() lanes reduce each vector: with more splits, a slice has fewer vectors.
  __host__ __device__ static constexpr int get_lane_bits(unsigned num_splits) {
    return ::cuda::std::bit_width(num_splits / (kRows / 2));
  }

  /// The stride in vectors between splits in `vectors`. The padding avoids bank conflicts among the
  /// lanes that reduce one vector.
  __host__ __device__ static constexpr int get_split_pitch(int num_lines, int num_splits) {
    return num_lines * kLineVectors + (arch::kWarpSize >> get_lane_bits(num_splits)) % kLineVectors;
  }

  /// The capacity that any slice needs. Returns -1, a compile error, unless there is a thread for
  /// every (row, split).
  static constexpr int compute_max_vectors() {
    int max_vectors = 0;
    for (int num_splits = 2; num_splits <= kMaxBlocks; ++num_splits) {
      for (const int row_lines : {4, 8}) {
        for (int min_lines = core::ceil_div(kRows * row_lines, num_splits - kMaxNonReducers);
             min_lines > 0; --min_lines) {
          const int num_lines = round_slice_lines(min_lines);
          const int slice_rows =
              core::ceil_div(num_lines - std::gcd(num_lines, row_lines), row_lines) + 1;
          if (slice_rows * ::cuda::std::bit_ceil(unsigned(num_splits)) > kCombineThreads) return -1;
          max_vectors = std::max(max_vectors, num_splits * get_split_pitch(num_lines, num_splits));
        }
      }
    }
    return max_vectors;
  }

  uint4 vectors[compute_max_vectors()];  ///< [split][vector]
  CombineScaleStorage scales;
};

class CombineScales {
 public:
  __device__ __forceinline__ CombineScales(const KernelParams& params, const CombineSlice& slice,
                                           int warp)
      : thread_index_(warp * arch::kWarpSize + arch::get_lane_index()),
        num_splits_(slice.num_splits) {
    slice_row_ = thread_index_ >> slice.get_split_bits();
    split_ = thread_index_ - (slice_row_ << slice.get_split_bits());
    const int row = slice.get_first_slice_row() + slice_row_;
    const int first_vector = row << slice.row_bits;
    const bool in_slice = max(first_vector, slice.begin) < slice.end;
    is_active_ = in_slice & (split_ < num_splits_);
    source_ = params.partials.states + (slice.get_partial_row(split_) + row);

    const int global_row = slice.first_row + (in_slice ? row : 0);
    output_row_ = get_output_row(params.call, global_row / params.heads_divisor,
                                 global_row % params.heads_divisor);
    if (first_vector < slice.begin) output_row_.lse = nullptr;  // an earlier slice writes it
  }

  __device__ __forceinline__ void load_state() {
    auto words = ::cuda::std::bit_cast<float4>(state_);
    arch::load_relaxed_if(is_active_, words, source_);
    state_ = {{words.x, words.y}, words.z};
  }

  /// Returns whether no state loaded by this warp is kSentinel.
  __device__ __forceinline__ bool is_state_ready() const {
    return __all_sync(arch::kFullMask, max(__float_as_uint(state_.softmax.max),
                                           __float_as_uint(state_.descale)) != kSentinel);
  }

  __device__ __forceinline__ void store_state_to_shared(CombineStates& shared_states) const {
    shared_states[thread_index_] = state_.softmax;
  }

  /// Requires that all threads have stored their states. With more than 32 splits a row spans
  /// warps, and each of them reduces the entire row.
  __device__ __forceinline__ void compute_scales(const CombineStates& shared_states,
                                                 CombineScaleStorage& storage) const {
    const core::SoftmaxState* const states =
        &shared_states[thread_index_ - (split_ & -arch::kWarpSize)];
    core::SoftmaxState combined = states[0];
#pragma unroll 1
    for (int split = arch::kWarpSize; split < num_splits_; split += arch::kWarpSize) {
      combined = combined.combine_with(states[split]);
    }
#pragma unroll 1
    for (int distance = 1; distance < min(num_splits_, arch::kWarpSize); distance *= 2) {
      combined = combined.combine_with({__shfl_xor_sync(arch::kFullMask, combined.max, distance),
                                        __shfl_xor_sync(arch::kFullMask, combined.sum, distance)});
    }
    storage.split_scales[thread_index_] = state_.softmax.get_sum_at(combined.max) *
                                          combined.get_output_scale(output_row_.sink_logit) *
                                          state_.descale;
    if (is_active_ && split_ == 0) {
      storage.output_rows[slice_row_] = output_row_.values;
      output_row_.store_softmax_state(combined);
    }
  }

 private:
  int thread_index_;
  int num_splits_;
  int slice_row_;  ///< relative to get_first_slice_row()
  int split_;
  bool is_active_;
  const PartialState* source_;
  QueryRowInfo output_row_;
  PartialState state_{};
};

/// Copies every split's partial output to shared memory. Threads form groups that request entire L2
/// lines: with few splits a group iterates along one split, and with many it iterates across the
/// splits, from the last.
template <class SharedStorage>
class PartialLoader {
 public:
  __device__ __forceinline__ PartialLoader(const KernelParams& params, const CombineSlice& slice,
                                           SharedStorage& storage, int warp) {
    const bool across_splits = slice.num_splits > kCombineThreads / kLineVectors;
    const int group_bits = across_splits ? ceil_log2(slice.num_lines * kLineVectors)
                                         : kCombineThreadBits - slice.get_split_bits();
    const int group_size = 1 << group_bits;
    const int num_groups = kCombineThreads >> group_bits;
    const int thread_index = warp * arch::kWarpSize + arch::get_lane_index();
    const int split = slice.num_splits - 1 - (thread_index >> group_bits);
    const int group_rank = thread_index & (group_size - 1);

    const auto get_source = [&](int split_index) {
      const std::int64_t row = std::int64_t{slice.get_partial_row(split_index)} << slice.row_bits;
      return params.partials.values + row + unsigned(slice.begin + group_rank);
    };
    first_source_ = get_source(split);
    second_source_ = across_splits ? get_source(split - num_groups) : first_source_ + group_size;
    source_step_ =
        across_splits ? -(num_groups * slice.split_stride << slice.row_bits) : group_size;

    const int split_pitch = SharedStorage::get_split_pitch(slice.num_lines, slice.num_splits);
    first_destination_ = storage.vectors + (split * split_pitch + group_rank);
    destination_step_ = across_splits ? -num_groups * split_pitch : group_size;

    const int num_vectors = slice.end - slice.begin;
    const auto count_iterations = [&](int first_split, int rank) {
      return across_splits ? (first_split + num_groups) << group_bits >> kCombineThreadBits
                           : (num_vectors - rank + group_size - 1) >> group_bits;
    };
    max_iterations_ = count_iterations(slice.num_splits - 1, 0);
    num_iterations_ =
        split >= 0 && group_rank < num_vectors ? count_iterations(split, group_rank) : 0;
  }

  /// Issues this thread's asynchronous copies.
  __device__ __forceinline__ void load_async() const {
    for_each_vector(
        [](uint4* destination, const uint4* source) { arch::cp_async_16(destination, source); });
  }

  /// Returns whether no word copied by this warp is kSentinel. The copies must have completed.
  __device__ __forceinline__ bool are_values_ready() const {
    std::uint32_t max_word = 0;
    for_each_vector([&](const uint4* destination, const uint4* /*source*/) {
      const auto [x, y, z, w] = *destination;
      max_word = __vimax3_u32(__vimax3_u32(max_word, x, y), z, w);
    });
    return __all_sync(arch::kFullMask, max_word != kSentinel);
  }

  /// Discards the source lines from L2. They are dead once read, and writing them back would cost
  /// memory bandwidth.
  __device__ __forceinline__ void discard() const {
    for_each_vector([](const uint4* /*destination*/, const uint4* source) {
      if (arch::get_lane_index() % kLineVectors == 0) arch::discard_line(source);
    });
  }

 private:
  template <class Visitor>
  __device__ __forceinline__ void for_each_vector(Visitor visit) const {
    const uint4* source = first_source_;
    const uint4* next_source = second_source_;
    uint4* destination = first_destination_;
    int iteration = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < 4; ++i, ++iteration) {
        if (iteration < num_iterations_) visit(destination, source);
        destination += destination_step_;
        source = next_source;
        next_source += source_step_;
      }
    } while (iteration < max_iterations_);
  }

  const uint4* first_source_;  ///< only the last split can be off the stride
  const uint4* second_source_;
  int source_step_;
  uint4* first_destination_;
  int destination_step_;
  int max_iterations_;
  int num_iterations_;
};

/// Sums the scaled splits. Requires that all copies have completed and the scales are stored. Lanes
/// that share a vector are strided, so that adjacent lanes store adjacent vectors.
template <class SharedStorage>
class PartialReducer {
 public:
  __device__ __forceinline__ PartialReducer(const CombineSlice& slice, const SharedStorage& storage)
      : slice_(slice),
        storage_(storage),
        lane_bits_(SharedStorage::get_lane_bits(slice.num_splits)) {}

  __device__ __forceinline__ void reduce(DType dtype, int warp) const {
    dtype == DType::fp16 ? reduce_as<arch::Fp16>(warp) : reduce_as<arch::Bf16>(warp);
  }

 private:
  __device__ __forceinline__ int get_vectors_per_warp() const {
    return arch::kWarpSize >> lane_bits_;
  }
  __device__ __forceinline__ int get_first_split() const {
    return (unsigned(arch::get_lane_index()) << lane_bits_) / arch::kWarpSize;
  }

  template <class Type>
  __device__ __forceinline__ void reduce_as(int warp) const {
#pragma unroll 1
    for (int first_vector = slice_.begin + warp * get_vectors_per_warp(); first_vector < slice_.end;
         first_vector += kCombineWarps * get_vectors_per_warp()) {
      const int lane_vector =
          first_vector + (arch::get_lane_index() & (get_vectors_per_warp() - 1));
      const int vector = min(lane_vector, slice_.end - 1);
      const int row = (vector >> slice_.row_bits) - slice_.get_first_slice_row();
      uint4* const output =
          storage_.scales.output_rows[row] + (vector & ((1 << slice_.row_bits) - 1));
      __builtin_assume(__isGlobal(output));

      float acc_o[kVectorColumns] = {};
      accumulate_lane_splits(vector, row, acc_o);
#pragma unroll 1
      for (int distance = get_vectors_per_warp(); distance < arch::kWarpSize; distance *= 2) {
#pragma unroll
        for (float& element : acc_o) element += __shfl_xor_sync(arch::kFullMask, element, distance);
      }
      if (lane_vector == vector && get_first_split() == 0) *output = pack_vector<Type>(acc_o);
    }
  }

  /// Processes two splits per iteration. The scales of splits >= `num_splits` are zero.
  __device__ __forceinline__ void accumulate_lane_splits(int vector, int row,
                                                         float (&acc_o)[kVectorColumns]) const {
    const int split_pitch = SharedStorage::get_split_pitch(slice_.num_lines, slice_.num_splits);
    const uint4* const partials = &storage_.vectors[vector - slice_.begin];
    const float* const split_scales = &storage_.scales.split_scales[row << slice_.get_split_bits()];
    int split_offset = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int iteration = 0; iteration < 2; ++iteration, split_offset += 1 << lane_bits_) {
        const int split = get_first_split() + split_offset;
        const auto [x, y, z, w] = partials[min(split, slice_.num_splits - 1) * split_pitch];
        const arch::Packed16x2 pairs[] = {x, y, z, w};
#pragma unroll
        for (int i = 0; i < kVectorColumns / 2; ++i) {
          acc_o[2 * i] += split_scales[split] * arch::Fp16::unpack(pairs[i]).x;
          acc_o[2 * i + 1] += split_scales[split] * arch::Fp16::unpack(pairs[i]).y;
        }
      }
    } while (split_offset < slice_.num_splits);
  }

  const CombineSlice& slice_;
  const SharedStorage& storage_;
  int lane_bits_;
};

/// Shared memory for combine_slice.
template <int kRows>
struct CombineStorage {
  CombineBuffers<kRows, 0> buffers;
  CombineStates states;
};

/// Runs all phases on the threads of `barrier`. All partial results must already be written. Set
/// `discard_partials` only if the slice will not be read again.
template <int kRows>
__device__ __forceinline__ void combine_slice(const KernelParams& params, const CombineSlice& slice,
                                              CombineStorage<kRows>& storage,
                                              arch::NamedBarrier barrier, int warp,
                                              bool discard_partials) {
  auto& [buffers, states] = storage;
  CombineScales scales(params, slice, warp);
  const PartialLoader loader(params, slice, buffers, warp);
  scales.load_state();  // first, or this load would queue behind the copies
  loader.load_async();
  scales.store_state_to_shared(states);
  barrier.sync();
  scales.compute_scales(states, buffers.scales);
  arch::cp_async_wait_all();
  barrier.sync();
  if (discard_partials) loader.discard();
  PartialReducer(slice, buffers).reduce(params.call.out.dtype, warp);
  barrier.sync();
}

}  // namespace mixmla::released::cuda
