// A Fragment is one warp's range of columns in the QK GEMM. Each lane of a quad owns a quarter of
// the range, the same in the query and in the cache, so both MMA operands come from vector loads.
#pragma once

#include <cstdint>

#include "cuda_released/cuda/decode_mma/shared_storage.cuh"
#include "cuda_released/gpu/query.cuh"

namespace mixmla::released::cuda::decode_mma {

enum class RowPart { latent, rope };

template <class Traits, RowPart kPart>
class Fragment {
  static constexpr bool kIsLatent = kPart == RowPart::latent;
  using Dequantizer = std::conditional_t<kIsLatent, typename Traits::Operands::Latent,
                                         typename Traits::Operands::Rope>;
  using Operand = typename Traits::Operand;

 public:
  static constexpr int kLaneColumns =
      (kIsLatent ? Traits::kWarpColumns : Traits::kRopeDim) / kQuadLanes;
  static constexpr int kChunks = kLaneColumns / kChunkColumns;
  static constexpr int kPairs = kChunks * kChunkPairs;

  /// One lane's codes of one token.
  struct alignas(std::min(4 * kChunks * Dequantizer::kChunkWords, 16)) Codes {
    std::uint32_t words[kChunks * Dequantizer::kChunkWords];
  };
  struct Keys {
    arch::Packed16x2 pairs[kPairs];
  };

  /// The query in its memory format: [m_tile][upper or lower row][chunk].
  struct RawQuery {
    QueryChunk chunks[Traits::kMTiles][2][kChunks];
  };

  /// `first_column` is relative to the start of `kPart`.
  __device__ __forceinline__ explicit Fragment(int first_column)
      : first_column_(first_column + arch::get_lane_index() % kQuadLanes * kLaneColumns) {}

  __device__ __forceinline__ int get_first_column() const { return first_column_; }

  __device__ __forceinline__ RawQuery load_query(const KernelParams& params,
                                                 const WorkDescriptor<Traits>& descriptor) const {
    const auto get_row_pointer = [&](int i) {
      const QueryRowInfo& row = descriptor.rows[i * kQuads + arch::get_lane_index() / kQuadLanes];
      return kIsLatent ? row.q_latent : row.q_rope;
    };
    // With two M tiles there are no registers for the unaligned path.
    if (Traits::kMTiles > 1 || params.aligned_query) {
      return load_chunks([&](int i, int column) {
        return QueryChunk::load(get_query_type(params), get_row_pointer(i), column);
      });
    }
    return load_chunks([&](int i, int column) {
      return QueryChunk::load_unaligned(get_query_type(params), get_row_pointer(i), column);
    });
  }

  __device__ __forceinline__ void set_query(const KernelParams& params, const RawQuery& raw_query) {
    // The dtype is a template argument, so each branch compiles only its own conversion.
    const DType dtype = get_query_type(params);
    if (dtype == DType::bf16) {
      convert_query<DType::bf16>(raw_query);
    } else if (dtype == DType::fp16 && (kOperandType == DType::fp16 || Traits::kQueryParts == 2)) {
      convert_query<DType::fp16>(raw_query);
    } else {
      convert_query<DType::e4m3>(raw_query);
    }
  }

  /// Returns the address of this lane's codes of `n_tile` in `stage`.
  __device__ __forceinline__ const std::uint8_t* get_codes_pointer(const Stage<Traits>& stage,
                                                                   int n_tile) const {
    const int byte_offset = (kIsLatent ? 0 : Traits::kRopeOffset) +
                            first_column_ / kChunkColumns * 4 * Dequantizer::kChunkWords;
    return &stage.rows[n_tile * kNTileTokens + arch::get_lane_index() / kQuadLanes][byte_offset];
  }

  /// Returns the address of the mxfp4 multipliers of this lane's scale block and the adjacent one:
  /// one pair per N tile.
  __device__ __forceinline__ const arch::Packed16x2* get_multipliers_pointer(
      const Stage<Traits>& stage) const {
    return &stage
                .multipliers[get_scale_block() / 2]
                            [arch::get_lane_index() / kQuadLanes % Stage<Traits>::kScaleRows]
                .x;
  }

  /// `multiplier_pair` is read through get_multipliers_pointer(). Only mxfp4 uses it.
  __device__ __forceinline__ Keys dequantize(const Codes& codes,
                                             arch::Packed16x2 multiplier_pair) const {
    [[maybe_unused]] const arch::Packed16x2 multipliers =
        arch::permute_bytes(multiplier_pair, 0, multiplier_selector_);
    Keys keys;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if constexpr (Traits::kE8m0BlockScales) {
        Dequantizer::dequantize(codes.words[chunk], multipliers, keys.pairs + chunk * kChunkPairs);
      } else {
        Dequantizer::dequantize(codes.words + chunk * Dequantizer::kChunkWords,
                                keys.pairs + chunk * kChunkPairs);
      }
    }
    return keys;
  }

  /// QK GEMM: returns this fragment's partial scores of `m_tile` and the N tile in `keys`.
  __device__ __forceinline__ float4 compute_scores(int m_tile, const Keys& keys) const {
    float4 scores{};
#pragma unroll
    for (int part = 0; part < Traits::kQueryParts; ++part) {
      const auto& [upper, lower] = query_[part][m_tile];
#pragma unroll
      for (int i = 0; i < kPairs; i += 2) {
        Operand::mma(scores, {upper[i], lower[i], upper[i + 1], lower[i + 1]}, keys.pairs[i],
                     keys.pairs[i + 1]);
      }
    }
    if constexpr (kPrescalesQuery) {
      const auto& [upper, lower] = descales_[m_tile];
      scores = {scores.x * upper, scores.y * upper, scores.z * lower, scores.w * lower};
    }
    return scores;
  }

  /// Returns the column, relative to the lane's first, that `half` of `pair` holds.
  __device__ __forceinline__ static constexpr int get_lane_column(int pair, int half) {
    return pair / kChunkPairs * kChunkColumns + Dequantizer::get_column(pair % kChunkPairs, half);
  }

 private:
  /// A bf16 query must be prescaled into fp16's range. Scores leave the warp in fp32, so each
  /// fragment can choose its own factor.
  static constexpr bool kPrescalesQuery = Traits::Operands::kScaling == Scaling::tensor;

  static constexpr DType kOperandType =
      std::is_same_v<Operand, arch::Bf16> ? DType::bf16 : DType::fp16;

  /// A compile-time constant in variants that accept only one query dtype.
  __device__ __forceinline__ static DType get_query_type(const KernelParams& params) {
    if constexpr (Traits::kQueryParts == 2) return DType::fp16;
    return Traits::Operands::kScaling == Scaling::none ? kOperandType : params.call.q.dtype;
  }

  __device__ __forceinline__ int get_scale_block() const {
    return Traits::kE8m0BlockScales
               ? ((kIsLatent ? 0 : Traits::kLatentDim) + first_column_) / core::Mxfp4Format::kBlock
               : 0;
  }

  /// `load_chunk(i, column)` returns one chunk of the lane's row i.
  template <class LoadChunk>
  __device__ __forceinline__ RawQuery load_chunks(LoadChunk load_chunk) const {
    RawQuery raw_query;
#pragma unroll
    for (int i = 0; i < 2 * Traits::kMTiles; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        raw_query.chunks[i / 2][i % 2][chunk] =
            load_chunk(i, first_column_ + chunk * kChunkColumns);
      }
    }
    return raw_query;
  }

  template <DType kType>
  __device__ __forceinline__ void convert_query(RawQuery raw_query) {
#pragma unroll
    for (int i = 0; i < 2 * Traits::kMTiles; ++i) {
      auto& chunks = raw_query.chunks[i / 2][i % 2];
      descales_[i / 2][i % 2] = kPrescalesQuery && kType == DType::bf16 ? prescale_row(chunks) : 1;
      float values[kLaneColumns];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        chunks[chunk].convert(kType, values + chunk * kChunkColumns);
      }
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const int low = get_lane_column(pair, 0);
        const int high = get_lane_column(pair, 1);
        const arch::Packed16x2 hi = kType == kOperandType
                                        ? chunks[pair / kChunkPairs].template get_pair<Operand>(
                                              low % kChunkColumns, high % kChunkColumns)
                                        : Operand::pack(values[low], values[high]);
        query_[0][i / 2][i % 2][pair] = hi;
        if constexpr (Traits::kQueryParts == 2) {
          const float2 rounded = Operand::unpack(hi);
          query_[1][i / 2][i % 2][pair] =
              Operand::pack(values[low] - rounded.x, values[high] - rounded.y);
        }
      }
    }
  }

  /// Scales one row's bf16 values into fp16's range, and returns the descale.
  __device__ __forceinline__ static float prescale_row(QueryChunk (&chunks)[kChunks]) {
    arch::Packed16x2 amax = chunks[0].words.x;
#pragma unroll
    for (const QueryChunk& chunk : chunks) {
      const auto [x, y, z, w] = chunk.words;
      amax = arch::Bf16::max_abs(
          arch::Bf16::max_abs(arch::Bf16::max_abs(x, y), arch::Bf16::max_abs(z, w)), amax);
    }
    amax = arch::Bf16::max_abs(amax, __shfl_xor_sync(arch::kFullMask, amax, 1));
    amax = arch::Bf16::max_abs(amax, __shfl_xor_sync(arch::kFullMask, amax, 2));
    const float2 amax_pair = arch::Bf16::unpack(amax);
    const Fp16Scale scale(fmaxf(fabsf(amax_pair.x), fabsf(amax_pair.y)));
    const arch::Packed16x2 factors = arch::broadcast_half(__float_as_uint(scale.factor), 1);
#pragma unroll
    for (QueryChunk& chunk : chunks) {
      auto& [x, y, z, w] = chunk.words;
      for (arch::Packed16x2* pair : {&x, &y, &z, &w}) *pair = arch::Bf16::multiply(*pair, factors);
    }
    return scale.inverse;
  }

  unsigned first_column_;
  int multiplier_selector_ =
      Traits::kE8m0BlockScales
          ? arch::keep_in_register(get_scale_block() % 2 == 0 ? 0x1010 : 0x3232)
          : 0;
  arch::Packed16x2 query_[Traits::kQueryParts][Traits::kMTiles][2][kPairs];
  float descales_[Traits::kMTiles][2];
};

}  // namespace mixmla::released::cuda::decode_mma
