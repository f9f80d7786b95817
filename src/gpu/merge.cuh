// The kernel body of `merge`. Each thread computes one chunk of one row, in one pass over the
// parts.
#pragma once

#include "arch/sync.cuh"
#include "core/merge.hpp"
#include "core/softmax_state.hpp"
#include "gpu/chunk.cuh"

namespace mixmla::gpu {

inline constexpr int kMergeThreads = 256;
inline constexpr int kMergeRowThreads = 64;
inline constexpr int kMergeBlockRows = kMergeThreads / kMergeRowThreads;

/// The online-softmax accumulation of one chunk over normalized parts.
struct MergeAccumulator {
  core::SoftmaxState state;
  Chunk acc_o{};

  /// An empty part's values may be anything, so they are skipped, not multiplied by zero.
  __device__ __forceinline__ void add(float lse, const Chunk& values) {
    if (core::SoftmaxState::is_empty_lse(lse)) return;
    const core::SoftmaxState part = core::SoftmaxState::from_lse(lse);
    const core::SoftmaxState combined = state.combine_with(part);
    const float rescale_factor = state.get_rescale_factor(combined.max);
    const float part_scale = part.get_sum_at(combined.max);
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) {
      acc_o.values[i] = acc_o.values[i] * rescale_factor + values.values[i] * part_scale;
    }
    state = combined;
  }

  __device__ __forceinline__ Chunk get_output(float sink_logit) const {
    const float output_scale = state.get_output_scale(sink_logit);
    Chunk output = acc_o;
#pragma unroll
    for (float& value : output.values) value *= output_scale;
    return output;
  }
};

template <class Codec>
__device__ __forceinline__ MergeAccumulator accumulate_parts(const core::MergeParams& params,
                                                             int token, int head, int chunk) {
  constexpr int kBatch = 4;  // parts whose loads are in flight together
  MergeAccumulator accumulator;
  for (int first = 0; first < params.parts; first += kBatch) {
    float lses[kBatch];
    PackedChunk<Codec> outs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int part = first + i;
      lses[i] = -INFINITY;
      if (part >= params.parts) continue;
      lses[i] = *reinterpret_cast<float*>(params.lses.row(token, head) + part * params.lses_stride);
      outs[i] =
          PackedChunk<Codec>::at(params.outs.row(token, head) + part * params.outs_stride, chunk);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) accumulator.add(lses[i], outs[i].decode());
  }
  return accumulator;
}

/// `Codec` describes the elements of the parts and of the output.
template <class Codec>
__device__ __forceinline__ void merge_rows(const core::MergeParams& params) {
  arch::wait_grid_dependency();
  const unsigned row = blockIdx.x * kMergeBlockRows + threadIdx.x / kMergeRowThreads;
  const int token = static_cast<int>(row / params.heads);
  const int head = static_cast<int>(row % params.heads);
  if (token >= params.tokens) return;

  for (int chunk = threadIdx.x % kMergeRowThreads; chunk < params.columns / kChunkColumns;
       chunk += kMergeRowThreads) {
    const MergeAccumulator accumulator = accumulate_parts<Codec>(params, token, head, chunk);
    const float sink_logit = core::get_sink_logit(params.sinks, head);
    PackedChunk<Codec>::at(params.out.row(token, head), chunk) =
        PackedChunk<Codec>::encode(accumulator.get_output(sink_logit));
    if (chunk == 0 && params.lse != nullptr) params.lse[row] = accumulator.state.get_lse();
  }
}

}  // namespace mixmla::gpu
