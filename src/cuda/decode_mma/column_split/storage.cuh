// The shared memory through which the MMA warps and the softmax warps exchange a tile.
#pragma once

#include <type_traits>

#include "cuda/decode_mma/shared_storage.cuh"
#include "gpu/carry.cuh"

namespace mixmla::cuda::decode_mma::column_split {

/// A bf16 probability becomes hi and lo parts, so that only the rounding of the output remains. A
/// 4-bit format is compute-bound, so it takes only one part.
template <class Traits>
inline constexpr int kProbParts =
    std::is_same_v<typename Traits::Operand, arch::Bf16> && !Traits::Scales::kIsComputeBound ? 2
                                                                                             : 1;

/// bf16 has more range than the fp16 partial results, so a split's acc_o is bounded before it is
/// stored.
template <class Traits>
inline constexpr bool kComputesAccBound = std::is_same_v<typename Traits::Operand, arch::Bf16>;

template <class Traits>
struct Storage {
  /// MMA accumulator fragments: [m_tile][n_tile][lane].
  using Scores = float4[Traits::kMTiles][kNTiles][arch::kWarpSize];

  /// MMA operand fragments: [m_tile][half of the KV tile][lane].
  using Probs = uint4[Traits::kMTiles][kNTiles / 2][arch::kWarpSize];

  // An MMA warp reads one tile's `probs` before it stores the next tile's scores, so neither needs
  // double buffering. Softmax warps do not wait for each other, so `rope_scores` does.
  Scores latent_scores[kMmaWarps];
  Scores rope_scores[2];
  Probs probs[Traits::Scales::kGroups][kProbParts<Traits>];
  float2 rescale_factors[Traits::kMTiles][kQuads];  ///< for acc_o, when `row_max` changes

  // Softmax warps to MMA warps. Valid after `epilogue_ready`.
  float2 output_scales[Traits::kDescriptors][Traits::kMTiles][kQuads];
  /// One buffer suffices: a work item with a carry has tiles, whose scores follow the previous
  /// epilogue.
  MeanWeights carry_weights[Traits::kRows];

  /// Softmax warps to MMA warps: `probs` and `rescale_factors` are written.
  arch::Mbarrier probs_ready;
  /// Among MMA warps: the descriptor's `acc_bounds` is final.
  arch::Mbarrier acc_bounds_ready[Traits::kDescriptors];

  /// Called by lane 0 of each warp.
  __device__ __forceinline__ void init(int warp) {
    if (warp < Traits::kDescriptors) acc_bounds_ready[warp].init(kMmaWarps * arch::kWarpSize);
    if (warp == kWarps - 1) probs_ready.init(kSoftmaxWarps * arch::kWarpSize);
  }
};

/// MMA warps arrive; softmax warps wait. It is the only named barrier: racecheck reports false
/// races between warps that have passed different numbers of them.
__device__ __forceinline__ arch::NamedBarrier get_scores_barrier() {
  return {1, (kMmaWarps + kSoftmaxWarps) * arch::kWarpSize};
}

}  // namespace mixmla::cuda::decode_mma::column_split
