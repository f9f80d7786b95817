// The partial results in a decode call's workspace, and their indices.
//
// A partial holds one work tile's rows. For W workers the indices are:
//
//   [0, 2W)        two splits per worker (core::WorkTile::get_partial_index); in a batch-invariant
//                  call, instead, each worker's work-tile carry
//   [2W, 4W)       each worker's split carry
//   then           batch-invariant calls only: kScratchPartials per worker, then
//                  `max_continuation_granules` per worker; see invariant_combine.cuh
//
// A carry is a running result in fp32, so it takes two indices.
#pragma once

#include <cstdint>

#include "core/softmax_state.hpp"

namespace mixmla::gpu {

/// Outputs are loaded and stored in vectors of this many 16-bit values.
inline constexpr int kVectorColumns = 8;

inline constexpr int kCarryPartials = 2;
inline constexpr int kPartialsPerWorker = 2 + kCarryPartials;
inline constexpr int kScratchPartials = 4;

struct alignas(16) PartialState {
  core::SoftmaxState softmax;
  float descale;  ///< converts the row's stored values to its normalized output; unused in a carry
};

/// Indexed by partial row. The values of a split are fp16 for any output type: one rounding to bf16
/// here and another in the output could together exceed the error bound.
struct Partials {
  uint4* values;  ///< contiguous rows of latent_dim values
  PartialState* states;
};

__device__ __forceinline__ int get_work_tile_carry_index(int worker) {
  return kCarryPartials * worker;
}

__device__ __forceinline__ int get_split_carry_index() {
  return 2 * gridDim.x + kCarryPartials * blockIdx.x;
}

__device__ __forceinline__ int get_scratch_index(int worker) {
  return kPartialsPerWorker * gridDim.x + kScratchPartials * worker;
}

/// The continuation partials of a work tile are contiguous. They fill the shares of its workers
/// after `first_worker`, none of which continues another work tile.
__device__ __forceinline__ int get_continuation_index(int first_worker,
                                                      int max_continuation_granules) {
  return (kPartialsPerWorker + kScratchPartials) * gridDim.x +
         max_continuation_granules * first_worker;
}

}  // namespace mixmla::gpu
