// The KV pipeline of a quantized cache, whose tiles stay quantized in shared memory.
//
// Shared memory: Q (up to 72 KB) and three or four KV stages (tile.cuh).
#pragma once

#include <cstdint>

#include "cuda/decode_wgmma/load.cuh"
#include "cuda/decode_wgmma/quantized/row_fragment.cuh"
#include "cuda/decode_wgmma/quantized/tile.cuh"

namespace mixmla::cuda::decode_wgmma::quantized {

template <class Traits>
inline constexpr int kQuerySubtiles = Traits::kLatentSubtiles + (Traits::kRopeDim > 0 ? 1 : 0);

/// The source row for an invalid token.
template <class Tile>
static __device__ const uint4 kZeroRow[Tile::kRowBytes / sizeof(uint4)] = {};

/// The box is wider than a cache row; TMA's out-of-bounds zero fill provides the row padding.
template <class Tile>
inline constexpr BoxShape kBox{
    .columns = Tile::kPitch / kBoxColumnBytes, .tokens = kRunTokens, .swizzled = false};

template <class Tile>
struct TensorStorage {
  arch::SwizzledTile query[kQuerySubtiles<typename Tile::Traits>];
  Tile tiles[Tile::kStages];

  __device__ __forceinline__ Tile& get_tile(unsigned iteration) {
    return tiles[iteration % Tile::kStages];
  }
};

template <class Tile>
struct PipelineStorage {
  ClusterPipeline<Tile::kStages> kv_pipeline;
  ValidMask valid_mask[Tile::kStages];

  // Indexed by query row, and private to the QK warpgroup.
  alignas(16) RowScaling scaling[kMaxBlockRows];
  float warp_reduction[kWarpgroupWarps][kMaxBlockRows];
  core::RowMask masks[kMaxBlockRows];

  __device__ __forceinline__ void init(int cluster_blocks) {
    kv_pipeline.init(arch::kWarpgroupThreads, Tile::Traits::kHalves * arch::kWarpgroupThreads,
                     cluster_blocks);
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
                              : kZeroRow<Tile>;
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
  if constexpr (Tile::Format::kBlockColumns > 0) {
    if (context.is_valid() && !scales.is_in_range()) [[unlikely]] {
      check_row_for_fallback<typename Tile::Format>(context.get_cache(), context.location,
                                                    context.uses_fallback);
    }
    arch::sync_warp();
  }
  context.store_valid_mask(pipelines.valid_mask[stage]);
  pipelines.kv_pipeline.producer_commit(context.iteration);
  prefetch_next();
}

}  // namespace mixmla::cuda::decode_wgmma::quantized
