// The parts of the online softmax that do not depend on whether acc_s is transposed.
#pragma once

#include <cfloat>
#include <type_traits>

#include "cuda_released/cuda/decode_wgmma/pipeline.cuh"

namespace mixmla::released::cuda::decode_wgmma {

/// Conditional rescaling. P = 2^(logit - row_max), where `row_max` is not the exact maximum: it is
/// set so that the largest P so far is 2^kTargetExponent, and kept until a P would exceed
/// 2^kRescaleThreshold, so acc_o is seldom rescaled. fp16 then holds P down to 2^-31 of the
/// largest; bf16 has the range for a higher threshold.
template <class Prob>
struct RescalePolicy {
  static constexpr float kTargetExponent = 7;
  static constexpr int kRescaleThreshold = std::is_same_v<Prob, arch::Fp16> ? 15 : 30;

  /// When one row's `row_max` is updated, so is that of every row within kMargin of the threshold.
  static constexpr int kMargin = 4;
  static constexpr float kInitialRowMax = -FLT_MAX;

  /// Updates `row_max` if `logit` requires it. Returns the rescale factor for acc_o and row_sum.
  __device__ __forceinline__ static float update_row_max(float& row_max, float logit) {
    const float old_row_max = row_max;
    if (logit - row_max > kRescaleThreshold - kMargin) row_max = logit - kTargetExponent;
    return core::fast_exp2(old_row_max - row_max);
  }
};

/// The softmax state of the row that this thread finalizes; none if `row` >= kBlockRows.
struct RowState {
  int row;
  core::SoftmaxState softmax;
};

/// Rounds `fragment` to 16 bits and stores it. Lanes l and l + 16 pass the `row` of `subtile` that
/// receives the warp's row l.
template <class Type>
__device__ __forceinline__ void store_fragment(const AccFragment& fragment,
                                               arch::SwizzledTile& subtile, int row) {
#pragma unroll
  for (int k_step = 0; k_step < kSubtileKSteps; ++k_step) {
    arch::Packed16x2 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = Type::pack(fragment[8 * k_step + 2 * i], fragment[8 * k_step + 2 * i + 1]);
    }
    arch::store_matrices(subtile.at(row, 2 * k_step + arch::get_lane_index() / 16), pairs);
  }
}

}  // namespace mixmla::released::cuda::decode_wgmma
