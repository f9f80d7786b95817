// Converts Q into the B operand for keys that are dequantized in registers: to the keys' operand
// type, with columns permuted to the dequantizer's output order.
#pragma once

#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "cuda_released/cuda/decode_wgmma/quantized/producer.cuh"
#include "cuda_released/gpu/query.cuh"

namespace mixmla::released::cuda::decode_wgmma::quantized {

/// A warp stages 16 rows of Q. They are first copied unconverted, so that the load latency is paid
/// once, and then converted in place: lanes l and l + 16 take the two 32-column blocks of row l in
/// each subtile.
template <class Tile, DType kDtype>
class QueryStager {
 public:
  __device__ __forceinline__ explicit QueryStager(arch::SwizzledTile (&subtiles)[kQuerySubtiles])
      : subtiles_(subtiles) {}

  /// Lane l passes the warp's row l % 16. Eight lanes copy one row of a subtile.
  __device__ __forceinline__ void load_async(const QueryRowInfo& row) const {
#pragma unroll 1
    for (int i = 0; i < kLaneRows; ++i) {
      const std::uint8_t* const latent = shuffle_pointer(row.q_latent, get_copy_row(i) % kMmaK);
      const std::uint8_t* const rope = shuffle_pointer(row.q_rope, get_copy_row(i) % kMmaK);
#pragma unroll
      for (int subtile = 0; subtile < kQuerySubtiles; ++subtile) {
        uint4* const destination = &subtiles_[subtile].at(get_copy_row(i), get_copy_chunk());
        const std::uint8_t* const source = subtile < kLatentSubtiles ? latent : rope;
        const int column = subtile % kLatentSubtiles * arch::SwizzledTile::kRowElements;
        if constexpr (kDtype == DType::e4m3) {
          arch::cp_async_8_zfill(destination, source, 8 * get_copy_chunk(), column);
        } else {
          arch::cp_async_16_zfill(destination, source, 16 * get_copy_chunk(), 2 * column);
        }
      }
    }
  }

  /// Folds the sign of `logit_scale` into Q. Returns the positive residual scale of row l % 16.
  __device__ __forceinline__ float convert(float logit_scale) const {
    arch::cp_async_wait_all();
    __syncwarp();
    float multiplier = logit_scale == 0 ? 0 : copysignf(1, logit_scale);
    float residual_scale = logit_scale == 0 ? 1 : fabsf(logit_scale);
    if constexpr (kDtype == DType::bf16 && std::is_same_v<Latent, arch::Fp16>) {
      const Fp16Scale rescale(compute_bf16_amax());
      multiplier *= rescale.factor;
      residual_scale *= rescale.inverse;
    }
    // Reads the next subtile before writing the current one, or each iteration would stall on its
    // loads.
    Block block = read_block(subtiles_[0]);
#pragma unroll 2
    for (int subtile = 0; subtile < kLatentSubtiles; ++subtile) {
      const Block next_block = read_block(subtiles_[subtile + 1]);
      write_block<Latent>(block, multiplier, subtiles_[subtile]);
      block = next_block;
    }
    write_block<typename Tile::Rope>(block, multiplier, subtiles_[kLatentSubtiles]);
    // Never zero, since it multiplies the -inf score of a masked token.
    return residual_scale < FLT_MIN ? FLT_MIN : residual_scale;
  }

 private:
  using Latent = typename Tile::Dequantizer::Operand;
  static constexpr int kBlockChunks = 4;
  static constexpr int kRowLanes = arch::SwizzledTile::kRowChunks;
  static constexpr int kLaneRows = kMmaK * kRowLanes / arch::kWarpSize;

  __device__ __forceinline__ unsigned get_copy_chunk() const { return coord_.thread % kRowLanes; }
  __device__ __forceinline__ unsigned get_copy_row(int i) const {
    return kMmaK * coord_.warp + kLaneRows * i + coord_.quad / 2;
  }

  __device__ __forceinline__ uint4& get_lane_chunk(arch::SwizzledTile& subtile, int i) const {
    return subtile.at(coord_.get_lane_row(), coord_.quad / 4 * kBlockChunks + i);
  }

  __device__ __forceinline__ float compute_bf16_amax() const {
    uint4 amax{};
#pragma unroll
    for (arch::SwizzledTile& subtile : subtiles_) {
#pragma unroll
      for (int i = 0; i < kBlockChunks; ++i) {
        const uint4 words = get_lane_chunk(subtile, i);
        amax = {arch::Bf16::max_abs(amax.x, words.x), arch::Bf16::max_abs(amax.y, words.y),
                arch::Bf16::max_abs(amax.z, words.z), arch::Bf16::max_abs(amax.w, words.w)};
      }
    }
    const float2 amax_pair = arch::Bf16::unpack(arch::Bf16::max_abs(
        arch::Bf16::max_abs(amax.x, amax.y), arch::Bf16::max_abs(amax.z, amax.w)));
    const float lane_amax = fmaxf(fabsf(amax_pair.x), fabsf(amax_pair.y));
    return fmaxf(lane_amax, __shfl_xor_sync(arch::kFullMask, lane_amax, kMmaK));
  }

  struct Block {
    QueryChunk chunks[kBlockChunks];
  };

  __device__ __forceinline__ Block read_block(arch::SwizzledTile& subtile) const {
    Block block;
#pragma unroll
    for (int c = 0; c < kBlockChunks; ++c) block.chunks[c] = {get_lane_chunk(subtile, c)};
    return block;
  }

  /// Lane c of a quad dequantizes chunk c of a block of keys, and its pair p is multiplied with
  /// word c of chunk p here.
  template <class Type>
  __device__ __forceinline__ void write_block(const Block& block, float multiplier,
                                              arch::SwizzledTile& subtile) const {
    float values[kBlockChunks][kChunkColumns];
#pragma unroll
    for (int c = 0; c < kBlockChunks; ++c) block.chunks[c].convert(kDtype, values[c]);
#pragma unroll
    for (int p = 0; p < kChunkPairs; ++p) {
      const auto pack_word = [&](int c) {
        return Type::pack(values[c][Tile::Dequantizer::get_column(p, 0)] * multiplier,
                          values[c][Tile::Dequantizer::get_column(p, 1)] * multiplier);
      };
      get_lane_chunk(subtile, p) = {pack_word(0), pack_word(1), pack_word(2), pack_word(3)};
    }
  }

  arch::SwizzledTile (&subtiles_)[kQuerySubtiles];
  ThreadCoord coord_;
};

template <class Tile, class Visitor>
__device__ __forceinline__ void visit_stager(DType dtype,
                                             arch::SwizzledTile (&subtiles)[kQuerySubtiles],
                                             Visitor visitor) {
  if (dtype == DType::e4m3) {
    visitor(QueryStager<Tile, DType::e4m3>(subtiles));
  } else if (kSupportsFp16Query<Tile> && dtype == DType::fp16) {
    visitor(QueryStager<Tile, DType::fp16>(subtiles));
  } else {
    visitor(QueryStager<Tile, DType::bf16>(subtiles));
  }
}

}  // namespace mixmla::released::cuda::decode_wgmma::quantized
