// The shared-memory layout of a KV tile in each quantized format, and its dequantization to wgmma
// operands.
//
// For K, the dequantizers shared with the MMA kernel pack two columns of one token. For V, a packed
// pair is one column of two tokens, so the bytes of two rows are interleaved first.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/decode_wgmma/load.cuh"
#include "gpu/dequantize.cuh"
#include "gpu/fp32_fallback.cuh"

namespace mixmla::cuda::decode_wgmma::quantized {

/// A quad reads one block of key columns, one chunk per lane.
inline constexpr int kBlockColumns = 4 * kChunkColumns;

template <class KernelTraits>
struct QuantizedRows {
  using Traits = KernelTraits;
  static constexpr int kRowBytes =
      Traits::Format::template kRowBytes<Traits::kLatentDim, Traits::kRopeDim>;
  static constexpr int kLatentBlocks = Traits::kLatentDim / kBlockColumns;
  static constexpr int kBlocks = kLatentBlocks + Traits::kRopeDim / kBlockColumns;

  /// An odd multiple of 16 bytes, so that rows r and r + 2 start 32 bytes apart in the banks.
  static constexpr int kPitch = kRowBytes | 16;

  alignas(128) std::uint8_t rows[kTileTokens][kPitch];

  template <class Words>
  __device__ __forceinline__ Words load_words(int token, int byte_offset) const {
    return *reinterpret_cast<const Words*>(&rows[token][byte_offset]);
  }

  /// What a producer lane loads of its token's block scales.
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
    return {arch::convert_e4m3(codes.x, 0), arch::convert_e4m3(codes.x, 1),
            arch::convert_e4m3(codes.y, 0), arch::convert_e4m3(codes.y, 1)};
  }
};

/// `load_keys` reads a chunk of one token, and its result's `dequantize` returns four pairs.
/// `load_values` reads a chunk of two adjacent tokens, and its result's `dequantize_columns(i, low,
/// high)` yields columns 2 i and 2 i + 1. The results must be multiplied by `get_key_descale` and
/// `get_value_descale`. The next values are prefetched while pair `kPrefetchPair` is dequantized,
/// the earliest point that fits the registers and is faster.
template <class Traits, class Element = typename Traits::Format::Element,
          Scaling kScaling = OperandTraits<typename Traits::Format>::kScaling>
struct KvTile;

template <class Traits>
struct KvTile<Traits, core::E4m3, Scaling::tensor> : QuantizedRows<Traits> {
  using Format = typename Traits::Format;
  using Dequantizer = E4m3Dequantizer<arch::Fp16>;
  using Rope = arch::Fp16;
  using Prob = arch::Fp16;
  static constexpr int kStages = 3;
  static constexpr int kPrefetchPair = 3;

  __device__ __forceinline__ static float get_key_descale(const core::Cache& cache) {
    return OperandTraits<Format>::get_descale(cache);
  }
  __device__ __forceinline__ static float get_value_descale(const core::Cache& cache) {
    return get_key_descale(cache);
  }

  __device__ __forceinline__ Fp8Keys load_keys(unsigned token, unsigned column) const {
    return {this->template load_words<uint2>(token, column)};
  }

  struct Values {
    uint2 first_token;
    uint2 second_token;

    __device__ __forceinline__ void dequantize_columns(int i, arch::Packed16x2& low,
                                                       arch::Packed16x2& high) const {
      const std::uint32_t codes =
          __byte_perm(i < 2 ? first_token.x : first_token.y,
                      i < 2 ? second_token.x : second_token.y, i % 2 == 0 ? 0x5140 : 0x7362);
      low = arch::convert_e4m3(codes, 0);
      high = arch::convert_e4m3(codes, 1);
    }
  };

  __device__ __forceinline__ Values load_values(unsigned token, unsigned column) const {
    return {this->template load_words<uint2>(token, column),
            this->template load_words<uint2>(token + 1, column)};
  }
};

/// Key scales are applied to the fp32 accumulators, since the softmax amplifies any rounding of a
/// score. A value is code x scale rounded once to bf16, whose range covers any mix of scales.
template <class Traits>
struct KvTile<Traits, core::E4m3, Scaling::block_fp32> : QuantizedRows<Traits> {
  using Format = typename Traits::Format;
  static_assert(Format::kScaleLocation == core::ScaleLocation::row &&
                std::is_same_v<typename Format::RopeElement, core::Bf16>);

  using Dequantizer = E4m3Dequantizer<arch::Fp16>;
  using Rope = arch::Bf16;
  using Prob = arch::Bf16;
  static constexpr int kStages = 3;
  static constexpr int kPrefetchPair = 3;

  static constexpr int kGroups =
      Format::template kNumBlockScales<Traits::kLatentDim, Traits::kRopeDim>;
  static_assert(kGroups == 4, "a quad converts a token's scales");

  /// The scales reach the stage with their row. The two lanes of a token each load half of them,
  /// only for the range check.
  struct Scales {
    float2 values;

    __device__ __forceinline__ bool is_in_range() const {
      return is_scale_in_range(values.x) & is_scale_in_range(values.y);
    }
  };

  __device__ __forceinline__ static Scales load_scales(const LoadContext& context) {
    if (!context.is_valid()) return {};
    const std::uint8_t* const row = context.get_cache().row(context.location);
    return {__ldg(reinterpret_cast<const float2*>(row + Format::kScalesOffset) +
                  arch::get_lane_index() / kRunTokens)};
  }
  __device__ __forceinline__ void store_scales(const LoadContext& /*context*/, Scales /*scales*/) {}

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
    return this->template load_words<float>(token, Format::kScalesOffset + group * sizeof(float));
  }

  __device__ __forceinline__ Fp8Keys load_keys(unsigned token, unsigned column) const {
    return {this->template load_words<uint2>(token, column)};
  }

  struct RopeKeys {
    using Operand = Rope;

    uint4 words;

    __device__ __forceinline__ uint4 dequantize() const { return words; }
  };

  __device__ __forceinline__ RopeKeys load_rope_keys(unsigned token, unsigned column) const {
    return {this->template load_words<uint4>(
        token, Format::kRopeOffset + 2 * (column - Traits::kLatentDim))};
  }

  /// The prescaled scales of two adjacent tokens, each split into bf16 hi and lo parts.
  struct alignas(8) Multipliers {
    arch::Packed16x2 high;
    arch::Packed16x2 low;
  };

  Multipliers multipliers[kGroups][kTileTokens / 2];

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
    return {this->template load_words<uint2>(token, column),
            this->template load_words<uint2>(token + 1, column),
            multipliers[column / Format::kBlockColumns][token / 2]};
  }
};

template <class Traits>
struct KvTile<Traits, core::E2m1, Scaling::block_e8m0> : QuantizedRows<Traits> {
  using Format = typename Traits::Format;
  using Dequantizer = E2m1Dequantizer;
  using Rope = arch::Bf16;
  using Prob = arch::Bf16;
  static constexpr int kStages = 4;
  static constexpr int kPrefetchPair = 1;
  static_assert(kBlockColumns == Format::kBlockColumns &&
                Format::kScaleLocation == core::ScaleLocation::separate);

  static constexpr int kLaneBlocks = (QuantizedRows<Traits>::kBlocks + 1) / 2;

  /// Padded, so that the two blocks that a warp reads as values lie in different banks.
  alignas(4) std::uint16_t multipliers[2 * kLaneBlocks][kTileTokens + 8];

  __device__ __forceinline__ static float get_key_descale(const core::Cache& /*cache*/) {
    return Dequantizer::kDescale;
  }
  __device__ __forceinline__ static float get_value_descale(const core::Cache& /*cache*/) {
    return Dequantizer::kDescale;
  }

  /// The two lanes of a token load the scales of alternate blocks.
  struct Scales {
    std::uint32_t codes[kLaneBlocks];

    __device__ __forceinline__ bool is_in_range() const {
      std::uint32_t max_offset = 0;
#pragma unroll
      for (const std::uint32_t code : codes) max_offset = max(max_offset, code - kMinE8m0Code);
      return max_offset <= kMaxE8m0Offset;
    }
  };

  __device__ __forceinline__ static Scales load_scales(const LoadContext& context) {
    Scales scales{};
    if (!context.is_valid()) return scales;
    const std::int64_t stride = context.get_cache().scale_block_stride;
    const std::uint8_t* code = context.get_cache().row_scales(context.location) +
                               arch::get_lane_index() / kRunTokens * stride;
#pragma unroll
    for (int i = 0; i < kLaneBlocks; ++i, code += 2 * stride) {
      // With an odd count, the second lane's last block is padding, and repeats the first lane's.
      const bool is_padding =
          2 * i + 1 == QuantizedRows<Traits>::kBlocks && arch::get_lane_index() >= kRunTokens;
      scales.codes[i] = __ldg(is_padding ? code - stride : code);
    }
    return scales;
  }

  __device__ __forceinline__ void store_scales(const LoadContext& context, const Scales& scales) {
#pragma unroll
    for (int i = 0; i < kLaneBlocks; ++i) {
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
    return {this->template load_words<std::uint32_t>(token, column / 2),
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
    return {this->template load_words<std::uint32_t>(token, column / 2),
            this->template load_words<std::uint32_t>(token + 1, column / 2),
            reinterpret_cast<const arch::Packed16x2&>(multipliers[column / kBlockColumns][token])};
  }
};

}  // namespace mixmla::cuda::decode_wgmma::quantized
