// PV GEMM and epilogue for a 16-bit cache: O += P V, with query rows on M.
#pragma once

#include <cstdint>

#include "cuda_released/cuda/decode_wgmma/unquantized/producer.cuh"
#include "cuda_released/gpu/dequantize.cuh"

namespace mixmla::released::cuda::decode_wgmma::unquantized {

/// Transposes 4 x 4 words in a quad: word i of lane c swaps with word c of lane i. This turns a
/// lane's accumulator pairs into eight contiguous columns.
__device__ __forceinline__ uint4 transpose_quad(uint4 words) {
  const auto exchange = [](std::uint32_t& low, std::uint32_t& high, int lane_mask) {
    const bool is_upper = (arch::get_lane_index() & lane_mask) != 0;
    const std::uint32_t received =
        __shfl_xor_sync(arch::kFullMask, is_upper ? low : high, lane_mask);
    low = is_upper ? received : low;
    high = is_upper ? high : received;
  };
  exchange(words.x, words.y, 1);
  exchange(words.z, words.w, 1);
  exchange(words.x, words.z, 2);
  exchange(words.y, words.w, 2);
  return words;
}

/// A thread holds 64 columns of two rows of acc_o. One N = 256 wgmma would read P half as often,
/// but ptxas rejects it in a block of 512 threads.
template <class Type>
struct PvConsumer {
  static constexpr int kQuarterAccSize = 64;

  int half;
  float acc_o[kQuartersPerHalf][kQuarterAccSize] = {};

  /// Returns how many quarters of the columns run their PV GEMM before `wait_pv_start`. Each loses
  /// overlap with the softmax but releases a stage sooner, which matters more when the call is
  /// nearly memory-bound.
  __device__ __forceinline__ static int count_early_quarters() { return gridDim.y <= 2 ? 2 : 1; }

  template <class Callback>
  __device__ __forceinline__ void gemm_pv(const LaunchParams& launch, unsigned iteration,
                                          const Probs& probs, PipelineStorage& pipelines,
                                          TensorStorage& tensors, Callback wait_pv_start) {
    const ThreadCoord coord;
    const float rescale_factor[2] = {probs.rescale_factor[coord.get_row(0)],
                                     probs.rescale_factor[coord.get_row(1)]};
    if (__any_sync(arch::kFullMask, rescale_factor[0] != 1 || rescale_factor[1] != 1)) {
#pragma unroll
      for (auto& acc_quarter : acc_o) {
#pragma unroll
        for (int i = 0; i < kQuarterAccSize; ++i) acc_quarter[i] *= rescale_factor[i / 2 % 2];
      }
    }
    const arch::SmemDescriptor<arch::Major::k> p_descriptor(&probs.subtile);
    const arch::SmemDescriptor<arch::Major::mn> v_descriptor(tensors.get_half(iteration, half));
#pragma unroll
    for (int quarter = 0; quarter < kQuartersPerHalf; ++quarter) {
      if (half * kQuartersPerHalf + quarter >= count_early_quarters()) wait_pv_start();
      arch::fence_accumulator(acc_o[quarter]);
      arch::wgmma_fence();
#pragma unroll
      for (int k_step = 0; k_step < kSubtileKSteps; ++k_step) {
        arch::wgmma<Type>(acc_o[quarter], p_descriptor.at(0, k_step),
                          v_descriptor.at(quarter * kQuarterSubtiles, k_step));
      }
      arch::wgmma_commit();
      arch::wgmma_wait<0>();
      arch::fence_accumulator(acc_o[quarter]);
      pipelines.quarter_pipelines[quarter].consumer_release_cluster(kHalves * iteration + half,
                                                                    launch.cluster_blocks);
    }
  }

  __device__ __forceinline__ static float get_descale(const core::Cache& /*cache*/) { return 1; }

  __device__ __forceinline__ void compute_acc_bound(RowOutput (&row_outputs)[kBlockRows]) const {
    const ThreadCoord coord;
    float abs_sums[4] = {};
#pragma unroll
    for (const auto& acc_quarter : acc_o) {
#pragma unroll
      for (int i = 0; i < kQuarterAccSize; ++i) abs_sums[i % 4] += fabsf(acc_quarter[i]);
    }
    row_outputs[coord.get_row(0)].acc_bound.update(abs_sums[0] + abs_sums[1]);
    row_outputs[coord.get_row(1)].acc_bound.update(abs_sums[2] + abs_sums[3]);
  }

  template <class OutputType>
  __device__ __forceinline__ void store_output(const RowOutput (&row_outputs)[kBlockRows]) const {
    const ThreadCoord coord;
    constexpr int kQuarterStores = kQuarterAccSize / 16;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const RowOutput row_output = row_outputs[coord.get_row(h)];
      const unsigned first_chunk = half * kHalfColumns / kChunkColumns + coord.quad_lane;
#pragma unroll
      for (int store_index = 0; store_index < kQuartersPerHalf * kQuarterStores; ++store_index) {
        const auto pack_pair = [&](int j) {
          const float* const acc_pair = &acc_o[store_index / kQuarterStores]
                                              [store_index % kQuarterStores * 16 + 4 * j + 2 * h];
          return OutputType::pack(acc_pair[0] * row_output.scale, acc_pair[1] * row_output.scale);
        };
        const uint4 chunk =
            transpose_quad({pack_pair(0), pack_pair(1), pack_pair(2), pack_pair(3)});
        arch::store_if_not_null(row_output.output, first_chunk, 4 * store_index, chunk);
      }
    }
  }
};

}  // namespace mixmla::released::cuda::decode_wgmma::unquantized
