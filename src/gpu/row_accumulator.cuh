// One query row's normalized result in the registers of a warp, to which results over further
// tokens are added in order.
#pragma once

#include "arch/warp.cuh"
#include "core/dims.hpp"
#include "gpu/carry.cuh"
#include "gpu/chunk.cuh"
#include "gpu/rescale.cuh"

namespace mixmla::gpu {

/// Lane l holds chunks l, l + kWarpSize and so on. A round trip through a carry changes no bit.
class RowAccumulator {
 public:
  static constexpr int kLaneChunks =
      core::ceil_div(core::kMaxLatentDim / kChunkColumns, arch::kWarpSize);

  __device__ __forceinline__ explicit RowAccumulator(const KernelParams& params)
      : num_chunks_(params.call.segments[0].cache.latent_dim / kChunkColumns) {}

  __device__ __forceinline__ int get_chunk_index(int lane_chunk) const {
    return lane_chunk * arch::kWarpSize + lane_;
  }

  /// Adds the result `get_chunk(lane_chunk)` * `descale`, whose softmax state is `state`.
  template <class GetChunk>
  __device__ __forceinline__ void add(core::SoftmaxState state, float descale, GetChunk get_chunk) {
    MeanWeights weights = add_softmax_state(state_, state);
    weights.added = __fmul_rn(weights.added, descale);
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i) {
      const Chunk added = get_chunk(i);
#pragma unroll
      for (int column = 0; column < kChunkColumns; ++column) {
        mean_[i].values[column] = weights.apply(mean_[i].values[column], added.values[column]);
      }
    }
  }

  /// Adds the rows `get_partial(i)` for i in [0, count), with kBatch of them in flight at a time.
  template <int kBatch, class GetPartial>
  __device__ __forceinline__ void add_partials(int count, GetPartial get_partial) {
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      PartialState states[kBatch];
      PackedChunk<core::Fp16> values[kBatch][kLaneChunks] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const ResultRow partial = get_partial(min(first + i, count - 1));
        states[i] = *partial.state;
        for_each_chunk([&](int lane_chunk, int chunk_index) {
          values[i][lane_chunk] =
              reinterpret_cast<const PackedChunk<core::Fp16>*>(partial.values)[chunk_index];
        });
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= count) break;
        add(states[i].softmax, states[i].descale,
            [&](int lane_chunk) { return values[i][lane_chunk].decode(); });
      }
    }
  }

  /// Makes the result NaN.
  __device__ __forceinline__ void invalidate() {
    add({0, NAN}, 1, [](int /*lane_chunk*/) { return Chunk{}; });
  }

  __device__ __forceinline__ void load_carry(const ResultRow& carry) {
    state_ = carry.state->softmax;
    for_each_chunk([&](int lane_chunk, int chunk_index) {
      mean_[lane_chunk] =
          reinterpret_cast<const PackedChunk<core::Fp32>*>(carry.values)[chunk_index].decode();
    });
  }

  __device__ __forceinline__ void store_carry(const ResultRow& carry) const {
    arch::sync_warp();  // every lane has loaded the previous state
    if (lane_ == 0) carry.state->softmax = state_;
    for_each_chunk([&](int lane_chunk, int chunk_index) {
      reinterpret_cast<PackedChunk<core::Fp32>*>(carry.values)[chunk_index] =
          PackedChunk<core::Fp32>::encode(mean_[lane_chunk]);
    });
  }

  __device__ __forceinline__ void store_partial(const ResultRow& partial) const {
    AccBound bound;
    for_each_chunk([&](int lane_chunk, int /*chunk_index*/) {
#pragma unroll
      for (const float value : mean_[lane_chunk].values)
        bound.bits = max(bound.bits, core::get_magnitude_bits(value));
    });
    bound.bits = arch::reduce_max(bound.bits);
    const Fp16Scale scale = bound.get_fp16_scale();
    if (lane_ == 0) partial.store_descale(scale.inverse);
    store_as<arch::Fp16>(partial, scale.factor);
  }

  __device__ __forceinline__ void store_output(const ResultRow& output, DType dtype) const {
    const float scale = __fmul_rn(state_.sum, state_.get_output_scale(output.sink_logit));
    dtype == DType::fp16 ? store_as<arch::Fp16>(output, scale)
                         : store_as<arch::Bf16>(output, scale);
  }

 private:
  /// Calls `visit(lane_chunk, chunk_index)` for each of this lane's chunks.
  template <class Visitor>
  __device__ __forceinline__ void for_each_chunk(Visitor visit) const {
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i) {
      if (get_chunk_index(i) < num_chunks_) visit(i, get_chunk_index(i));
    }
  }

  template <class Type>
  __device__ __forceinline__ void store_as(const ResultRow& row, float scale) const {
    if (lane_ == 0) row.store_softmax_state(state_);
    for_each_chunk([&](int lane_chunk, int chunk_index) {
      Chunk scaled = mean_[lane_chunk];
#pragma unroll
      for (float& value : scaled.values) value *= scale;
      arch::store_relaxed_if(true, row.values + chunk_index, pack_output<Type>(scaled));
    });
  }

  int num_chunks_;
  /// Opaque, or the addresses derived from it would be hoisted out of the mainloop around this.
  int lane_ = arch::keep_in_register(arch::get_lane_index());
  core::SoftmaxState state_;
  Chunk mean_[kLaneChunks] = {};
};

}  // namespace mixmla::gpu
