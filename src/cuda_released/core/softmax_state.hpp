// The online-softmax state of one query row, and the rule that combines states over disjoint
// tokens.
#pragma once

#include <cmath>

#include "core/macros.hpp"
#include "cuda_released/core/math.hpp"

namespace mixmla::released::core {

/// Returns the attention sink of `head` as a base-2 logit, or -inf if `sinks` is null.
MIXMLA_INLINE float get_sink_logit(const float* sinks, int head) {
  return sinks != nullptr ? sinks[head] * kLog2e : -INFINITY;
}

/// Over base-2 logits s, sum(2^s) = sum * 2^max. `max` need only be near the largest logit. The
/// empty state is {-inf, 0}; a NaN `sum` marks a result that must be NaN.
struct alignas(8) SoftmaxState {
  float max = -INFINITY;
  float sum = 0;

  /// Returns the state of a normalized result whose natural log-sum-exp is `lse`.
  MIXMLA_INLINE static SoftmaxState from_lse(float lse) {
    if (lse == -INFINITY) return {};
    return {lse * kLog2e, 1};
  }

  /// Returns `sum` rescaled to `larger_max`, which is at least `max`.
  MIXMLA_INLINE float get_sum_at(float larger_max) const {
    return max == larger_max ? sum : sum * fast_exp2(max - larger_max);
  }

  /// Returns the factor that rescales an accumulator from `max` to `larger_max`.
  MIXMLA_INLINE float get_rescale_factor(float larger_max) const {
    return SoftmaxState{max, 1}.get_sum_at(larger_max);
  }

  MIXMLA_INLINE SoftmaxState combine_with(SoftmaxState other) const {
    const float new_max = fmaxf(max, other.max);
    return {new_max, get_sum_at(new_max) + other.get_sum_at(new_max)};
  }

  /// Returns the natural logarithm of sum(2^s).
  MIXMLA_INLINE float get_lse() const { return (max + fast_log2(sum)) * kLn2; }

  /// Returns the factor that normalizes an accumulator at `max`, with 2^sink_logit added to the
  /// denominator. It is 0 for the empty state.
  MIXMLA_INLINE float get_output_scale(float sink_logit) const {
    const float inverse = fast_divide(1, sum + fast_exp2(sink_logit - max));
    return sum == 0 ? 0 : inverse;
  }
};

}  // namespace mixmla::released::core
