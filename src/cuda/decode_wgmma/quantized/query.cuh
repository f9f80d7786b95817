// Turns a block's query rows into the B operand for keys that are decoded in registers: in the
// keys' type, and with columns in the order in which their decoder yields them.
#pragma once

#include <cfloat>
#include <cstdint>
#include <type_traits>

#include "cuda/decode_wgmma/quantized/ring.cuh"
#include "gpu/query.cuh"

namespace mixmla::cuda::decode_wgmma::quantized {

/// A warp stages 16 rows. They are first copied as they are, so the latency is paid once, and then
/// converted in place: lanes l and l + 16 take the two blocks of row l in each slab.
template <class Tile, DType kDtype>
class QueryStager {
 public:
  __device__ __forceinline__ explicit QueryStager(arch::SwizzledTile (&subtiles)[kQuerySubtiles])
      : subtiles_(subtiles) {}

  /// Lane l brings the warp's row l % 16. Eight lanes copy a line.
  __device__ __forceinline__ void fetch(const QueryRowInfo& row) const {
#pragma unroll 1
    for (int i = 0; i < kLaneRows; ++i) {
      const std::uint8_t* const latent = pointer_of_lane(row.q_latent, line(i) % kStep);
      const std::uint8_t* const rope = pointer_of_lane(row.q_rope, line(i) % kStep);
#pragma unroll
      for (int subtile = 0; subtile < kQuerySubtiles; ++subtile) {
        uint4* const target = &subtiles_[subtile].at(line(i), chunk());
        const std::uint8_t* const part = subtile < kLatentSubtiles ? latent : rope;
        const int column = subtile % kLatentSubtiles * arch::SwizzledTile::kRowElements;
        if constexpr (kDtype == DType::e4m3) {
          arch::cp_async_8_zfill(target, part, 8 * chunk(), column);
        } else {
          arch::cp_async_16_zfill(target, part, 16 * chunk(), 2 * column);
        }
      }
    }
  }

  /// The rows take the sign of `factor`, and this returns what remains of it for row l % 16.
  __device__ __forceinline__ float convert(float factor) const {
    arch::cp_async_wait_all();
    __syncwarp();
    float multiplier = factor == 0 ? 0 : copysignf(1, factor);
    float remainder = factor == 0 ? 1 : fabsf(factor);
    if constexpr (kDtype == DType::bf16 && std::is_same_v<Latent, arch::Fp16>) {
      const Fp16Scale rescale(bf16_amax());
      multiplier *= rescale.factor;
      remainder *= rescale.inverse;
    }
    // A slab is read before the one ahead of it is written, or each would wait for its loads.
    Block block = read_block(subtiles_[0]);
#pragma unroll 2
    for (int subtile = 0; subtile < kLatentSubtiles; ++subtile) {
      const Block next = read_block(subtiles_[subtile + 1]);
      write_block<Latent>(block, multiplier, subtiles_[subtile]);
      block = next;
    }
    write_block<typename Tile::Rope>(block, multiplier, subtiles_[kLatentSubtiles]);
    // Never zero, since a masked token's dot product is -inf.
    return remainder < FLT_MIN ? FLT_MIN : remainder;
  }

 private:
  using Latent = typename Tile::Dequantizer::Operand;
  static constexpr int kBlockChunks = 4;
  static constexpr int kRowLanes = arch::SwizzledTile::kRowChunks;
  static constexpr int kLaneRows = kStep * kRowLanes / arch::kWarpSize;

  __device__ __forceinline__ unsigned chunk() const { return coord_.thread % kRowLanes; }
  __device__ __forceinline__ unsigned line(int i) const {
    return kStep * coord_.warp + kLaneRows * i + coord_.g / 2;
  }

  __device__ __forceinline__ uint4& own_chunk(arch::SwizzledTile& subtile, int i) const {
    return subtile.at(coord_.lane_line(), coord_.g / 4 * kBlockChunks + i);
  }

  __device__ __forceinline__ float bf16_amax() const {
    uint4 largest{};
#pragma unroll
    for (arch::SwizzledTile& subtile : subtiles_) {
#pragma unroll
      for (int i = 0; i < kBlockChunks; ++i) {
        const uint4 words = own_chunk(subtile, i);
        largest = {arch::Bf16::max_abs(largest.x, words.x), arch::Bf16::max_abs(largest.y, words.y),
                   arch::Bf16::max_abs(largest.z, words.z),
                   arch::Bf16::max_abs(largest.w, words.w)};
      }
    }
    const float2 two = arch::Bf16::unpack(arch::Bf16::max_abs(
        arch::Bf16::max_abs(largest.x, largest.y), arch::Bf16::max_abs(largest.z, largest.w)));
    const float own = fmaxf(fabsf(two.x), fabsf(two.y));
    return fmaxf(own, __shfl_xor_sync(arch::kFullMask, own, kStep));
  }

  struct Block {
    QueryChunk chunks[kBlockChunks];
  };

  __device__ __forceinline__ Block read_block(arch::SwizzledTile& subtile) const {
    Block block;
#pragma unroll
    for (int c = 0; c < kBlockChunks; ++c) block.chunks[c] = {own_chunk(subtile, c)};
    return block;
  }

  /// Lane c of four decodes chunk c of a block of keys, and its pair p meets word c of chunk p
  /// here.
  template <class Type>
  __device__ __forceinline__ void write_block(const Block& block, float multiplier,
                                              arch::SwizzledTile& subtile) const {
    float values[kBlockChunks][kChunkColumns];
#pragma unroll
    for (int c = 0; c < kBlockChunks; ++c) block.chunks[c].convert(kDtype, values[c]);
#pragma unroll
    for (int p = 0; p < kChunkPairs; ++p) {
      const auto word = [&](int c) {
        return Type::pack(values[c][Tile::Dequantizer::column(p, 0)] * multiplier,
                          values[c][Tile::Dequantizer::column(p, 1)] * multiplier);
      };
      own_chunk(subtile, p) = {word(0), word(1), word(2), word(3)};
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
  } else if (kTakesFp16<Tile> && dtype == DType::fp16) {
    visitor(QueryStager<Tile, DType::fp16>(subtiles));
  } else {
    visitor(QueryStager<Tile, DType::bf16>(subtiles));
  }
}

}  // namespace mixmla::cuda::decode_wgmma::quantized
