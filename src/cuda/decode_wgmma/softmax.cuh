// The parts of the online softmax that do not depend on whether acc_s is transposed.
#pragma once

#include "cuda/decode_wgmma/pipeline.cuh"
#include "gpu/online_softmax.cuh"

namespace mixmla::cuda::decode_wgmma {

/// The softmax state of the row that this thread finalizes; none if `row` is not below the block's
/// rows.
struct RowState {
  int row;
  core::SoftmaxState softmax;
};

/// Rounds `fragment` to 16 bits and stores it. Lanes l and l + 16 pass the `row` of `subtile` that
/// receives the warp's row l.
template <class Type, int kSize>
__device__ __forceinline__ void store_fragment(const float (&fragment)[kSize],
                                               arch::SwizzledTile& subtile, int row) {
#pragma unroll
  for (int k_step = 0; k_step < kSize / 8; ++k_step) {
    arch::Packed16x2 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = Type::pack(fragment[8 * k_step + 2 * i], fragment[8 * k_step + 2 * i + 1]);
    }
    arch::store_matrices(subtile.at(row, 2 * k_step + arch::get_lane_index() / 16), pairs);
  }
}

}  // namespace mixmla::cuda::decode_wgmma
