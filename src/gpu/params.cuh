// The launch parameters of the decode kernels.
//
// blockIdx.x is the worker index of core/scheduler.hpp. Blocks with the same blockIdx.x process the
// same splits concurrently, so all but one hit L2; blockIdx.y selects `block_rows` query rows.
#pragma once

#include <cstdint>

#include "arch/limits.hpp"
#include "core/decode.hpp"
#include "core/divisor.hpp"

#include "core/scheduler.hpp"
#include "gpu/partials.cuh"

namespace mixmla::gpu {

/// A kernel's `block_rows` is kMinBlockRows for a call with at most that many rows per request.
inline constexpr int kMinBlockRows = 16;
inline constexpr int kMaxBlockRows = arch::kMaxBlockRows;

static_assert(core::kMaxSegments == 1, "the kernels read only segments[0]");

/// Tensor cores truncate each sum, so the error of an accumulator grows with the tokens added to
/// it, by up to 2^-24 of its magnitude for each. A work item has at most this many.
inline constexpr int kMaxWorkItemTokens = 1 << 14;

/// In a batch-invariant call, a block's share of the continuation partials, in rows.
inline constexpr int kContinuationRows = 512;

/// A SplitBarrier's counter. Each has its own cache line, because blocks poll it.
struct alignas(arch::kCacheLineBytes) Counter {
  std::uint32_t value;
};

/// What a block leaves for combine_deferred_rows: the work tile that ends in its partition but
/// begins in an earlier one.
struct alignas(16) DeferredCombine {
  int first_row;  ///< token * heads + head
  int num_rows;   ///< 0 if there is no such work tile
  int first_worker;
  std::int16_t first_continuation_granule;
  std::int16_t num_granules;
};

struct KernelParams {
  core::DecodeParams call;
  core::Divisor heads_divisor;
  core::Divisor batch_divisor;
  int work_tile_rows;         ///< block_rows * gridDim.y
  int aligned_workers;        ///< the worker count that minimizes splits for equal lengths
  int aligned_cost;           ///< the maximum total cost at which only `aligned_workers` are used
  float requests_per_worker;  ///< batch / aligned_workers

  bool aligned_query;  ///< call.q.is_aligned()
  bool is_uniform;     ///< equal query counts in one work tile; no shard, no batch invariance
  Counter* counters;
  Partials partials;
  DeferredCombine* deferred_combines;  ///< one per block; batch-invariant calls only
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
  call.segments[0].cache.latent_dim = kLatentDim;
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
  int max_work_item_tiles;

  __host__ __device__ constexpr int get_max_continuation_granules() const {
    return kContinuationRows / block_rows;
  }

  __host__ __device__ core::Tiling get_tiling(const KernelParams& params) const {
    return {.tile_tokens = tile_tokens,
            .work_tile_rows = params.work_tile_rows,
            .overhead_tiles = overhead_tiles,
            .invariant = params.call.batch_invariant,
            .single_work_tile = params.is_uniform,
            .max_continuation_granules = get_max_continuation_granules()};
  }
};

}  // namespace mixmla::gpu
