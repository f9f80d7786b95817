// merge. Each thread makes one chunk of one row, in a single pass over the parts.
#include <cstdint>

#include "cuda_released/core/formats/formats.hpp"
#include "cuda_released/core/merge.hpp"
#include "cuda_released/cuda/arch/sync.cuh"
#include "cuda_released/cuda/backend.hpp"
#include "cuda_released/cuda/launch.cuh"
#include "cuda_released/gpu/chunk.cuh"

namespace mixmla::released::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 64;
constexpr int kBlockRows = kThreads / kRowLanes;

/// Parts whose loads are in flight together.
constexpr int kBatchParts = 4;

/// A weighted sum of chunks, and the sum of the weights.
struct Blend {
  core::SoftmaxState total;
  Chunk sum{};

  /// An empty part's values may be anything, so they are left out, not multiplied by zero.
  __device__ __forceinline__ void add(float lse, const Chunk& values) {
    if (lse == -INFINITY) return;
    const core::SoftmaxState part = core::SoftmaxState::from_lse(lse);
    const core::SoftmaxState both = total.combine_with(part);
    const float kept = core::SoftmaxState{total.max, 1}.get_sum_at(both.max);
    const float weight = part.get_sum_at(both.max);
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) {
      sum.values[i] = sum.values[i] * kept + values.values[i] * weight;
    }
    total = both;
  }

  __device__ __forceinline__ Chunk mean(float sink_logit) const {
    const float factor = total.get_output_scale(sink_logit);
    Chunk result = sum;
#pragma unroll
    for (float& value : result.values) value *= factor;
    return result;
  }
};

template <class Codec>
__device__ __forceinline__ Blend blend_parts(const core::MergeParams& call, int token, int head,
                                             int chunk) {
  Blend blend;
  for (int first = 0; first < call.parts; first += kBatchParts) {
    float lses[kBatchParts];
    PackedChunk<Codec> outs[kBatchParts];
#pragma unroll
    for (int i = 0; i < kBatchParts; ++i) {
      const int part = first + i;
      lses[i] = -INFINITY;
      if (part >= call.parts) continue;
      lses[i] = *reinterpret_cast<float*>(call.lses.row(token, head) + part * call.lses_stride);
      outs[i] = PackedChunk<Codec>::at(call.outs.row(token, head) + part * call.outs_stride, chunk);
    }
#pragma unroll
    for (int i = 0; i < kBatchParts; ++i) blend.add(lses[i], outs[i].decode());
  }
  return blend;
}

template <class Codec>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ core::MergeParams call) {
  arch::wait_grid_dependency();
  const unsigned row = blockIdx.x * kBlockRows + threadIdx.x / kRowLanes;
  const int token = static_cast<int>(row / call.heads);
  const int head = static_cast<int>(row % call.heads);
  if (token >= call.tokens) return;

  for (int chunk = threadIdx.x % kRowLanes; chunk < call.columns / kChunkColumns;
       chunk += kRowLanes) {
    const Blend blend = blend_parts<Codec>(call, token, head, chunk);
    const float sink_logit = core::get_sink_logit(call.sinks, head);
    PackedChunk<Codec>::at(call.out.row(token, head), chunk) =
        PackedChunk<Codec>::encode(blend.mean(sink_logit));
    if (chunk == 0 && call.lse != nullptr) call.lse[row] = blend.total.get_lse();
  }
}

}  // namespace

void merge(const core::MergeParams& call, DeviceStream stream) {
  const std::int64_t rows = std::int64_t{call.tokens} * call.heads;
  if (rows == 0) return;
  const auto blocks = static_cast<unsigned>(core::ceil_div<std::int64_t>(rows, kBlockRows));
  core::visit_float(call.dtype, [&](auto codec) {
    launch<merge_kernel<decltype(codec)>>({blocks, kThreads}, stream, call);
  });
}

}  // namespace mixmla::released::cuda
