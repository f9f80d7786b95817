// The KV pipeline of a quantised cache, whose tiles stay quantised in shared memory.
//
// Shared memory: Q (72 KB) and three or four KV stages (tile.cuh).
#pragma once

#include <cstdint>

#include "cuda_released/cuda/decode_wgmma/load.cuh"
#include "cuda_released/cuda/decode_wgmma/quantized/row_fragment.cuh"
#include "cuda_released/cuda/decode_wgmma/quantized/tile.cuh"

namespace mixmla::released::cuda::decode_wgmma::quantized {

inline constexpr int kQuerySubtiles = kLatentSubtiles + 1;

/// The source row for an invalid token.
static __device__ const uint4
    kZeroRow[KvTile<core::Fp8BlockFormat>::kRowBytes / sizeof(uint4)] = {};

/// The box is wider than a cache row; TMA's out-of-bounds zero fill provides the row padding.
template <class Tile>
inline constexpr BoxShape kBox{
    .columns = Tile::kPitch / kBoxColumnBytes, .tokens = kRunTokens, .swizzled = false};

template <class Tile>
struct TensorStorage {
  arch::SwizzledTile query[kQuerySubtiles];
  Tile tiles[Tile::kStages];

  __device__ __forceinline__ Tile& get_tile(unsigned iteration) {
    return tiles[iteration % Tile::kStages];
  }
};

template <class Tile>
struct PipelineStorage {
  Pipeline<Tile::kStages> kv_pipeline;
  ValidMask valid_mask[Tile::kStages];

  // Indexed by query row, and private to the QK warpgroup.
  alignas(16) RowScaling scaling[kBlockRows];
  float warp_reduction[kWarpgroupWarps][kBlockRows];
  int kv_end[kBlockRows];

  __device__ __forceinline__ void init(int cluster_blocks) {
    kv_pipeline.init(arch::kWarpgroupThreads, kPvThreads, cluster_blocks);
  }
  __device__ __forceinline__ void drain(unsigned iteration) { kv_pipeline.drain(iteration); }
};

/// Loads a run of contiguous tokens as one TMA box, and any other run with one bulk copy per token.
/// Calls `prefetch_next` before the next wait for an empty stage.
template <class Tile, class Callback>
__device__ __forceinline__ void load_tile(const LoadContext& context,
                                          PipelineStorage<Tile>& pipelines,
                                          TensorStorage<Tile>& tensors, Callback prefetch_next) {
  const unsigned stage = pipelines.kv_pipeline.get_stage(context.iteration);
  arch::Mbarrier& full = pipelines.kv_pipeline.full[stage];
  Tile& tile = tensors.tiles[stage];
  const void* const row = context.is_valid()
                              ? static_cast<const void*>(context.get_cache().row(context.location))
                              : kZeroRow;
  const auto scales = Tile::load_scales(context);

  pipelines.kv_pipeline.producer_acquire(context.iteration);
  if (arch::elect_one()) {
    arch::expect_tx(full, kRunTokens * (context.use_tma ? Tile::kPitch : Tile::kRowBytes));
    if (context.use_tma && context.issues_copy(context.producer_warp)) {
      context.load_tma_tile(tile.rows[context.get_first_token()], 0, full,
                            context.launch.cluster_blocks);
    }
  }
  if (!context.use_tma && arch::get_lane_index() < kRunTokens &&
      context.issues_copy(arch::get_lane_index())) {
    arch::cp_async_bulk_multicast({tile.rows[context.get_first_token() + arch::get_lane_index()],
                                   full, context.launch.cluster_blocks},
                                  row, Tile::kRowBytes, arch::make_l2_policy(true));
  }
  tile.store_scales(context, scales);
  context.store_valid_mask(pipelines.valid_mask[stage]);
  pipelines.kv_pipeline.producer_commit(context.iteration);
  prefetch_next();
}

}  // namespace mixmla::released::cuda::decode_wgmma::quantized
