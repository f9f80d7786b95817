// The MMA kernel's traits, and the shared memory and barriers through which its roles communicate.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda_released/cuda/arch/copy.cuh"
#include "cuda_released/cuda/decode_mma/select.cuh"
#include "cuda_released/gpu/combine.cuh"
#include "cuda_released/gpu/dequantize.cuh"
#include "cuda_released/gpu/rescale.cuh"
#include "cuda_released/gpu/scheduler.cuh"
#include "cuda_released/gpu/split_barrier.cuh"

namespace mixmla::released::cuda::decode_mma {

inline constexpr int kMmaWarps = 8;
inline constexpr int kSoftmaxWarps = 4;
inline constexpr int kProducerWarps = 3;
inline constexpr int kSchedulerAndProducerWarps = 1 + kProducerWarps;  // the scheduler comes first
inline constexpr int kWarps = kMmaWarps + kSoftmaxWarps + kSchedulerAndProducerWarps;
static_assert(kMmaWarps == kScanWarps && kMmaWarps == kCombineWarps && kWarps == 2 * kCombineWarps);

// An MMA multiplies an M tile of 16 query rows by an N tile of 8 tokens. A lane holds two tokens of
// rows `lane / 4` and `lane / 4 + 8`; the four lanes that share those rows are a quad.
inline constexpr int kMTileRows = 16;
inline constexpr int kNTileTokens = 8;
inline constexpr int kQuadLanes = 4;
inline constexpr int kQuads = arch::kWarpSize / kQuadLanes;
inline constexpr int kTileTokens = arch::kWarpSize;  // a producer lane looks up one token
inline constexpr int kNTiles = kTileTokens / kNTileTokens;
static_assert(kNTiles == kSoftmaxWarps, "each softmax warp computes one N tile's RoPE scores");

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
      Format::kFormat == mixmla::Format::fp16 ? DType::fp16 : DType::bf16;
  static constexpr int kQueryParts = kHiLoQuery ? 2 : 1;
  static constexpr int kRowBytes = Format::row_bytes(kLatentDim, kRopeDim);
  static constexpr int kRopeOffset =
      kRowBytes - kRopeDim / kChunkColumns * Operands::Rope::kChunkWords * 4;
  static constexpr int kWarpColumns = kLatentDim / kMmaWarps;

  /// bf16 has too little precision for a probability, which becomes hi and lo parts. It also has
  /// more range than the fp16 partial results, so a split's `acc_o` is bounded before it is stored.
  static constexpr int kProbParts = std::is_same_v<Operand, arch::Bf16> ? 2 : 1;
  static constexpr bool kComputesAccBound = std::is_same_v<Operand, arch::Bf16>;

  static constexpr bool kE8m0BlockScales = Operands::kScaling == Scaling::block_e8m0;
  static constexpr bool kFp32BlockScales = Operands::kScaling == Scaling::block_fp32;
  static constexpr int kScaleBlocks =
      kE8m0BlockScales ? (kLatentDim + kRopeDim) / core::Mxfp4Format::kBlock : 1;
  static constexpr int kScaleBlockPairs = (kScaleBlocks + 1) / 2;
  static constexpr int kScaleGroups = kFp32BlockScales ? core::Fp8BlockFormat::kGroups : 1;

  __host__ __device__ static constexpr TileConfig get_tile_config() {
    return {.block_rows = kRows,
            .tile_tokens = kTileTokens,
            .overhead_tiles = 2,
            .split_cost_tiles = 3};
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

  /// The depth of the WorkDescriptor pipeline.
  static constexpr int kDescriptors = kIsHopper ? 4 : 2;
};

/// A pipeline stage: one KV tile, in the cache's own format.
template <class Traits>
struct alignas(128) Stage {
  static constexpr int kScaleRows = Traits::kE8m0BlockScales ? kNTileTokens : 1;

  std::uint8_t rows[kTileTokens][Traits::kRowBytes];        ///< zeros for invalid tokens
  uint4 multipliers[Traits::kScaleBlockPairs][kScaleRows];  ///< mxfp4: a bf16 pair per N tile
  alignas(8) std::uint32_t valid_mask;                      ///< one bit per token
  std::uint32_t out_of_range;
};

/// Reads a T from stage `stage`, at the offset of `stage0_address` in stage 0 plus `byte_offset`.
template <class Traits, class T>
__device__ __forceinline__ T read_stage(const void* stage0_address, int stage,
                                        int byte_offset = 0) {
  return *reinterpret_cast<const T*>(static_cast<const std::uint8_t*>(stage0_address) +
                                     stage * int{sizeof(Stage<Traits>)} + byte_offset);
}

/// One split, as the scheduler publishes it to the other roles.
template <class Traits>
struct alignas(16) WorkDescriptor {
  static constexpr int kEndOfWork = -1;  ///< a value of `num_tiles`

  core::KvRange kv_range;
  int begin_tile;
  int num_tiles;
  bool is_unsplit;
  QueryRowInfo rows[Traits::kRows];
  float2 output_scales[Traits::kMTiles][kQuads];  ///< softmax warps to MMA warps
  AccBound acc_bounds[Traits::kRows];             ///< among MMA warps, unless `is_unsplit`
};

template <class Traits>
struct SharedStorage {
  /// MMA accumulator fragments: [m_tile][n_tile][lane].
  using Scores = float4[Traits::kMTiles][kNTiles][arch::kWarpSize];

  /// MMA operand fragments: [m_tile][half of the KV tile][lane].
  using Probs = uint4[Traits::kMTiles][kNTiles / 2][arch::kWarpSize];

  union {
    Stage<Traits> stages[Traits::kStages];
    CombineBuffers<Traits::kRows, 1> combine;  ///< valid after `combine_states_ready`
  };

  // An MMA warp reads one tile's `probs` before it stores the next tile's scores, so neither needs
  // double buffering. Softmax warps do not wait for each other, so `rope_scores` does.
  Scores latent_scores[kMmaWarps];
  Scores rope_scores[2];
  Probs probs[Traits::kScaleGroups][Traits::kProbParts];
  float2 rescale_factors[Traits::kMTiles][kQuads];  ///< for `acc_o`, when `row_max` changes

  WorkDescriptor<Traits> descriptors[Traits::kDescriptors];
  SchedulerStorage schedule;
  PendingCombines combines;
  CombineStates combine_states;
  std::uint32_t constant_cache_sink[kSoftmaxWarps];  ///< see warm_constant_cache

  /// Producer to MMA and softmax warps: the stage is loaded.
  arch::Mbarrier stage_full[Traits::kStages];
  /// MMA and softmax warps (and with kOneTilePerProducer its producer): the stage is reusable.
  arch::Mbarrier stage_empty[Traits::kStages];
  /// Softmax warps to MMA warps: `probs` and `rescale_factors` are written.
  arch::Mbarrier probs_ready;
  /// Scheduler to producers: `kv_range`, `begin_tile` and `num_tiles` are written.
  arch::Mbarrier kv_range_ready[Traits::kDescriptors];
  /// Scheduler to MMA and softmax warps: `rows` and `is_unsplit` are written too.
  arch::Mbarrier descriptor_full[Traits::kDescriptors];
  /// Softmax warps and scheduler: `output_scales` and the sentinels are written, so the results may
  /// be stored.
  arch::Mbarrier epilogue_ready[Traits::kDescriptors];
  /// Among MMA warps: `acc_bounds` is final.
  arch::Mbarrier acc_bounds_ready[Traits::kDescriptors];
  /// All other roles to scheduler: the descriptor is reusable.
  arch::Mbarrier descriptor_empty[Traits::kDescriptors];
  /// One thread of the MMA warps to scheduler, once: `schedule` is written.
  arch::Mbarrier first_work_ready;
  /// Scheduler to all, once: `combines` is final.
  arch::Mbarrier combine_ranges_ready;
  /// All warps: `combine_states` is written, and `stages` is no longer in use.
  arch::Mbarrier combine_states_ready;
  /// All warps: `combine` holds the scales and partial outputs, and `combine_states` is reusable.
  arch::Mbarrier combine_scales_ready;

  /// Called by lane 0 of each warp. Arrival counts are in threads: every reader and writer arrives.
  __device__ __forceinline__ void init(int warp) {
    static_assert(Traits::kStages <= kWarps);
    constexpr int kSoftmaxThreads = kSoftmaxWarps * arch::kWarpSize;
    if (warp < Traits::kStages) {
      stage_full[warp].init(arch::kWarpSize);
      stage_empty[warp].init((kMmaWarps + kSoftmaxWarps + (Traits::kOneTilePerProducer ? 1 : 0)) *
                             arch::kWarpSize);
    }
    if (warp < Traits::kDescriptors) {
      kv_range_ready[warp].init(1);
      // The caller of publish_kv_range, and the scheduler warp.
      descriptor_full[warp].init(1 + arch::kWarpSize);
      epilogue_ready[warp].init(kSoftmaxThreads + arch::kWarpSize);
      acc_bounds_ready[warp].init(kMmaWarps * arch::kWarpSize);
      descriptor_empty[warp].init((kMmaWarps + kSoftmaxWarps + Traits::kProducers) *
                                  arch::kWarpSize);
    }
    if (warp == kWarps - 2) {
      schedule.init();
      combine_states_ready.init(kWarps * arch::kWarpSize);
      combine_scales_ready.init(kWarps * arch::kWarpSize);
    }
    if (warp == kWarps - 1) {
      probs_ready.init(kSoftmaxThreads);
      first_work_ready.init(1);
      combine_ranges_ready.init(arch::kWarpSize);
      combines.count = 0;
    }
    arch::fence_proxy_async();
  }

  __device__ __forceinline__ WorkDescriptor<Traits>& wait_descriptor(
      arch::PipelineState<Traits::kDescriptors> descriptor_state) {
    descriptor_full[descriptor_state.index].wait(descriptor_state.phase);
    return descriptors[descriptor_state.index];
  }
};

/// MMA warps arrive; softmax warps wait. It is the only named barrier: racecheck reports false
/// races between warps that have passed different numbers of them.
__device__ __forceinline__ arch::NamedBarrier get_scores_barrier() {
  return {1, (kMmaWarps + kSoftmaxWarps) * arch::kWarpSize};
}

}  // namespace mixmla::released::cuda::decode_mma
