// PV GEMM and epilogue for a quantised cache: O^T += V^T P^T, with latent columns on M. Values are
// dequantized in registers.
#pragma once

#include <cstdint>

#include "cuda_released/cuda/decode_wgmma/quantized/producer.cuh"

namespace mixmla::released::cuda::decode_wgmma::quantized {

/// A thread holds one chunk of columns for 16 query rows: column 2 i + h is row h of acc_o[i].
template <class Format>
struct PvConsumer {
  using Tile = KvTile<Format>;

  int half;
  AccFragment acc_o[kChunkPairs] = {};

  template <class Callback>
  __device__ __forceinline__ void gemm_pv(const LaunchParams& launch, unsigned iteration,
                                          const Probs& probs, PipelineStorage<Tile>& pipelines,
                                          TensorStorage<Tile>& tensors, Callback wait_pv_start) {
    const ThreadCoord coord;
    if (make_warp_uniform(probs.needs_rescale) != 0) rescale_acc(probs.rescale_factor, coord);
    const Tile& tile = tensors.get_tile(iteration);
    const arch::SmemDescriptor<arch::Major::mn> p_descriptor(&probs.subtile);
    const auto load_values = [&](int token) {
      return tile.load_values(token + 2 * coord.quad_lane, get_chunk_index(coord) * kChunkColumns);
    };
    typename Tile::Values quantized_values[2][2] = {{load_values(0), load_values(8)}};
    wait_pv_start();
    arch::fence_accumulator(acc_o);
#pragma unroll
    for (int k_step = 0; k_step < kSubtileKSteps; ++k_step) {
#pragma unroll
      for (int i = 0; i < kChunkPairs; ++i) {
        arch::Packed16x2 v_fragment[4];
        quantized_values[k_step % 2][0].dequantize_columns(i, v_fragment[0], v_fragment[1]);
        quantized_values[k_step % 2][1].dequantize_columns(i, v_fragment[2], v_fragment[3]);
        if (i == Tile::kPrefetchPair && k_step + 1 < kSubtileKSteps) {
          quantized_values[(k_step + 1) % 2][0] = load_values(kMmaK * (k_step + 1));
          quantized_values[(k_step + 1) % 2][1] = load_values(kMmaK * (k_step + 1) + 8);
        }
        // The registers hold three A operands: two in flight and one being dequantized. If ptxas
        // started a fourth, it would run out and serialise every wgmma of the kernel.
        arch::wgmma_wait<1>();
        arch::scheduling_fence();
        arch::wgmma_fence();
        arch::wgmma<typename Tile::Prob>(acc_o[i], v_fragment, p_descriptor.at(0, k_step));
        arch::wgmma_commit();
      }
    }
    arch::wgmma_wait<0>();
    arch::fence_accumulator(acc_o);
    pipelines.kv_pipeline.consumer_release_cluster(iteration, launch.cluster_blocks);
  }

  __device__ __forceinline__ static float get_descale(const core::Cache& cache) {
    return Tile::get_value_descale(cache);
  }

  __device__ __forceinline__ void compute_acc_bound(RowOutput (&row_outputs)[kBlockRows]) const {
    const ThreadCoord coord;
    RowFragment abs_sums{};
#pragma unroll
    for (const AccFragment& fragment : acc_o) {
#pragma unroll
      for (int local_row = 0; local_row < RowFragment::kRowCount; ++local_row) {
        abs_sums.values[local_row] += fabsf(fragment[RowFragment::get_acc_index(local_row, 0)]) +
                                      fabsf(fragment[RowFragment::get_acc_index(local_row, 1)]);
      }
    }
    const auto [first_bound, second_bound] =
        abs_sums.reduce(coord, [](float a, float b) { return fmaxf(a, b); });
    row_outputs[RowFragment::get_reduced_row(coord)].acc_bound.update(first_bound);
    row_outputs[RowFragment::get_reduced_row(coord) + 1].acc_bound.update(second_bound);
  }

  template <class Type>
  __device__ __forceinline__ void store_output(const RowOutput (&row_outputs)[kBlockRows]) const {
    const ThreadCoord coord;
#pragma unroll
    for (int local_row = 0; local_row < RowFragment::kRowCount; ++local_row) {
      const RowOutput row_output =
          row_outputs[RowFragment::get_block_row(local_row, coord.quad_lane)];
      const auto pack_pair = [&](int i) {
        return Type::pack(acc_o[i][RowFragment::get_acc_index(local_row, 0)] * row_output.scale,
                          acc_o[i][RowFragment::get_acc_index(local_row, 1)] * row_output.scale);
      };
      arch::store_if_not_null(row_output.output, get_chunk_index(coord), 0,
                              {pack_pair(0), pack_pair(1), pack_pair(2), pack_pair(3)});
    }
  }

 private:
  __device__ __forceinline__ int get_chunk_index(ThreadCoord coord) const {
    return half * kHalfColumns / kChunkColumns + 8 * coord.warp + coord.quad;
  }

  __device__ __forceinline__ void rescale_acc(const float (&rescale_factor)[kBlockRows],
                                              ThreadCoord coord) {
#pragma unroll
    for (int local_row = 0; local_row < RowFragment::kRowCount; ++local_row) {
      const float factor = rescale_factor[RowFragment::get_block_row(local_row, coord.quad_lane)];
#pragma unroll
      for (AccFragment& fragment : acc_o) {
        fragment[RowFragment::get_acc_index(local_row, 0)] *= factor;
        fragment[RowFragment::get_acc_index(local_row, 1)] *= factor;
      }
    }
  }
};

}  // namespace mixmla::released::cuda::decode_wgmma::quantized
