// The softmax state of a set of tokens, and a validated merge call as the back ends receive it.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/decode.hpp"
#include "core/macros.hpp"
#include "mixmla/types.hpp"

namespace mixmla::core {

inline constexpr float kLog2e = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

/// A head's sink in base 2. `sinks` may be null.
MIXMLA_INLINE float get_sink_logit(const float* sinks, int head) {
  return sinks != nullptr ? sinks[head] * kLog2e : -INFINITY;
}

/// Over base-2 logits s: sum(2^s) = sum * 2^max. `max` need only be near the largest logit. No
/// token is {-inf, 0}; a NaN `sum` marks a result that must be NaN.
struct alignas(8) SoftmaxState {
  float max = -INFINITY;
  float sum = 0;

  MIXMLA_INLINE static SoftmaxState from_lse(float lse) {
    if (lse == -INFINITY) return {};
    return {lse * kLog2e, 1};
  }

  /// `sum`, restated for a `max` that is at least this one.
  MIXMLA_INLINE float get_sum_at(float larger_max) const {
    return max == larger_max ? sum : sum * fast_exp2(max - larger_max);
  }

  MIXMLA_INLINE SoftmaxState combine_with(SoftmaxState other) const {
    const float both = fmaxf(max, other.max);
    return {both, get_sum_at(both) + other.get_sum_at(both)};
  }

  /// The natural logarithm of sum(2^s).
  MIXMLA_INLINE float get_lse() const { return (max + fast_log2(sum)) * kLn2; }

  /// What a weighted sum at this `max` is multiplied by. 2^sink_logit joins the denominator.
  MIXMLA_INLINE float get_output_scale(float sink_logit) const {
    const float inverse = fast_divide(1, sum + fast_exp2(sink_logit - max));
    return sum == 0 ? 0 : inverse;
  }
};

/// Combines normalised results over disjoint sets of tokens. A part whose lse is -inf is not read.
struct MergeParams {
  DType dtype;  ///< of the parts and of `out`: bf16, fp16 or fp32
  int parts;
  int tokens;
  int heads;
  int columns;  ///< a multiple of 8

  HeadRows outs;             ///< part 0; aligned to 16 bytes
  std::int64_t outs_stride;  ///< bytes from one part to the next
  HeadRows lses;             ///< part 0; one float per row
  std::int64_t lses_stride;
  const float* sinks;  ///< [heads], or null

  HeadRows out;  ///< aligned to 16 bytes
  float* lse;    ///< dense [tokens, heads], or null
};

}  // namespace mixmla::core
