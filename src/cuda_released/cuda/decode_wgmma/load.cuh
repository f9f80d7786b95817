// Address lookup for a producer warp's run of `kRunTokens` tokens in a KV tile.
#pragma once

#include <cstdint>

#include "cuda_released/cuda/decode_wgmma/pipeline.cuh"
#include "cuda_released/cuda/decode_wgmma/tensor_map.cuh"

namespace mixmla::released::cuda::decode_wgmma {

/// The cache locations of a run's tokens. Lanes l and l + 16 hold token l.
struct TokenRun {
  core::RowLocation location;

  /// True if all tokens are valid and form one TMA box, which then starts at `box_coord`.
  bool use_tma;
  int2 box_coord;

  __device__ __forceinline__ static TokenRun locate(const LaunchParams& launch,
                                                    const core::KvRange& kv_range,
                                                    int first_position) {
    const core::DecodeParams& call = launch.params.call;
    const int token = arch::get_lane_index() % kRunTokens;
    TokenRun run{call.lookup.locate(kv_range, first_position + token)};
    if (!launch.has_tensor_map) return run;
    const bool has_unit_pages = call.cache.page_size == 1;
    const int box_row = (has_unit_pages ? run.location.page : run.location.offset) - token;
    const int box_page = has_unit_pages ? 0 : run.location.page;
    run.box_coord = {make_warp_uniform(box_row), make_warp_uniform(box_page)};
    run.use_tma = __all_sync(arch::kFullMask, run.is_valid() && box_row == run.box_coord.x &&
                                                  box_page == run.box_coord.y);
    return run;
  }

  __device__ __forceinline__ bool is_valid() const {
    return location.kind == core::RowLocation::Kind::row;
  }
};

/// The arguments of one producer warp's load of one tile.
struct LoadContext : TokenRun {
  const LaunchParams& launch;
  int producer_warp;
  unsigned iteration;

  /// The blocks of a cluster alternate by `copy_index` in issuing the multicast copies.
  __device__ __forceinline__ bool issues_copy(unsigned copy_index) const {
    return launch.cluster_blocks == 1 || (copy_index + blockIdx.y) % 2 == 0;
  }

  __device__ __forceinline__ const core::Cache& get_cache() const {
    return launch.params.call.cache;
  }
  __device__ __forceinline__ int get_first_token() const { return producer_warp * kRunTokens; }

  __device__ __forceinline__ void store_valid_mask(ValidMask& valid_mask) const {
    static_assert(kRunTokens == 8 * sizeof(std::uint16_t));
    reinterpret_cast<std::uint16_t*>(&valid_mask.valid)[producer_warp] =
        __ballot_sync(arch::kFullMask, is_valid());
    reinterpret_cast<std::uint16_t*>(&valid_mask.out_of_range)[producer_warp] =
        __ballot_sync(arch::kFullMask, location.kind == core::RowLocation::Kind::out_of_range);
  }

  __device__ __forceinline__ void load_tma_tile(void* shared, int column, arch::Mbarrier& full,
                                                int cluster_blocks) const {
    arch::load_tma_tile({shared, full, cluster_blocks}, launch.tensor_map,
                        {column, box_coord.x, box_coord.y}, arch::make_l2_policy(true));
  }
};

}  // namespace mixmla::released::cuda::decode_wgmma
