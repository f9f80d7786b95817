// The launch parameters of the decode kernels.
//
// blockIdx.x is the worker index of core/scheduler.hpp. Blocks with the same blockIdx.x process the
// same splits concurrently, so all but one hit L2; blockIdx.y selects `block_rows` query rows.
#pragma once

#include <cstdint>

#include "cuda_released/core/decode.hpp"
#include "cuda_released/core/divisor.hpp"
#include "cuda_released/core/merge.hpp"
#include "cuda_released/core/scheduler.hpp"
#include "cuda_released/cuda/backend.hpp"

namespace mixmla::released::cuda {

inline constexpr int kMaxBlocks = 160;  // the maximum number of splits in one combine
inline constexpr int kMaxBlockRows = 64;

/// A SplitBarrier's counter. Each has its own cache line, because blocks poll it.
struct alignas(128) Counter {
  std::uint32_t value;
};
static_assert(sizeof(Counter) * kMaxBlocks <= kCounterBytes);

/// Outputs are loaded and stored in vectors of this many 16-bit values.
inline constexpr int kVectorColumns = 8;

struct alignas(16) PartialState {
  core::SoftmaxState softmax;
  float descale;  ///< converts the row's stored values to its normalized output
};

/// The outputs of splits, indexed by partial row. They are fp16 for any output type: one rounding
/// to bf16 here and another in the output could together exceed the error bound.
struct Partials {
  uint4* values;  ///< contiguous rows of latent_dim values
  PartialState* states;
};

struct KernelParams {
  core::DecodeParams call;
  core::Divisor heads_divisor;
  core::Divisor batch_divisor;
  int work_tile_rows;         ///< block_rows * gridDim.y
  int aligned_workers;        ///< the worker count that minimizes splits for equal lengths
  int aligned_cost;           ///< the maximum total cost at which only `aligned_workers` are used
  float requests_per_worker;  ///< batch / aligned_workers
  int invariant_splits;       ///< partial rows per query row in a batch-invariant call
  bool aligned_query;         ///< call.q.is_aligned()
  bool is_uniform;  ///< equal query counts in one work tile; no shard, no batch invariance
  Counter* counters;
  Partials partials;
};

/// Returns whether the call is uniform and has an aligned query of `dtype`, as most do. A kernel
/// specialized for that has fewer instructions before its first load and after its last.
inline bool is_common_call(const KernelParams& params, DType dtype) {
  return params.is_uniform && params.aligned_query && params.call.q.dtype == dtype;
}

/// Returns a copy of `params` in which the fields that is_common_call implies are compile-time
/// constants.
template <DType kType, int kLatentDim>
__device__ __forceinline__ KernelParams specialize_common(KernelParams params) {
  params.is_uniform = true;
  params.aligned_query = true;
  core::DecodeParams& call = params.call;
  call.q.dtype = call.out.dtype = kType;
  call.q.indptr = nullptr;
  call.q.scale = nullptr;
  call.cache.latent_dim = kLatentDim;
  call.mask = {.causal = call.mask.causal, .ranks = 1};
  call.batch_invariant = false;
  return params;
}

/// A kernel's tile sizes and costs, for the dispatcher and the scheduler.
struct TileConfig {
  int block_rows;
  int tile_tokens;
  int overhead_tiles;    ///< see core::Tiling
  int split_cost_tiles;  ///< extra tiles per worker that are accepted to avoid a split

  __host__ __device__ core::Tiling get_tiling(const KernelParams& params) const {
    return {tile_tokens, params.work_tile_rows, overhead_tiles, params.call.batch_invariant,
            params.is_uniform};
  }
};

struct Kernel {
  TileConfig config;
  void (*launch)(const KernelParams& params, dim3 blocks, DeviceStream stream);
};

}  // namespace mixmla::released::cuda
