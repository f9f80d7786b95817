// The column-split mainloop: query rows are on M of mma.sync m16n8k16, and the latent columns are
// divided among the MMA warps, so each has a small acc_o and none must be reduced within the block.
//
//   MMA warp      dequantize, QK(i) | PV(i - 1) | dequantize, QK(i + 1) | PV(i)
//   softmax warp                    | softmax(i)                        | softmax(i + 1)
//
// Without kOverlap, the MMA warps wait for each softmax instead.
//
//   buffer           writer -> readers    ready when             reusable when
//   latent_scores    MMA -> softmax       get_scores_barrier()   probs_ready
//   rope_scores      softmax -> softmax   get_scores_barrier()   (double-buffered)
//   probs,           softmax -> MMA       probs_ready            get_scores_barrier()
//   rescale_factors
//   output_scales,   softmax -> MMA       epilogue_ready         the descriptor is released
//   carry_weights
#pragma once

#include "cuda/decode_mma/column_split/mma_warp.cuh"
#include "cuda/decode_mma/column_split/softmax_warp.cuh"
#include "cuda/decode_mma/column_split/storage.cuh"

namespace mixmla::cuda::decode_mma {

/// A mainloop policy supplies its shared memory, the two consumer roles and their register budget.
/// Each role is constructed from (params, block storage, mainloop storage, warp index) before the
/// previous kernel has finished, and its run() consumes every descriptor and KV stage.
template <class KernelArchTraits>
struct ColumnSplitMainloop {
  using Traits = KernelArchTraits;
  using Storage = column_split::Storage<Traits>;
  using MmaWarp = column_split::MmaWarp<Traits>;
  using SoftmaxWarp = column_split::SoftmaxWarp<Traits>;

  /// Per thread. The other warps get the rest.
  static constexpr int kMmaRegisters = 168;
};

}  // namespace mixmla::cuda::decode_mma
