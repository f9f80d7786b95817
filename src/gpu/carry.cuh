// A carry is the normalized result of consecutive work items, in fp32 in the workspace. Each new
// result joins it as a weighted mean, in round-to-nearest arithmetic instead of a tensor core's.
#pragma once

#include "core/softmax_state.hpp"
#include "gpu/chunk.cuh"
#include "gpu/query_row.cuh"

namespace mixmla::gpu {

/// new mean = `previous` * old mean + `added` * added values.
struct MeanWeights {
  float previous;
  float added;

  /// Explicit roundings give the same bits wherever this is inlined.
  __device__ __forceinline__ float apply(float mean, float value) const {
    return fmaf(mean, previous, __fmul_rn(value, added));
  }
};

/// Combines `added` into `total`, and returns the weights of their normalized results. The larger
/// is one minus the smaller, so the rounding of `total.sum` does not build up in the mean.
__device__ __forceinline__ MeanWeights add_softmax_state(core::SoftmaxState& total,
                                                         core::SoftmaxState added) {
  const float row_max = fmaxf(total.max, added.max);
  const float previous_sum = total.get_sum_at(row_max);
  const float added_sum = added.get_sum_at(row_max);
  total = {row_max, __fadd_rn(previous_sum, added_sum)};
  const float smaller =
      total.sum == 0 ? 0
                     : __fmul_rn(fminf(previous_sum, added_sum), core::fast_divide(1, total.sum));
  return previous_sum < added_sum ? MeanWeights{smaller, 1 - smaller}
                                  : MeanWeights{1 - smaller, smaller};
}

/// Adds a work item's `state` to the state of `carry`, which is empty if `begins_split`. One thread
/// per row calls this.
__device__ __forceinline__ MeanWeights add_state_to_carry(const ResultRow& carry,
                                                          core::SoftmaxState state,
                                                          bool begins_split) {
  if (carry.state == nullptr) return {};
  core::SoftmaxState total = begins_split ? core::SoftmaxState{} : carry.state->softmax;
  const MeanWeights weights = add_softmax_state(total, state);
  carry.state->softmax = total;
  return begins_split ? MeanWeights{0, 1} : weights;
}

/// Adds `chunk` to a carry row: pair i at column `first_column` + i * `column_step`. The row is not
/// read if its weight is 0, since a new carry is uninitialized.
__device__ __forceinline__ void add_values_to_carry(uint4* carry_row, int first_column,
                                                    int column_step, const Chunk& chunk,
                                                    MeanWeights weights) {
  if (carry_row == nullptr) return;
  arch::assume_global(carry_row);
  float2* const pairs = reinterpret_cast<float2*>(carry_row) + first_column / 2;
  float2 means[kChunkPairs] = {};
  if (weights.previous != 0) {
#pragma unroll
    for (int i = 0; i < kChunkPairs; ++i) means[i] = pairs[i * column_step / 2];
  }
#pragma unroll
  for (int i = 0; i < kChunkPairs; ++i) {
    pairs[i * column_step / 2] = {weights.apply(means[i].x, chunk.values[2 * i]),
                                  weights.apply(means[i].y, chunk.values[2 * i + 1])};
  }
}

}  // namespace mixmla::gpu
