// The WGMMA kernel's tile shapes and the format-independent types that its warp roles exchange.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "arch/cluster.cuh"
#include "arch/wgmma.cuh"
#include "gpu/carry.cuh"
#include "gpu/decode_kernel.cuh"
#include "gpu/dequantize.cuh"
#include "gpu/pipeline.cuh"
#include "gpu/query_row.cuh"
#include "gpu/rescale.cuh"

namespace mixmla::cuda::decode_wgmma {

inline constexpr int kTileTokens = 64;

/// Each PV warpgroup accumulates this many latent columns: a half, at the largest `latent_dim`.
inline constexpr int kHalfColumns = 256;
inline constexpr int kPvWarpgroups = 2;

inline constexpr int kWarpgroupWarps = arch::kWarpgroupThreads / arch::kWarpSize;
inline constexpr int kPvWarps = kPvWarpgroups * kWarpgroupWarps;
inline constexpr int kPvThreads = kPvWarpgroups * arch::kWarpgroupThreads;

/// Each producer warp loads one run of `kRunTokens` tokens of a KV tile.
inline constexpr int kProducerWarps = kWarpgroupWarps;
inline constexpr int kRunTokens = kTileTokens / kProducerWarps;

inline constexpr int kThreads = 2 * arch::kWarpgroupThreads + kPvThreads;

/// The K extent of one wgmma (a k-step), and also the accumulator rows per warp.
inline constexpr int kMmaK = 16;
inline constexpr int kSubtileKSteps = arch::SwizzledTile::kRowElements / kMmaK;

/// A thread's fragment of a 64 x kN accumulator.
template <int kN>
using AccFragment = float[kN / 2];

/// One compiled variant. With `kHiLoQuery_`, an fp16 query is the sum of bf16 hi and lo parts,
/// which are separate rows in the QK GEMM.
template <class CacheFormat, int kLatentDim_, int kRopeDim_, int kRows_, bool kHiLoQuery_ = false>
struct KernelTraits {
  using Format = CacheFormat;
  static constexpr int kLatentDim = kLatentDim_;
  static constexpr int kRopeDim = kRopeDim_;
  static constexpr int kRows = kRows_;
  static constexpr bool kHiLoQuery = kHiLoQuery_;
  static constexpr int kQkRows = kHiLoQuery ? 2 * kRows : kRows;

  static constexpr int kLatentSubtiles = kLatentDim / arch::SwizzledTile::kRowElements;

  /// The PV warpgroups that have columns. Any other takes part only in the scan and the combine.
  static constexpr int kHalves = kLatentDim / kHalfColumns;
  static_assert(kHalves * kHalfColumns == kLatentDim && kHalves <= kPvWarpgroups &&
                kRopeDim <= arch::SwizzledTile::kRowElements && kQkRows <= kMaxBlockRows);

  /// With fp32 block scales V is rounded too. The roundings of P, V and the output then leave only
  /// 2^-12 of the error bound to the accumulation.
  static constexpr int kWorkItemTokens =
      OperandTraits<Format>::kScaling == Scaling::block_fp32 ? 1 << 12 : kMaxWorkItemTokens;

  __host__ __device__ static constexpr TileConfig get_tile_config() {
    return {.block_rows = kRows,
            .tile_tokens = kTileTokens,
            .overhead_tiles = 3,
            .split_cost_tiles = 10,
            .max_work_item_tiles = kWorkItemTokens / kTileTokens};
  }
};

struct LaunchParams {
  CUtensorMap tensor_map;  ///< see tensor_map.cuh
  KernelParams params;
  bool has_tensor_map;
  int cluster_blocks;  ///< blocks with the same work items, fed by multicast
};

__device__ __forceinline__ const std::uint8_t* shuffle_pointer(const std::uint8_t* pointer,
                                                               int source_lane) {
  return reinterpret_cast<const std::uint8_t*>(
      arch::shuffle(reinterpret_cast<std::uintptr_t>(pointer), source_lane));
}

/// A pipeline whose stages either block of the cluster may fill, by multicast.
template <int kStages>
struct ClusterPipeline : Pipeline<kStages> {
  /// `consumer_threads` is the count in each of the `cluster_blocks` blocks.
  __device__ __forceinline__ void init(int producer_threads, int consumer_threads,
                                       int cluster_blocks) {
    Pipeline<kStages>::init(producer_threads, consumer_threads * cluster_blocks);
  }

  /// Bulk copies do not wait for shared-memory loads in flight, so the caller must have consumed or
  /// fenced all that it read.
  __device__ __forceinline__ void consumer_release_cluster(PipelineState<kStages> state,
                                                           int cluster_blocks) {
    this->consumer_release(state);
    if (cluster_blocks > 1) arch::arrive_remote(this->empty[state.index], (blockIdx.y + 1) % 2);
  }
};

/// One bit per token of a KV tile. The rows of tokens that are not `valid` are zero-filled.
struct alignas(16) ValidMask {
  std::uint64_t valid;
  std::uint64_t out_of_range;

  __device__ __forceinline__ bool is_all_valid() const { return valid == ~std::uint64_t{0}; }
};

/// A KV tile's probabilities P, and the factor by which each row of acc_o must first be rescaled.
struct Probs {
  arch::SwizzledTile& subtile;
  float (&rescale_factor)[kMaxBlockRows];
  bool& needs_rescale;  ///< quantized only; if false, `rescale_factor` is not written and means 1
};

/// The destination and scale of a row of acc_o. `output` is null for a padding row.
struct alignas(16) RowOutput {
  uint4* output;
  float scale;
  AccBound acc_bound;  ///< of a split's acc_o, computed by the PV warpgroups
};

/// A thread's coordinates in the wgmma accumulator layout; see arch/wgmma.cuh.
struct ThreadCoord {
  unsigned thread = arch::read_thread_index() % arch::kWarpgroupThreads;
  unsigned warp = thread / arch::kWarpSize;
  unsigned quad = thread / 4 % 8;
  unsigned quad_lane = thread % 4;

  __device__ __forceinline__ int get_row(int row_half) const {
    return kMmaK * warp + quad + 8 * row_half;
  }

  /// The row that this lane addresses when lane l handles the warp's row l % 16.
  __device__ __forceinline__ unsigned get_lane_row() const { return kMmaK * warp + thread % kMmaK; }
};

/// Named barrier IDs; 0 is __syncthreads().
enum NamedBarrierId : int {
  kQkBarrier = 1,
  kPvBarrier,
  kPartialsStoredBarrier,
  kSplitsReadyBarrier
};

__device__ __forceinline__ arch::NamedBarrier get_qk_barrier() {
  return {kQkBarrier, arch::kWarpgroupThreads};
}

__device__ __forceinline__ arch::NamedBarrier get_pv_barrier() { return {kPvBarrier, kPvThreads}; }

}  // namespace mixmla::cuda::decode_wgmma
