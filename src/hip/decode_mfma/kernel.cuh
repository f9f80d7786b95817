// The MFMA decode kernel: a persistent FlashAttention kernel for gfx942 and gfx950.
//
// One block of eight waves runs on each CU and processes one Stream-K partition: a sequence of work
// items, each 16 query rows against a range of one request's KV tiles of 128 tokens. All waves run
// the three phases of a tile, and each phase divides another dimension among them:
//
//   qk.cuh        by token    load, dequantize, compute the scores; the values go to LDS
//   softmax.cuh   by row      scores to probabilities
//   pv.cuh        by column   accumulate acc_o
//
// The epilogue, the split barrier and the combine are those of src/gpu.
// docs/design/mfma-kernel.md explains the design decisions.
#pragma once

#include "gpu/row_epilogue.cuh"
#include "hip/arch/shared_memory.cuh"
#include "hip/decode_mfma/pv.cuh"
#include "hip/decode_mfma/qk.cuh"
#include "hip/decode_mfma/softmax.cuh"

namespace mixmla::hip::decode_mfma {

/// Checks the rows of this lane's `token` in every tile. Some have a scale outside the mainloop's
/// range, which is harmless in a block of zeros.
template <class Traits>
__device__ __forceinline__ void check_lane_rows_for_fallback(const WorkInfo& work, int token,
                                                             SharedStorage<Traits>& storage) {
  if constexpr (Traits::Format::kBlockColumns > 0) {
    const core::KvSegment& segment = storage.params.call.segments[0];
#pragma unroll 1
    for (int tile = work.begin_tile; tile < work.end_tile; ++tile) {
      const core::RowLocation location =
          segment.lookup.locate(work.split.request.sequences[0], tile * kTileTokens + token);
      if (TokenCodes<Traits>(segment.cache, location).are_scales_in_range()) continue;
      check_row_for_fallback<typename Traits::Format>(segment.cache, location,
                                                      storage.flags.uses_fallback);
    }
  }
}

/// Leaves the work item's unnormalized result in `storage.mainloop.acc_o`.
template <class Traits>
__device__ __forceinline__ void run_mainloop(const core::KvSegment& segment, const WorkInfo& work,
                                             SharedStorage<Traits>& storage,
                                             OnlineSoftmax<Traits>& softmax, int wave) {
  using Kind = core::RowLocation::Kind;
  MainloopStorage<Traits>& buffers = storage.mainloop;
  const int token = wave * kMmaSize + get_mma_index();
  const int begin_tile = arch::make_warp_uniform(work.begin_tile);
  const int end_tile = arch::make_warp_uniform(work.end_tile);
  core::KvSequence sequence = work.split.request.sequences[0];
  sequence.length = min(sequence.length, end_tile * kTileTokens);  // ends the prefetch
  bool has_invalid_index = sequence.out_of_range;
  bool are_scales_in_range = true;

  Accumulator<Traits> accumulator(wave);
  core::RowLocation next_location =
      segment.lookup.locate(sequence, begin_tile * kTileTokens + token);
  TokenCodes<Traits> next_codes(segment.cache, next_location);
  __syncthreads();  // the query is stored
#pragma unroll 1
  for (int tile = begin_tile; tile < end_tile; ++tile) {
    const core::RowLocation location = next_location;
    const TokenCodes<Traits> codes = next_codes;
    next_location = segment.lookup.locate(sequence, (tile + 1) * kTileTokens + token);
    are_scales_in_range &= codes.are_scales_in_range();
    next_codes = {segment.cache, next_location};
    has_invalid_index |= location.kind == Kind::out_of_range;
    const auto valid_mask = static_cast<std::uint32_t>(arch::ballot(location.kind == Kind::row));
    const TokenResult<Traits> result = codes.gemm_qk(buffers);

#pragma unroll
    for (int first_token = 0; first_token < kTileTokens; first_token += kRoundTokens) {
      arch::sync_shared();  // the previous round's values and probabilities have been read
      if (wave * kMmaSize / kRoundTokens == first_token / kRoundTokens) {
        result.store_values(buffers, token);
      }
      if (first_token == 0) {
        result.store_scores(buffers, token);
        buffers.valid_masks[wave] = valid_mask;
        arch::sync_shared();  // the scores are stored
        softmax.compute_probs(buffers, tile);
      }
      arch::sync_shared();  // the values and probabilities are stored
      if (first_token == 0) accumulator.rescale(buffers);
      accumulator.gemm_pv(buffers, first_token);
    }
  }
  if (!are_scales_in_range) [[unlikely]] {
    check_lane_rows_for_fallback(work, token, storage);
  }
  if (has_invalid_index) atomicOr(&storage.flags.has_invalid_index, 1);
  __syncthreads();  // `acc_o` overwrites the values
  accumulator.store(buffers);
  __syncthreads();
}

/// Stores the wave's rows of the mainloop's result at `work.destination`.
template <class Traits>
__device__ __forceinline__ void store_rows(const KernelParams& params, const TileConfig& config,
                                           const WorkInfo& work,
                                           const SharedStorage<Traits>& storage,
                                           const OnlineSoftmax<Traits>& softmax, int wave) {
  const float descale = Traits::get_descale(params.call.segments[0].cache);
  const auto destination =
      static_cast<Destination>(arch::make_warp_uniform(static_cast<int>(work.destination)));
  const int num_rows = arch::make_warp_uniform(work.num_rows);
#pragma unroll 1
  for (int block_row = wave; block_row < num_rows; block_row += kWaves) {
    core::SoftmaxState state = softmax.reduce_state(block_row);
    if (storage.flags.has_invalid_index != 0) state.sum = NAN;
    const float inverse_sum = state.get_output_scale(-INFINITY);
    const ResultRow row = get_query_row(params, config, work, block_row);
    RowAccumulator accumulator(params);
    if (!work.begins_split()) accumulator.load_carry(row);
    accumulator.add(state, descale, [&](int lane_chunk) {
      const int first_column = accumulator.get_chunk_index(lane_chunk) * kChunkColumns;
      const float* const acc_o =
          storage.mainloop.acc_o[block_row] + first_column % Traits::kLatentDim;
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < kChunkColumns; ++i) {
        chunk.values[Traits::get_column(i)] = acc_o[i] * inverse_sum;
      }
      return chunk;
    });
    if (destination == Destination::output) {
      accumulator.store_output(row, params.call.out.dtype);
    } else if (destination == Destination::partial) {
      accumulator.store_partial(row);
    } else {
      accumulator.store_carry(row);
    }
  }
  arch::sync_warp();
}

template <class Traits>
__device__ __forceinline__ void run_work_item(const core::KvSegment& segment,
                                              const TileConfig& config, const WorkInfo& work,
                                              SharedStorage<Traits>& storage, int wave) {
  const KernelParams& params = storage.params;
  OnlineSoftmax<Traits> softmax(params, config, work, storage.mainloop, wave);
  run_mainloop(segment, work, storage, softmax, wave);
  const bool uses_fallback = arch::vote_any(storage.flags.uses_fallback != 0);
  if (!uses_fallback) store_rows(params, config, work, storage, softmax, wave);
  // run_row_epilogue gives each wave the rows that it has just stored.
  if (arch::vote_any(uses_fallback || needs_row_epilogue(params, work))) [[unlikely]] {
    run_row_epilogue<typename Traits::Format>(params, config, work, uses_fallback, wave);
  }
}

/// Called by one thread. Records what `work` leaves to be combined, and advances to the next.
template <class Traits>
__device__ __forceinline__ void advance_work(const KernelParams& params, const TileConfig& config,
                                             SharedStorage<Traits>& storage) {
  WorkInfo& work = storage.schedule.first_work;
  if (work.num_rows > 0) {
    if (PendingCombines::is_required_for(params, work)) {
      storage.combines.add_work(params, config, work, work.split.work_tile.count_splits());
    }
    record_deferred_combine(params, config, work);
  }
  get_next_work(params, config, storage.schedule.scheduler, work, work);
  storage.flags = {};
}

/// Every wave fences at device scope itself, so that correctness across XCDs does not depend on
/// the cumulativity of a block-scope barrier.
template <class Traits>
__device__ __forceinline__ void combine_splits(const KernelParams& params,
                                               SharedStorage<Traits>& storage, int wave) {
  if (storage.combines.count == 0) return;
  arch::release_to_device();
  __syncthreads();
  if (wave == 0) {
    storage.combines.arrive_and_wait(params, [] {}, [] {});
  }
  __syncthreads();
  arch::acquire_from_device();
  storage.combines.for_each_slice(params, [&](const CombineSlice& slice, bool /*is_exclusive*/) {
    combine_slice(params, slice, storage.combine, {}, wave, false);
  });
}

template <class Traits>
__global__ void __launch_bounds__(kThreads) decode_kernel(const KernelParams params) {
  static_assert(sizeof(SharedStorage<Traits>) <= arch::kSharedBytes);
  auto& storage = arch::get_shared_storage<SharedStorage<Traits>>();
  const TileConfig config = make_tile_config<typename Traits::Format>(params.call);
  const int wave = arch::get_warp_index();
  if (threadIdx.x == 0) {
    storage.params = params;
    storage.combines.count = 0;
    storage.flags = {};
    clear_deferred_combine(params);
  }
  find_first_work(params, config, storage.schedule, wave, [](const WorkInfo& /*work*/) {});
  __syncthreads();

  const WorkInfo& work = storage.schedule.first_work;
  bool has_work = arch::vote_any(work.num_rows > 0);  // the first step may have found none
#pragma unroll 1
  do {
    if (has_work) run_work_item(params.call.segments[0], config, work, storage, wave);
    __syncthreads();
    if (threadIdx.x == 0) advance_work(storage.params, config, storage);
    __syncthreads();
    has_work = arch::vote_any(work.num_rows > 0);
  } while (has_work);
  combine_splits(storage.params, storage, wave);
}

}  // namespace mixmla::hip::decode_mfma
