// Address lookup for a producer warp's run of `kRunTokens` tokens in a KV tile.
#pragma once

#include <cstdint>

#include "cuda/decode_wgmma/pipeline.cuh"
#include "cuda/decode_wgmma/tensor_map.cuh"

namespace mixmla::cuda::decode_wgmma {

/// The cache locations of a run's tokens. Lanes l and l + 16 hold token l.
struct TokenRun {
  core::RowLocation location;

  /// True if all tokens are valid and form one TMA box, which then starts at `box_coord`.
  bool use_tma;
  int2 box_coord;

  __device__ __forceinline__ static TokenRun locate(const LaunchParams& launch,
                                                    const core::KvSequence& sequence,
                                                    int first_position) {
    const core::DecodeParams& call = launch.params.call;
    const int token = arch::get_lane_index() % kRunTokens;
    TokenRun run{call.segments[0].lookup.locate(sequence, first_position + token)};
    if (!launch.has_tensor_map) return run;
    const bool has_unit_pages = call.segments[0].cache.page_size == 1;
    const int box_row = (has_unit_pages ? run.location.page : run.location.offset) - token;
    const int box_page = has_unit_pages ? 0 : run.location.page;
    run.box_coord = {arch::make_warp_uniform(box_row), arch::make_warp_uniform(box_page)};
    run.use_tma =
        arch::vote_all(run.is_valid() && box_row == run.box_coord.x && box_page == run.box_coord.y);
    return run;
  }

  __device__ __forceinline__ bool is_valid() const {
    return location.kind == core::RowLocation::Kind::row;
  }
};

/// Returns the source of `chunk` in a subtile's row of RoPE columns: `rope`, or null for zeros.
template <class Traits>
__device__ __forceinline__ const std::uint8_t* get_rope_source(const std::uint8_t* rope,
                                                               unsigned chunk) {
  const bool is_padding = Traits::kRopeDim < arch::SwizzledTile::kRowElements &&
                          static_cast<int>(chunk) * kChunkColumns >= Traits::kRopeDim;
  return is_padding ? nullptr : rope;
}

/// The arguments of one producer warp's load of one tile.
struct LoadContext : TokenRun {
  const LaunchParams& launch;
  int producer_warp;
  unsigned iteration;
  int& uses_fallback;  ///< the work item's flag in shared memory

  /// The blocks of a cluster alternate by `copy_index` in issuing the multicast copies.
  __device__ __forceinline__ bool issues_copy(unsigned copy_index) const {
    return launch.cluster_blocks == 1 || (copy_index + blockIdx.y) % 2 == 0;
  }

  __device__ __forceinline__ const core::Cache& get_cache() const {
    return launch.params.call.segments[0].cache;
  }
  __device__ __forceinline__ int get_first_token() const { return producer_warp * kRunTokens; }

  __device__ __forceinline__ void store_valid_mask(ValidMask& valid_mask) const {
    static_assert(kRunTokens == 8 * sizeof(std::uint16_t));
    reinterpret_cast<std::uint16_t*>(&valid_mask.valid)[producer_warp] = arch::ballot(is_valid());
    reinterpret_cast<std::uint16_t*>(&valid_mask.out_of_range)[producer_warp] =
        arch::ballot(location.kind == core::RowLocation::Kind::out_of_range);
  }

  __device__ __forceinline__ void load_tma_tile(void* shared, int column, arch::Mbarrier& full,
                                                int cluster_blocks) const {
    arch::load_tma_tile({shared, full, cluster_blocks}, launch.tensor_map,
                        {column, box_coord.x, box_coord.y}, arch::make_l2_policy(true));
  }
};

}  // namespace mixmla::cuda::decode_wgmma
