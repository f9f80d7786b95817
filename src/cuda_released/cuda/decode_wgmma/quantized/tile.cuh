// The shared-memory layout of a KV tile in each quantised format, and its dequantization to wgmma
// operands.
//
// For K, the dequantizers shared with the MMA kernel pack two columns of one token. For V, a packed
// pair is one column of two tokens, so the bytes of two rows are interleaved first.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda_released/cuda/decode_wgmma/load.cuh"
#include "cuda_released/gpu/dequantize.cuh"

namespace mixmla::released::cuda::decode_wgmma::quantized {

/// A quad reads one block of key columns, one chunk per lane.
inline constexpr int kBlockColumns = 4 * kChunkColumns;
inline constexpr int kLatentBlocks = kLatentDim / kBlockColumns;
inline constexpr int kBlocks = (kLatentDim + kRopeDim) / kBlockColumns;

template <class Format>
struct QuantizedRows {
  static constexpr int kRowBytes = Format::row_bytes(kLatentDim, kRopeDim);

  /// An odd multiple of 16 bytes, so that rows r and r + 2 start 32 bytes apart in the banks.
  static constexpr int kPitch = kRowBytes | 16;

  alignas(128) std::uint8_t rows[kTileTokens][kPitch];

  template <class Words>
  __device__ __forceinline__ Words load_words(int token, int byte_offset) const {
    return *reinterpret_cast<const Words*>(&rows[token][byte_offset]);
  }

  /// Only mxfp4 keeps its scales outside its rows.
  struct Scales {};
  __device__ __forceinline__ static Scales load_scales(const LoadContext& /*context*/) {
    return {};
  }
  __device__ __forceinline__ void store_scales(const LoadContext& /*context*/, Scales /*scales*/) {}
};

struct Fp8Keys {
  using Operand = arch::Fp16;

  uint2 codes;

  __device__ __forceinline__ uint4 dequantize() const {
    return {convert_e4m3(codes.x, 0), convert_e4m3(codes.x, 1), convert_e4m3(codes.y, 0),
            convert_e4m3(codes.y, 1)};
  }
};

/// `load_keys` reads a chunk of one token, and its result's `dequantize` returns four pairs.
/// `load_values` reads a chunk of two adjacent tokens, and its result's `dequantize_columns(i, low,
/// high)` yields columns 2 i and 2 i + 1. The results must be multiplied by `get_key_descale` and
/// `get_value_descale`. The next values are prefetched while pair `kPrefetchPair` is dequantized,
/// the earliest point that fits the registers and is faster.
template <class Format>
struct KvTile;

template <>
struct KvTile<core::Fp8Format> : QuantizedRows<core::Fp8Format> {
  using Dequantizer = E4m3Dequantizer<arch::Fp16>;
  using Rope = arch::Fp16;
  using Prob = arch::Fp16;
  static constexpr int kStages = 3;
  static constexpr int kPrefetchPair = 3;

  __device__ __forceinline__ static float get_key_descale(const core::Cache& cache) {
    return OperandTraits<core::Fp8Format>::get_descale(cache);
  }
  __device__ __forceinline__ static float get_value_descale(const core::Cache& cache) {
    return get_key_descale(cache);
  }

  __device__ __forceinline__ Fp8Keys load_keys(unsigned token, unsigned column) const {
    return {load_words<uint2>(token, column)};
  }

  struct Values {
    uint2 first_token;
    uint2 second_token;

    __device__ __forceinline__ void dequantize_columns(int i, arch::Packed16x2& low,
                                                       arch::Packed16x2& high) const {
      const std::uint32_t codes =
          __byte_perm(i < 2 ? first_token.x : first_token.y,
                      i < 2 ? second_token.x : second_token.y, i % 2 == 0 ? 0x5140 : 0x7362);
      low = convert_e4m3(codes, 0);
      high = convert_e4m3(codes, 1);
    }
  };

  __device__ __forceinline__ Values load_values(unsigned token, unsigned column) const {
    return {load_words<uint2>(token, column), load_words<uint2>(token + 1, column)};
  }
};

/// Key scales are applied to the fp32 accumulators, since the softmax amplifies any rounding of a
/// score. A value is code x scale rounded once to bf16, whose range covers any mix of scales.
template <>
struct KvTile<core::Fp8BlockFormat> : QuantizedRows<core::Fp8BlockFormat> {
  using Format = core::Fp8BlockFormat;
  using Dequantizer = E4m3Dequantizer<arch::Fp16>;
  using Rope = arch::Bf16;
  using Prob = arch::Bf16;
  static constexpr int kStages = 3;
  static constexpr int kPrefetchPair = 3;

  /// Shifted into bf16's exponent and mantissa fields, a code reads as its value / 2^120,
  /// subnormals included. The multiplier restores 2^80 of that, which leaves range for scales up to
  /// 2^47.
  static constexpr float kPrescale = 0x1p80F;

  __device__ __forceinline__ static float get_key_descale(const core::Cache& /*cache*/) {
    return 1;
  }
  __device__ __forceinline__ static float get_value_descale(const core::Cache& /*cache*/) {
    return 0x1p120F / kPrescale;
  }

  __device__ __forceinline__ float get_scale(int token, int group) const {
    return load_words<float>(token, Format::kScalesOffset + group * sizeof(float));
  }

  __device__ __forceinline__ Fp8Keys load_keys(unsigned token, unsigned column) const {
    return {load_words<uint2>(token, column)};
  }

  struct RopeKeys {
    using Operand = Rope;

    uint4 words;

    __device__ __forceinline__ uint4 dequantize() const { return words; }
  };

  __device__ __forceinline__ RopeKeys load_rope_keys(unsigned token, unsigned column) const {
    return {load_words<uint4>(token, Format::kRopeOffset + 2 * (column - kLatentDim))};
  }

  /// The prescaled scales of two adjacent tokens, each split into bf16 hi and lo parts.
  struct alignas(8) Multipliers {
    arch::Packed16x2 high;
    arch::Packed16x2 low;
  };

  Multipliers multipliers[Format::kGroups][kTileTokens / 2];

  /// The QK warpgroup calls this before it commits the tile's P.
  __device__ __forceinline__ void compute_multipliers(ThreadCoord coord) {
    const unsigned token = kMmaK * coord.warp + 2 * coord.quad;
    const float2 exact{get_scale(token, coord.quad_lane) * kPrescale,
                       get_scale(token + 1, coord.quad_lane) * kPrescale};
    const arch::Packed16x2 high = Prob::pack(exact.x, exact.y);
    const float2 rounded = Prob::unpack(high);
    multipliers[coord.quad_lane][token / 2] = {
        high, Prob::pack(exact.x - rounded.x, exact.y - rounded.y)};
  }

  struct Values {
    uint2 first_token;
    uint2 second_token;
    Multipliers multipliers;

    __device__ __forceinline__ void dequantize_columns(int i, arch::Packed16x2& low,
                                                       arch::Packed16x2& high) const {
      low = dequantize_column(2 * i);
      high = dequantize_column(2 * i + 1);
    }

   private:
    /// A NaN code reads as 480 here, but the QK GEMM has already made the row NaN.
    __device__ __forceinline__ arch::Packed16x2 dequantize_column(int i) const {
      const std::uint32_t sign_extended =
          arch::permute_bytes(i < 4 ? first_token.x : first_token.y,
                              i < 4 ? second_token.x : second_token.y, 0xc480 + i % 4 * 0x1111);
      const arch::Packed16x2 codes = sign_extended << 4 & 0x87f087f0;
      return arch::Bf16::multiply_add(codes, multipliers.high,
                                      Prob::multiply(codes, multipliers.low));
    }
  };

  __device__ __forceinline__ Values load_values(unsigned token, unsigned column) const {
    return {load_words<uint2>(token, column), load_words<uint2>(token + 1, column),
            multipliers[column / Format::kGroup][token / 2]};
  }
};

template <>
struct KvTile<core::Mxfp4Format> : QuantizedRows<core::Mxfp4Format> {
  using Dequantizer = E2m1Dequantizer;
  using Rope = arch::Bf16;
  using Prob = arch::Bf16;
  static constexpr int kStages = 4;
  static constexpr int kPrefetchPair = 1;
  static_assert(kBlockColumns == core::Mxfp4Format::kBlock);

  /// Padded, so that the two blocks that a warp reads as values lie in different banks.
  alignas(4) std::uint16_t multipliers[kBlocks][kTileTokens + 8];

  __device__ __forceinline__ static float get_key_descale(const core::Cache& /*cache*/) {
    return Dequantizer::kDescale;
  }
  __device__ __forceinline__ static float get_value_descale(const core::Cache& /*cache*/) {
    return Dequantizer::kDescale;
  }

  /// The two lanes of a token load the scales of alternate blocks.
  struct Scales {
    std::uint32_t codes[kBlocks / 2];
  };

  __device__ __forceinline__ static Scales load_scales(const LoadContext& context) {
    Scales scales{};
    if (!context.is_valid()) return scales;
    const std::int64_t stride = context.get_cache().scale_block_stride;
    const std::uint8_t* code = context.get_cache().row_scales(context.location) +
                               arch::get_lane_index() / kRunTokens * stride;
#pragma unroll
    for (int i = 0; i < kBlocks / 2; ++i, code += 2 * stride) scales.codes[i] = __ldg(code);
    return scales;
  }

  __device__ __forceinline__ void store_scales(const LoadContext& context, const Scales& scales) {
#pragma unroll
    for (int i = 0; i < kBlocks / 2; ++i) {
      multipliers[2 * i + arch::get_lane_index() / kRunTokens]
                 [context.get_first_token() + arch::get_lane_index() % kRunTokens] =
                     Dequantizer::make_multiplier(scales.codes[i]);
    }
  }

  struct Keys {
    using Operand = Dequantizer::Operand;

    std::uint32_t codes;
    std::uint32_t multiplier;

    __device__ __forceinline__ uint4 dequantize() const {
      arch::Packed16x2 pairs[kChunkPairs];
      Dequantizer::dequantize(codes, arch::broadcast_half(multiplier, 0), pairs);
      return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  };

  __device__ __forceinline__ Keys load_keys(unsigned token, unsigned column) const {
    return {load_words<std::uint32_t>(token, column / 2),
            multipliers[column / kBlockColumns][token]};
  }

  struct Values {
    std::uint32_t first_token;
    std::uint32_t second_token;
    arch::Packed16x2 multipliers;

    __device__ __forceinline__ void dequantize_columns(int i, arch::Packed16x2& low,
                                                       arch::Packed16x2& high) const {
      arch::Packed16x2 pairs[kChunkPairs];
      Dequantizer::dequantize(__byte_perm(first_token, second_token, i < 2 ? 0x5410 : 0x7632),
                              multipliers, pairs);
      low = pairs[i % 2 * 2];
      high = pairs[i % 2 * 2 + 1];
    }
  };

  __device__ __forceinline__ Values load_values(unsigned token, unsigned column) const {
    return {load_words<std::uint32_t>(token, column / 2),
            load_words<std::uint32_t>(token + 1, column / 2),
            reinterpret_cast<const arch::Packed16x2&>(multipliers[column / kBlockColumns][token])};
  }
};

/// Whether the format's operands can hold an fp16 query.
template <class Tile>
inline constexpr bool kSupportsFp16Query = std::is_same_v<typename Tile::Rope, arch::Fp16>;

}  // namespace mixmla::released::cuda::decode_wgmma::quantized
