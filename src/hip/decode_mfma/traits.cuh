// The MFMA kernel's tile shapes, and the compile-time parameters of its variants.
#pragma once

#include <algorithm>
#include <type_traits>

#include "arch/limits.hpp"
#include "gpu/combine.cuh"
#include "gpu/dequantize.cuh"
#include "hip/launch.cuh"

namespace mixmla::hip::decode_mfma {

inline constexpr int kWaves = kCombineWarps;
inline constexpr int kThreads = kWaves * arch::kWarpSize;
static_assert(kWaves == kScanWarps);

/// An MFMA's result is kMmaSize x kMmaSize, and sums kMmaDepth products. Lane l is in lane group
/// l / kMmaSize, and holds one chunk of each operand.
inline constexpr int kMmaSize = 16;
inline constexpr int kLaneGroups = arch::kWarpSize / kMmaSize;
inline constexpr int kMmaDepth = kLaneGroups * kChunkColumns;

inline constexpr int kRows = kMmaSize;
inline constexpr int kTileTokens = kWaves * kMmaSize;
static_assert(kRows == kMaxBlockRows);

/// A tile's values pass through LDS in rounds of this many tokens.
inline constexpr int kRoundTokens = arch::kSharedBytes > 128 * 1024 ? kTileTokens : kMmaDepth;

__device__ __forceinline__ int get_mma_index() { return arch::get_lane_index() % kMmaSize; }
__device__ __forceinline__ int get_lane_group() { return arch::get_lane_index() / kMmaSize; }

#ifdef __gfx950__
/// E2m1Dequantizer's interface on gfx950's scaled conversion.
struct Mxfp4Dequantizer : IdentityColumnOrder {
  static constexpr int kChunkWords = 1;
  static constexpr float kDescale = 1;

  __device__ __forceinline__ static std::uint32_t make_multiplier(std::uint32_t e8m0) {
    return e8m0 << core::kFp32MantissaBits;
  }

  __device__ __forceinline__ static void dequantize(std::uint32_t word, std::uint32_t multiplier,
                                                    arch::Packed16x2* pairs) {
    const float scale = core::uint_as_float(multiplier);
    pairs[0] = arch::convert_e2m1<0>(word, scale);
    pairs[1] = arch::convert_e2m1<1>(word, scale);
    pairs[2] = arch::convert_e2m1<2>(word, scale);
    pairs[3] = arch::convert_e2m1<3>(word, scale);
  }
};
#else
struct Mxfp4Dequantizer : E2m1Dequantizer {
  __device__ __forceinline__ static std::uint32_t make_multiplier(std::uint32_t e8m0) {
    return E2m1Dequantizer::make_multiplier(e8m0) * 0x10001U;
  }
};
#endif

struct E4m3ToBf16Dequantizer : E4m3Dequantizer<arch::Bf16> {
  __device__ __forceinline__ static void dequantize(const std::uint32_t* words,
                                                    arch::Packed16x2* pairs) {
#pragma unroll
    for (int i = 0; i < kChunkPairs; ++i)
      pairs[i] = arch::convert_e4m3_to_bf16(words[i / 2], i % 2);
  }
};

/// Replaces a dequantizer of src/gpu where CDNA has a faster one.
template <class Dequantizer>
struct DequantizerOverride : std::type_identity<Dequantizer> {};
template <>
struct DequantizerOverride<E2m1Dequantizer> : std::type_identity<Mxfp4Dequantizer> {};
template <>
struct DequantizerOverride<E4m3Dequantizer<arch::Bf16>>
    : std::type_identity<E4m3ToBf16Dequantizer> {};

/// The columns [kFirstColumn, kFirstColumn + kColumns) of a cache row, which start at kByteOffset.
///
/// The kLaneGroups lanes of a token load adjacent runs of up to 16 bytes. Each step of the QK GEMM
/// takes one chunk from each of them.
template <class SharedDequantizer, Scaling kScaling_, int kFirstColumn_, int kColumns,
          int kByteOffset_>
struct RowPart {
  using Dequantizer = typename DequantizerOverride<SharedDequantizer>::type;
  static constexpr Scaling kScaling = kScaling_;
  static constexpr bool kHasBlockScales =
      kScaling == Scaling::block_e8m0 || kScaling == Scaling::block_fp32;
  static constexpr int kFirstColumn = kFirstColumn_;
  static constexpr int kByteOffset = kByteOffset_;

  static constexpr int kSteps = kColumns / kMmaDepth;
  static constexpr int kRunChunks = std::clamp(kSteps, 1, 4 / Dequantizer::kChunkWords);
  static constexpr int kRunWords = kRunChunks * Dequantizer::kChunkWords;
  static constexpr int kRunColumns = kRunChunks * kChunkColumns;
  static constexpr int kRuns = kSteps / kRunChunks;
  static_assert(kRuns * kLaneGroups * kRunColumns == kColumns);

  /// Returns the index within the row of this lane's chunk `run_chunk` of `run`.
  __device__ __forceinline__ static int get_chunk_index(int run, int run_chunk) {
    return kFirstColumn / kChunkColumns + (run * kLaneGroups + get_lane_group()) * kRunChunks +
           run_chunk;
  }
};

/// Returns whether the query is the sum of bf16 hi and lo parts. The lo parts then take the second
/// half of the MFMA's rows.
template <class Format>
__host__ __device__ constexpr bool is_hi_lo_query(const core::DecodeParams& call) {
  return Format::kBlockColumns > 0 && call.q.dtype == DType::fp16;
}

template <class Format>
__host__ __device__ constexpr TileConfig make_tile_config(const core::DecodeParams& call) {
  return {.block_rows = is_hi_lo_query<Format>(call) ? kRows / 2 : kRows,
          .tile_tokens = kTileTokens,
          .overhead_tiles = 1,
          .split_cost_tiles = 1,
          .max_work_item_tiles = kMaxWorkItemTokens / kTileTokens};
}

/// One compiled variant.
template <class CacheFormat, int kLatentDim_, int kRopeDim>
struct KernelTraits {
  using Format = CacheFormat;
  using Operands = OperandTraits<Format>;
  using Operand = typename Operands::Operand;

  static constexpr int kLatentDim = kLatentDim_;
  static constexpr int kWidth = kLatentDim + kRopeDim;

  /// A bf16 probability is the sum of hi and lo parts, except in the compute-bound 4-bit formats.
  static constexpr int kProbParts =
      std::is_same_v<Operand, arch::Bf16> && Format::kElementBits > 4 ? 2 : 1;

  /// A row has two parts. The second is the format's RoPE part if it has one.
  static constexpr bool kHasRopePart = Format::kRopePartColumns > 0;
  static constexpr int kTailColumns = kHasRopePart ? Format::kRopePartColumns : kRopeDim;
  static constexpr int kHeadColumns = kWidth - kTailColumns;
  using Head = RowPart<typename Operands::Latent, Operands::kScaling, 0, kHeadColumns, 0>;
  using Tail =
      RowPart<typename Operands::Rope, kHasRopePart ? Scaling::none : Operands::kScaling,
              kHeadColumns, kTailColumns,
              kHasRopePart ? Format::kRopeOffset : kHeadColumns * Format::kElementBits / 8>;
  static_assert(Head::Dequantizer::get_column(0, 1) == Tail::Dequantizer::get_column(0, 1),
                "both parts have the same column order");

  /// Returns the column within its chunk of element `index` of a dequantized chunk.
  __host__ __device__ static constexpr int get_column(int index) {
    return Head::Dequantizer::get_column(index / 2, index % 2);
  }

  /// Returns the factor by which a dequantized value must be multiplied.
  __device__ __forceinline__ static float get_descale(const core::Cache& cache) {
    if constexpr (Operands::kScaling == Scaling::block_e8m0) {
      return Head::Dequantizer::kDescale;
    } else {
      return Operands::get_descale(cache);
    }
  }
};

}  // namespace mixmla::hip::decode_mfma
