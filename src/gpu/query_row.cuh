// The addresses from which a query row is read, and to which its result is written.
#pragma once

#include <cstdint>

#include "arch/global.cuh"
#include "core/mask.hpp"
#include "gpu/scheduler.cuh"

namespace mixmla::gpu {

/// The destination of one row's result. All pointers are null for a padding row.
struct ResultRow {
  uint4* values = nullptr;        ///< in the output, a partial or a carry
  PartialState* state = nullptr;  ///< null for the output
  float* lse = nullptr;           ///< the output only, if requested
  float sink_logit = -INFINITY;   ///< the output only; in base 2

  // Other blocks may be polling `state`.

  __device__ __forceinline__ void store_softmax_state(core::SoftmaxState softmax) const {
    arch::assume_global(lse);
    if (state != nullptr) arch::store_relaxed(&state->softmax, softmax.max, softmax.sum);
    if (lse != nullptr) *lse = softmax.get_lse();
  }

  __device__ __forceinline__ void store_descale(float descale) const {
    if (state != nullptr) arch::store_relaxed(&state->descale, descale);
  }
};

__device__ __forceinline__ ResultRow get_output_row(const core::DecodeParams& call, int token,
                                                    int head) {
  const core::Output& out = call.out;
  return {.values = reinterpret_cast<uint4*>(out.rows.row(token, head)),
          .lse = out.lse != nullptr ? out.lse + (token * call.q.heads + head) : nullptr,
          .sink_logit = core::get_sink_logit(out.sinks, head)};
}

/// `call_row` is token * heads + head.
__device__ __forceinline__ ResultRow get_output_row(const KernelParams& params, int call_row) {
  return get_output_row(params.call, call_row / params.heads_divisor,
                        call_row % params.heads_divisor);
}

/// Returns the first partial row of `partial_index` for blocks with this blockIdx.y.
__device__ __forceinline__ int get_first_partial_row(const KernelParams& params,
                                                     const TileConfig& config, int partial_index) {
  return partial_index * params.work_tile_rows + blockIdx.y * config.block_rows;
}

__device__ __forceinline__ ResultRow get_workspace_row(const KernelParams& params,
                                                       std::int64_t partial_row) {
  const int row_vectors = params.call.segments[0].cache.latent_dim / kVectorColumns;
  return {.values = params.partials.values + partial_row * row_vectors,
          .state = params.partials.states + partial_row};
}

__device__ __forceinline__ ResultRow get_partial_row(const KernelParams& params,
                                                     const TileConfig& config, int partial_index,
                                                     int block_row) {
  return get_workspace_row(params,
                           get_first_partial_row(params, config, partial_index) + block_row);
}

__device__ __forceinline__ ResultRow get_carry_row(const KernelParams& params,
                                                   const TileConfig& config, int carry_index,
                                                   int block_row) {
  const int work_tile_row = blockIdx.y * config.block_rows + block_row;
  return get_workspace_row(params,
                           carry_index * params.work_tile_rows + kCarryPartials * work_tile_row);
}

/// Returns the index of the partial that receives the result of this block's `split`.
__device__ __forceinline__ int get_partial_index(const KernelParams& params,
                                                 const TileConfig& config,
                                                 const core::Split& split) {
  const core::WorkTile& work_tile = split.work_tile;
  if (!params.call.batch_invariant) return work_tile.get_partial_index(blockIdx.x);
  const int first_worker = work_tile.get_first_worker();
  if (blockIdx.x == first_worker) {
    return get_scratch_index(first_worker) + split.first_granule % kScratchPartials;
  }
  return get_continuation_index(first_worker, config.get_max_continuation_granules()) +
         split.first_granule -
         work_tile.get_first_granule(first_worker + 1, config.get_tiling(params));
}

/// One query row of a work item. Padding rows repeat the last query.
struct alignas(16) QueryRowInfo : ResultRow {
  core::RowMask mask;  ///< first, in the tail padding of ResultRow
  const std::uint8_t* q_latent;
  const std::uint8_t* q_rope;
};
static_assert(sizeof(QueryRowInfo) == 48);

__device__ __forceinline__ QueryRowInfo get_query_row(const KernelParams& params,
                                                      const TileConfig& config,
                                                      const WorkInfo& work, int block_row) {
  const core::DecodeParams& call = params.call;
  const core::Split& split = work.split;
  const int request_row = work.first_row + min(block_row, work.num_rows - 1);
  const int request_token = request_row / params.heads_divisor;
  const int head = request_row % params.heads_divisor;
  const int token = split.request.first_token + request_token;

  ResultRow result;
  if (work.destination == Destination::output) {
    result = get_output_row(call, token, head);
  } else if (work.destination == Destination::partial) [[likely]] {
    result = get_partial_row(params, config, get_partial_index(params, config, split), block_row);
  } else {
    result = get_carry_row(params, config, get_split_carry_index(), block_row);
  }
  if (block_row >= work.num_rows) result = {};
  return {result, call.mask.get_row_mask(split.request, request_token),
          call.q.latent.row(token, head), call.q.rope.row(token, head)};
}

}  // namespace mixmla::gpu
