// The KV pipeline of a 16-bit cache, whose tiles wgmma reads directly from shared memory.
//
// Shared memory: five half tiles (160 KB), two RoPE parts (16 KB), half of Q's latent part (32 KB).
// The rest of Q is in the QK warpgroup's registers.
#pragma once

#include <cstdint>

#include "cuda_released/cuda/decode_wgmma/load.cuh"

namespace mixmla::released::cuda::decode_wgmma::unquantized {

inline constexpr int kHalfSubtiles = kLatentSubtiles / kHalves;
inline constexpr int kHalfBytes = 2 * kHalfColumns;
inline constexpr int kHalfStages = 5;

/// A half tile is loaded, multiplied and released in quarters, each with its own pipeline.
inline constexpr int kQuartersPerHalf = 2;
inline constexpr int kQuarterSubtiles = kHalfSubtiles / kQuartersPerHalf;

/// The RoPE part and the ValidMask of tile i are loaded with its second half. That stage was last
/// used by the first half of tile i - 2, whose QK GEMM has therefore finished, so two of each
/// suffice.
inline constexpr int kRopeStages = 2;

inline constexpr BoxShape kBox{.columns = arch::SwizzledTile::kRowBytes / kBoxColumnBytes,
                               .tokens = kRunTokens,
                               .swizzled = true};

struct TensorStorage {
  arch::SwizzledTile query[kHalfSubtiles];
  arch::SwizzledTile halves[kHalfStages][kHalfSubtiles];
  arch::SwizzledTile rope[kRopeStages];

  __device__ __forceinline__ arch::SwizzledTile* get_half(unsigned iteration, int half) {
    return halves[(kHalves * iteration + half) % kHalfStages];
  }
};

struct PipelineStorage {
  Pipeline<kHalfStages> quarter_pipelines[kQuartersPerHalf];
  ValidMask valid_mask[kRopeStages];

  __device__ __forceinline__ void init(int cluster_blocks) {
    for (auto& pipeline : quarter_pipelines) {
      pipeline.init(arch::kWarpgroupThreads, arch::kWarpgroupThreads, cluster_blocks);
    }
  }
  __device__ __forceinline__ void drain(unsigned iteration) {
    for (auto& pipeline : quarter_pipelines) pipeline.drain(kHalves * iteration);
  }
};

/// A copier's `copy` loads a run's rows of the `subtile_count` subtiles that `for_each_subtile`
/// visits, and arrives at `full` so that its phase ends when the copies complete. This one uses
/// TMA, for contiguous tokens.
struct TmaCopier {
  const LoadContext& context;

  template <class Subtiles>
  __device__ __forceinline__ void copy(arch::Mbarrier& full, int subtile_count,
                                       Subtiles for_each_subtile) const {
    const auto issue_copies = [&](int cluster_blocks) {
      for_each_subtile([&](arch::SwizzledTile& subtile, int subtile_index) {
        context.load_tma_tile(&subtile.at(context.get_first_token(), 0),
                              subtile_index * kBox.columns, full, cluster_blocks);
      });
    };
    if (arch::elect_one()) {
      arch::expect_tx(full, subtile_count * sizeof(arch::SwizzledTile) / kProducerWarps);
      // One branch for all subtiles, instead of one per copy.
      if (context.issues_copy(context.producer_warp)) {
        context.launch.cluster_blocks == 1 ? issue_copies(1) : issue_copies(2);
      }
    }
    full.arrive();
  }
};

/// Uses cp.async, for scattered or invalid tokens: eight lanes copy one row of a subtile.
class CpAsyncCopier {
 public:
  /// wgmma needs a proxy fence after these writes. A fence stalls the QK GEMM, so the QK warpgroup
  /// issues it only if all tiles use cp.async; otherwise the producer does (`needs_fence`).
  __device__ __forceinline__ CpAsyncCopier(const LoadContext& context, const std::uint8_t* latent,
                                           const std::uint8_t* rope, bool needs_fence)
      : first_row_(context.get_first_token()), needs_fence_(needs_fence), rope_(rope) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) latent_rows_[i] = shuffle_pointer(latent, get_run_row(i));
  }

  template <class Subtiles>
  __device__ __forceinline__ void copy(arch::Mbarrier& full, int /*subtile_count*/,
                                       Subtiles for_each_subtile) const {
    const unsigned chunk = arch::get_lane_index() % arch::SwizzledTile::kRowChunks;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      for_each_subtile([&](arch::SwizzledTile& subtile, int subtile_index) {
        arch::cp_async_16_zfill(
            &subtile.at(first_row_ + get_run_row(i), chunk),
            subtile_index < kLatentSubtiles ? latent_rows_[i]
                                            : shuffle_pointer(rope_, get_run_row(i)),
            chunk * sizeof(uint4), subtile_index % kLatentSubtiles * arch::SwizzledTile::kRowBytes);
      });
    }
    if (needs_fence_) {
      arch::cp_async_wait_all();
      arch::fence_proxy_async();
      full.arrive();
    } else {
      arch::cp_async_arrive_noinc(full);
    }
  }

 private:
  static constexpr int kLaneRows = kRunTokens * arch::SwizzledTile::kRowChunks / arch::kWarpSize;

  __device__ __forceinline__ static unsigned get_run_row(int i) {
    return kLaneRows * i +
           static_cast<unsigned>(arch::get_lane_index()) / arch::SwizzledTile::kRowChunks;
  }

  unsigned first_row_;
  bool needs_fence_;
  const std::uint8_t* rope_;
  const std::uint8_t* latent_rows_[kLaneRows];
};

template <class Copier, class Callback>
__device__ __forceinline__ void load_quarters(const LoadContext& context,
                                              PipelineStorage& pipelines, TensorStorage& tensors,
                                              const Copier& copier, Callback prefetch_next) {
#pragma unroll
  for (int quarter = 0; quarter < kHalves * kQuartersPerHalf; ++quarter) {
    const int half = quarter / kQuartersPerHalf;
    const unsigned half_iteration = kHalves * context.iteration + half;
    const bool has_rope = quarter == kQuartersPerHalf;
    auto& pipeline = pipelines.quarter_pipelines[quarter % kQuartersPerHalf];
    arch::SwizzledTile* const subtiles =
        tensors.get_half(context.iteration, half) + quarter % kQuartersPerHalf * kQuarterSubtiles;
    if (quarter == kHalves * kQuartersPerHalf - 1) prefetch_next();
    pipeline.producer_acquire(half_iteration);
    if (has_rope) context.store_valid_mask(pipelines.valid_mask[context.iteration % kRopeStages]);
    copier.copy(pipeline.full[pipeline.get_stage(half_iteration)], kQuarterSubtiles + has_rope,
                [&](auto copy_subtile) {
                  if (has_rope) {
                    copy_subtile(tensors.rope[context.iteration % kRopeStages], kLatentSubtiles);
                  }
#pragma unroll
                  for (int i = 0; i < kQuarterSubtiles; ++i) {
                    copy_subtile(subtiles[i], quarter * kQuarterSubtiles + i);
                  }
                });
  }
}

/// Loads Q through the KV pipeline as if it were the work item's first tile, so that the load
/// overlaps the previous work item.
__device__ __forceinline__ void load_query(const LoadContext& context, const WorkInfo& work,
                                           PipelineStorage& pipelines, TensorStorage& tensors) {
  const QueryRowInfo row =
      get_query_row(context.launch.params, get_tile_config(), work,
                    context.get_first_token() + arch::get_lane_index() % kRunTokens);
  load_quarters(context, pipelines, tensors,
                CpAsyncCopier(context, row.q_latent, row.q_rope, false), [] {});
}

/// Calls `prefetch_next` before the longest wait for an empty stage.
template <class Callback>
__device__ __forceinline__ void load_tile(const LoadContext& context, PipelineStorage& pipelines,
                                          TensorStorage& tensors, Callback prefetch_next) {
  if (context.use_tma)
    return load_quarters(context, pipelines, tensors, TmaCopier{context}, prefetch_next);
  const std::uint8_t* const row =
      context.is_valid() ? context.get_cache().row(context.location) : nullptr;
  const std::uint8_t* const rope = context.is_valid() ? row + kHalves * kHalfBytes : nullptr;
  load_quarters(context, pipelines, tensors,
                CpAsyncCopier(context, row, rope, context.launch.has_tensor_map), prefetch_next);
}

}  // namespace mixmla::released::cuda::decode_wgmma::unquantized
