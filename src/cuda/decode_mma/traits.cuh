// The compile-time parameters of the MMA kernel's variants.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/decode_mma/block_scales.cuh"
#include "cuda/decode_mma/tile_shape.cuh"
#include "gpu/dequantize.cuh"

namespace mixmla::cuda::decode_mma {

/// One compiled variant. With `kHiLoQuery`, an fp16 query is the sum of bf16 hi and lo parts.
template <class CacheFormat, int kLatentDim_, int kRopeDim_, int kMTiles_, bool kHiLoQuery>
struct KernelTraits {
  using Format = CacheFormat;
  using Operands = OperandTraits<Format>;
  using Operand = typename Operands::Operand;

  static constexpr int kLatentDim = kLatentDim_;
  static constexpr int kRopeDim = kRopeDim_;
  static constexpr int kMTiles = kMTiles_;
  static constexpr int kRows = kMTiles * kMTileRows;
  static constexpr DType kCommonQueryType =
      std::is_same_v<typename Format::Element, core::Fp16> ? DType::fp16 : DType::bf16;
  static constexpr int kQueryParts = kHiLoQuery ? 2 : 1;
  static constexpr int kRowBytes = Format::template kRowBytes<kLatentDim, kRopeDim>;
  static constexpr int kRopeOffset =
      Format::kRopePartColumns > 0 ? Format::kRopeOffset
                                   : kLatentDim / kChunkColumns* Operands::Latent::kChunkWords * 4;

  using Scales = BlockScales<Format, Format::template kNumBlockScales<kLatentDim, kRopeDim>>;

  __host__ __device__ static constexpr TileConfig get_tile_config() {
    return {.block_rows = kRows,
            .tile_tokens = kTileTokens,
            .overhead_tiles = 2,
            .split_cost_tiles = 3,
            .max_work_item_tiles = kMaxWorkItemTokens / kTileTokens};
  }
};

/// A variant on one architecture. Hopper reallocates registers between warpgroups and has 227 KB of
/// shared memory; elsewhere a thread has 128 registers and a block may have only 99 KB.
template <class BaseTraits, bool kIsHopper>
struct ArchTraits : BaseTraits {
  using Base = BaseTraits;

  /// Whether the MMA warps run a tile's QK GEMM during the previous tile's softmax.
  static constexpr bool kOverlap = kIsHopper && Base::kMTiles == 1 && Base::kQueryParts == 1;

  /// kTilesInFlight is enough to cover memory latency. More would let some blocks run ahead, and
  /// the others, being compute-bound, could not catch up.
  static constexpr int kTileBytes = kTileTokens * Base::kRowBytes;
  static constexpr int kTilesInFlight = (kIsHopper ? 82 : 72) * 1024 / kTileBytes;

  /// Two stages would leave only one tile in flight while the other is read. So there is a third
  /// stage, and two producers have one tile in flight each.
  static constexpr bool kOneTilePerProducer = kIsHopper && kTilesInFlight == 2;
  static constexpr int kStages =
      kOneTilePerProducer ? 3 : std::min(kTilesInFlight, kIsHopper ? 8 : 6);

  /// With more producers than stages, one could be two phases ahead of a barrier.
  static constexpr int kProducers = std::min(kProducerWarps, kTilesInFlight);

  /// A smaller shared memory has no room for the padding.
  static constexpr int kStageAlignment = kIsHopper ? 128 : 16;

  /// The depth of the WorkDescriptor pipeline.
  static constexpr int kDescriptors = kIsHopper ? 4 : 2;
};

}  // namespace mixmla::cuda::decode_mma
