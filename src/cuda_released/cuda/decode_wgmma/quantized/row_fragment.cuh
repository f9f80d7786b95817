// Per-row values for the transposed GEMMs, where a query row is an accumulator column, so each
// thread holds elements of 16 query rows.
#pragma once

#include <cstdint>

#include "cuda_released/cuda/decode_wgmma/pipeline.cuh"

namespace mixmla::released::cuda::decode_wgmma::quantized {

/// One value for each of a thread's 16 query rows. Element 4 j + 2 h + i of an AccFragment belongs
/// to `local_row` 2 j + i.
struct RowFragment {
  static constexpr int kRowCount = 16;

  float values[kRowCount];

  __device__ __forceinline__ static int get_block_row(int local_row, int quad_lane) {
    return local_row / 2 * 8 + 2 * quad_lane + local_row % 2;
  }
  __device__ __forceinline__ static constexpr int get_acc_index(int local_row, int h) {
    return local_row / 2 * 4 + 2 * h + local_row % 2;
  }

  __device__ __forceinline__ static RowFragment load_rows(const float (&block_values)[kBlockRows],
                                                          int quad_lane) {
    RowFragment fragment;
#pragma unroll
    for (int i = 0; i < kRowCount; i += 2) {
      const float2 row_pair =
          reinterpret_cast<const float2&>(block_values[get_block_row(i, quad_lane)]);
      fragment.values[i] = row_pair.x;
      fragment.values[i + 1] = row_pair.y;
    }
    return fragment;
  }

  /// Reduce-scatter over the eight lanes that hold the same rows. Each shuffle step halves the rows
  /// that a lane keeps, down to `get_reduced_row` and the next row.
  template <class ReduceOp>
  __device__ __forceinline__ float2 reduce(ThreadCoord coord, ReduceOp reduce_op) {
    reduce_step<8>(coord, reduce_op);
    reduce_step<4>(coord, reduce_op);
    reduce_step<2>(coord, reduce_op);
    return {values[0], values[1]};
  }

  __device__ __forceinline__ static int get_reduced_row(ThreadCoord coord) {
    return get_block_row(2 * coord.quad, coord.quad_lane);
  }

  template <class ReduceOp>
  __device__ __forceinline__ void reduce_to(float (&block_values)[kBlockRows], ThreadCoord coord,
                                            ReduceOp reduce_op) {
    reinterpret_cast<float2&>(block_values[get_reduced_row(coord)]) = reduce(coord, reduce_op);
  }

 private:
  /// Selects with a bit mask: given a condition, the compiler may branch and shuffle in each arm.
  template <int kKeptRows, class ReduceOp>
  __device__ __forceinline__ void reduce_step(ThreadCoord coord, ReduceOp reduce_op) {
    constexpr int kLaneMask = 2 * kKeptRows;
    const std::uint32_t upper_mask = 0 - coord.thread / kLaneMask % 2;
    const auto select = [&](float if_upper, float if_lower) {
      return __uint_as_float(
          arch::select_bits(upper_mask, __float_as_uint(if_upper), __float_as_uint(if_lower)));
    };
#pragma unroll
    for (int i = 0; i < kKeptRows; ++i) {
      const float low = values[i];
      const float high = values[i + kKeptRows];
      values[i] = reduce_op(select(high, low),
                            __shfl_xor_sync(arch::kFullMask, select(low, high), kLaneMask));
    }
  }
};

/// P = 2^(score * logit_scale - row_max), with logit_scale > 0.
struct RowScaling {
  float logit_scale;
  float row_max;
};

struct ScalingFragment {
  RowScaling rows[RowFragment::kRowCount];

  __device__ __forceinline__ void load_rows(const RowScaling (&block_values)[kBlockRows],
                                            int quad_lane) {
#pragma unroll
    for (int local_row = 0; local_row < RowFragment::kRowCount; local_row += 2) {
      const float4 row_pair = reinterpret_cast<const float4&>(
          block_values[RowFragment::get_block_row(local_row, quad_lane)]);
      rows[local_row] = {row_pair.x, row_pair.y};
      rows[local_row + 1] = {row_pair.z, row_pair.w};
    }
  }

  __device__ __forceinline__ float compute_exponent(int local_row, float score) const {
    return score * rows[local_row].logit_scale - rows[local_row].row_max;
  }
};

}  // namespace mixmla::released::cuda::decode_wgmma::quantized
