// The QK GEMM. Each wave loads kMmaSize tokens from global memory directly in the MFMA's operand
// layout, and dequantizes them once for both GEMMs. No other code reads the cache's format.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gpu/fp32_fallback.cuh"
#include "hip/decode_mfma/shared_storage.cuh"

namespace mixmla::hip::decode_mfma {

/// A lane's dequantized latent chunks of one part of its token's row.
template <class Traits, class Part>
struct PartValues {
  static constexpr bool kIsLatent = Part::kFirstColumn < Traits::kLatentDim;

  uint4 chunks[std::max(Part::kSteps, 1)];

  __device__ __forceinline__ void store(uint4* shared_row) const {
    if constexpr (kIsLatent) {
#pragma unroll
      for (int step = 0; step < Part::kSteps; ++step) {
        shared_row[Part::get_chunk_index(step / Part::kRunChunks, step % Part::kRunChunks)] =
            chunks[step];
      }
    }
  }
};

/// A lane's codes and block scales of one part of its token's row.
template <class Traits, class Part>
class PartCodes {
  using Format = typename Traits::Format;
  using Dequantizer = typename Part::Dequantizer;
  using Scale = std::conditional_t<Part::kScaling == Scaling::block_e8m0, std::uint32_t, float>;

 public:
  /// Zeros, for a token without a row. A probability of 0 would not mask NaN.
  __device__ __forceinline__ PartCodes() {
    if constexpr (Part::kHasBlockScales) {
#pragma unroll
      for (Scale& scale : scales_) scale = kIsE8m0 ? core::kFp32Bias : 1;
    }
  }

  __device__ __forceinline__ void load(const core::Cache& cache, core::RowLocation location) {
    const auto* const runs =
        reinterpret_cast<const Run*>(cache.row(location) + Part::kByteOffset) + get_lane_group();
#pragma unroll
    for (int run = 0; run < Part::kRuns; ++run) {
      runs_[run] = runs[run * kLaneGroups];
      if constexpr (Part::kHasBlockScales) {
        static_assert(Format::kBlockColumns % Part::kRunColumns == 0);
        // The lane's term is the same for every run, so each further address takes one addition.
        const int first_column = Part::kFirstColumn + run * kLaneGroups * Part::kRunColumns;
        scales_[run] = load_block_scale_code<Format>(
            cache, location,
            first_column / Format::kBlockColumns +
                get_lane_group() * Part::kRunColumns / Format::kBlockColumns);
      }
    }
  }

  __device__ __forceinline__ bool are_scales_in_range() const {
    bool in_range = true;
    if constexpr (Part::kHasBlockScales) {
#pragma unroll
      for (const Scale scale : scales_) {
        if constexpr (kIsE8m0) {
          in_range &= scale - kMinE8m0Code <= kMaxE8m0Offset;
        } else {
          in_range &= is_scale_in_range(scale);
        }
      }
    }
    return in_range;
  }

  /// Adds the part's products with `query_row` to `scores`, and returns the dequantized chunks.
  __device__ __forceinline__ PartValues<Traits, Part> multiply(const uint4* query_row,
                                                               arch::Fp32x4& scores) const {
    PartValues<Traits, Part> values;
#pragma unroll
    for (int run = 0; run < Part::kRuns; ++run) {
      arch::Fp32x4 unscaled_scores{};
      arch::Fp32x4& sums = Part::kScaling == Scaling::block_fp32 ? unscaled_scores : scores;
#pragma unroll
      for (int i = 0; i < Part::kRunChunks; ++i) {
        const uint4 query = query_row[Part::get_chunk_index(run, i)];
        const std::uint32_t* const words = runs_[run].words + i * Dequantizer::kChunkWords;
        uint4& chunk = values.chunks[run * Part::kRunChunks + i];
        chunk = dequantize(words, scales_[run]);
        sums = Traits::Operand::mma(query, chunk, sums);
        if constexpr (Part::kScaling == Scaling::block_fp32)
          chunk = apply_scale(chunk, scales_[run]);
      }
      if constexpr (Part::kScaling == Scaling::block_fp32) {
        static_assert(Format::kBlockColumns % (kLaneGroups * Part::kRunColumns) == 0);
        scores += unscaled_scores * scales_[run];
      }
      if ((run + 1) * Part::kRunChunks % kStepsInFlight == 0) arch::scheduling_fence();
    }
    return values;
  }

 private:
  static constexpr bool kIsE8m0 = Part::kScaling == Scaling::block_e8m0;

  /// Bounds the query chunks that the compiler holds in registers.
  static constexpr int kStepsInFlight = 4;

  struct alignas(sizeof(std::uint32_t) * Part::kRunWords) Run {
    std::uint32_t words[Part::kRunWords];
  };

  __device__ __forceinline__ static uint4 dequantize(const std::uint32_t* words, Scale scale) {
    arch::Packed16x2 pairs[kChunkPairs];
    if constexpr (kIsE8m0) {
      Dequantizer::dequantize(*words, Dequantizer::make_multiplier(scale), pairs);
    } else {
      Dequantizer::dequantize(words, pairs);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  /// Rounds, unless `scale` is a power of two. A NaN here also makes the token's scores NaN.
  __device__ __forceinline__ static uint4 apply_scale(uint4 chunk, float scale) {
    const auto scale_pair = [scale](arch::Packed16x2 pair) {
      const auto [low, high] = Traits::Operand::unpack(pair);
      return Traits::Operand::pack_finite(low * scale, high * scale);
    };
    return {scale_pair(chunk.x), scale_pair(chunk.y), scale_pair(chunk.z), scale_pair(chunk.w)};
  }

  Run runs_[std::max(Part::kRuns, 1)] = {};
  Scale scales_[std::max(Part::kRuns, 1)] = {};
};

/// The result of the QK GEMM in one lane.
template <class Traits>
struct TokenResult {
  arch::Fp32x4 scores{};  ///< of the rows 4 * get_lane_group() + i
  PartValues<Traits, typename Traits::Head> head;
  PartValues<Traits, typename Traits::Tail> tail;

  /// `token` is the lane's index in the tile.
  __device__ __forceinline__ void store_scores(MainloopStorage<Traits>& storage, int token) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) storage.scores[4 * get_lane_group() + i][token] = scores[i];
  }

  __device__ __forceinline__ void store_values(MainloopStorage<Traits>& storage, int token) const {
    uint4* const row = storage.values[token % kRoundTokens];
    head.store(row);
    tail.store(row);
  }
};

/// A lane's share of one token's row, still quantized.
template <class Traits>
struct TokenCodes {
  PartCodes<Traits, typename Traits::Head> head;
  PartCodes<Traits, typename Traits::Tail> tail;

  /// Only issues the loads.
  __device__ __forceinline__ TokenCodes(const core::Cache& cache, core::RowLocation location) {
    if (location.kind != core::RowLocation::Kind::row) return;
    head.load(cache, location);
    tail.load(cache, location);
  }

  __device__ __forceinline__ bool are_scales_in_range() const {
    return head.are_scales_in_range() && tail.are_scales_in_range();
  }

  __device__ __forceinline__ TokenResult<Traits> gemm_qk(
      const MainloopStorage<Traits>& storage) const {
    const uint4* const query_row = storage.query[get_mma_index()];
    TokenResult<Traits> result;
    result.head = head.multiply(query_row, result.scores);
    result.tail = tail.multiply(query_row, result.scores);
    return result;
  }
};

}  // namespace mixmla::hip::decode_mfma
