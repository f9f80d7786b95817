// When the online softmax updates `row_max`. Each kernel reduces it in its own layout.
#pragma once

#include <cfloat>
#include <type_traits>

#include "arch/mma.cuh"
#include "core/math.hpp"

namespace mixmla::gpu {

/// Conditional rescaling. P = 2^(logit - row_max), where `row_max` is not the exact maximum: it is
/// set so that the largest P so far is 2^kTargetExponent, and kept until a P would exceed
/// 2^kRescaleThreshold, so acc_o is seldom rescaled. fp16 then holds P down to 2^-31 of the
/// largest; bf16 has the range for a higher threshold.
template <class Prob>
struct RescalePolicy {
  /// Below 8, so that rounding `logit` - kTargetExponent to a coarse grid leaves P at most 2^8.
  static constexpr float kTargetExponent = 7;
  static constexpr int kRescaleThreshold = std::is_same_v<Prob, arch::Fp16> ? 15 : 30;

  /// When one row's `row_max` is updated, so is that of every row within kMargin of the threshold.
  static constexpr int kMargin = 4;

  /// Finite, so that a masked logit minus it is not NaN.
  static constexpr float kInitialRowMax = -FLT_MAX;

  /// Updates `row_max` if `logit` requires it. Returns the rescale factor for acc_o and row_sum.
  __device__ __forceinline__ static float update_row_max(float& row_max, float logit) {
    const float old_row_max = row_max;
    if (logit - row_max > kRescaleThreshold - kMargin) row_max = logit - kTargetExponent;
    return core::fast_exp2(old_row_max - row_max);
  }

  /// `row_max` derives from a rounded product score * logit_scale, and an FMA subtracts it from the
  /// exact one. Returns whether the difference, up to half an ulp of `row_max`, could overflow P,
  /// in which case the caller must round its products first.
  __device__ __forceinline__ static bool needs_rounded_logits(float row_max) {
    return fabsf(row_max) > 0x1p20F;
  }
};

}  // namespace mixmla::gpu
