// The WGMMA kernel's tile shapes and the format-independent types that its warp roles exchange.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda_released/cuda/arch/cluster.cuh"
#include "cuda_released/cuda/arch/wgmma.cuh"
#include "cuda_released/gpu/rescale.cuh"
#include "cuda_released/gpu/scheduler.cuh"

namespace mixmla::released::cuda::decode_wgmma {

inline constexpr int kBlockRows = 64;
inline constexpr int kTileTokens = 64;
inline constexpr int kLatentDim = 512;
inline constexpr int kRopeDim = 64;
inline constexpr int kLatentSubtiles = kLatentDim / arch::SwizzledTile::kRowElements;

/// Each of the two PV warpgroups accumulates one half of the latent columns.
inline constexpr int kHalves = 2;
inline constexpr int kHalfColumns = kLatentDim / kHalves;

inline constexpr int kWarpgroupWarps = arch::kWarpgroupThreads / arch::kWarpSize;
inline constexpr int kPvWarps = kHalves * kWarpgroupWarps;
inline constexpr int kPvThreads = kHalves * arch::kWarpgroupThreads;

/// Each producer warp loads one run of `kRunTokens` tokens of a KV tile.
inline constexpr int kProducerWarps = kWarpgroupWarps;
inline constexpr int kRunTokens = kTileTokens / kProducerWarps;

inline constexpr int kThreads = 2 * arch::kWarpgroupThreads + kPvThreads;

/// The K extent of one wgmma (a k-step), and also the accumulator rows per warp.
inline constexpr int kMmaK = 16;
inline constexpr int kSubtileKSteps = arch::SwizzledTile::kRowElements / kMmaK;

/// A thread's fragment of a 64 x 64 accumulator.
using AccFragment = float[32];

__host__ __device__ constexpr TileConfig get_tile_config() {
  return {.block_rows = kBlockRows,
          .tile_tokens = kTileTokens,
          .overhead_tiles = 3,
          .split_cost_tiles = 10};
}

struct LaunchParams {
  CUtensorMap tensor_map;  ///< see tensor_map.cuh
  KernelParams params;
  bool has_tensor_map;
  int cluster_blocks;  ///< blocks with the same work items, fed by multicast
};

/// Tells the compiler that `value` is warp-uniform, so that loops on it do not diverge.
__device__ __forceinline__ int make_warp_uniform(int value) {
  return __shfl_sync(arch::kFullMask, value, 0);
}

__device__ __forceinline__ const std::uint8_t* shuffle_pointer(const std::uint8_t* pointer,
                                                               int source_lane) {
  return reinterpret_cast<const std::uint8_t*>(
      __shfl_sync(arch::kFullMask, reinterpret_cast<std::uintptr_t>(pointer), source_lane));
}

/// The full and empty mbarriers of a circular buffer. `iteration` counts the stages used so far;
/// every thread of a producer or consumer arrives.
template <int kStages>
struct Pipeline {
  arch::Mbarrier full[kStages];
  arch::Mbarrier empty[kStages];

  __device__ __forceinline__ static unsigned get_stage(unsigned iteration) {
    return iteration % kStages;
  }
  __device__ __forceinline__ static unsigned get_phase(unsigned iteration) {
    return iteration / kStages % 2;
  }

  /// `consumer_threads` is the count in each of the `cluster_blocks` blocks.
  __device__ __forceinline__ void init(int producer_threads, int consumer_threads,
                                       int cluster_blocks = 1) {
    for (arch::Mbarrier& barrier : full) barrier.init(producer_threads);
    for (arch::Mbarrier& barrier : empty) barrier.init(consumer_threads * cluster_blocks);
  }

  __device__ __forceinline__ void producer_acquire(unsigned iteration) {
    empty[get_stage(iteration)].wait(get_phase(iteration) ^ 1);
  }
  __device__ __forceinline__ void producer_commit(unsigned iteration) {
    full[get_stage(iteration)].arrive();
  }
  __device__ __forceinline__ void consumer_wait(unsigned iteration) {
    full[get_stage(iteration)].wait(get_phase(iteration));
  }
  __device__ __forceinline__ void consumer_release(unsigned iteration) {
    empty[get_stage(iteration)].arrive();
  }

  /// Releases a stage that either block of the cluster may fill. Bulk copies do not wait for
  /// shared-memory loads in flight, so the caller must have consumed or fenced all that it read.
  __device__ __forceinline__ void consumer_release_cluster(unsigned iteration, int cluster_blocks) {
    consumer_release(iteration);
    if (cluster_blocks > 1) arch::arrive_remote(empty[get_stage(iteration)], (blockIdx.y + 1) % 2);
  }

  /// Waits for the release of every iteration before `iteration`.
  __device__ __forceinline__ void drain(unsigned iteration) {
    for (int i = 0; i < kStages; ++i) producer_acquire(iteration + i);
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
  float (&rescale_factor)[kBlockRows];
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

}  // namespace mixmla::released::cuda::decode_wgmma
