// Host code that sizes a decode call's workspace and grid, and fills its KernelParams.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/dims.hpp"
#include "gpu/params.cuh"

namespace mixmla::gpu {

/// The states of all partial rows, the deferred combines, then the values of all partial rows. The
/// size depends on the device, and in a batch-invariant call also on whether heads > kMinBlockRows.
class PartialsLayout {
 public:
  PartialsLayout(const core::DecodeParams& call, int num_blocks) {
    std::size_t rows_per_block = kPartialsPerWorker * kMaxBlockRows;
    if (call.batch_invariant) {
      const int block_rows = call.q.heads > kMinBlockRows ? kMaxBlockRows : kMinBlockRows;
      rows_per_block = (kPartialsPerWorker + kScratchPartials) * block_rows + kContinuationRows;
    }
    const std::size_t num_rows = rows_per_block * num_blocks;
    deferred_combines_offset_ = num_rows * sizeof(PartialState);
    const std::size_t end = deferred_combines_offset_ + num_blocks * sizeof(DeferredCombine);
    values_offset_ = core::ceil_div(end, kAlignment) * kAlignment;
    bytes_ = values_offset_ + num_rows * core::kMaxLatentDim * sizeof(std::uint16_t);
  }

  std::size_t get_bytes() const { return bytes_; }

  Partials get_partials(void* base) const {
    return {.values = reinterpret_cast<uint4*>(static_cast<std::byte*>(base) + values_offset_),
            .states = static_cast<PartialState*>(base)};
  }

  DeferredCombine* get_deferred_combines(void* base) const {
    return reinterpret_cast<DeferredCombine*>(static_cast<std::byte*>(base) +
                                              deferred_combines_offset_);
  }

 private:
  static constexpr std::size_t kAlignment = 256;

  std::size_t deferred_combines_offset_;
  std::size_t values_offset_;
  std::size_t bytes_;
};

/// Returns the query rows per request by which to select a kernel. In a batch-invariant call they
/// must not depend on the token counts of other requests.
inline int count_selection_rows(const core::DecodeParams& call) {
  return call.q.heads * (call.batch_invariant ? 1 : call.q.per_request);
}

/// Returns the largest worker count, up to `max_workers`, at which equal-length requests divide so
/// that no worker has splits of two work tiles.
inline int compute_aligned_workers(int num_requests, int max_workers) {
  if (num_requests <= max_workers) return max_workers - max_workers % std::max(num_requests, 1);
  const int requests_per_worker = (num_requests - 1) / max_workers + 1;
  return num_requests % requests_per_worker == 0 ? num_requests / requests_per_worker : max_workers;
}

struct DecodeLaunch {
  KernelParams params;
  dim3 grid;
};

/// Uses at most `num_blocks` blocks. `counters` has as many, and `partials` follows PartialsLayout.
inline DecodeLaunch make_decode_launch(const core::DecodeParams& call, const TileConfig& config,
                                       int num_blocks, void* counters, void* partials) {
  constexpr int kMaxMBlocks = 8;
  const int num_rows = call.q.heads * call.q.per_request;
  const int num_m_blocks =
      std::min({core::ceil_div(num_rows, config.block_rows), kMaxMBlocks, num_blocks});
  const int num_workers = num_blocks / num_m_blocks;
  const int work_tile_rows = config.block_rows * num_m_blocks;
  const int aligned_workers = compute_aligned_workers(call.get_batch_size(), num_workers);
  const PartialsLayout layout(call, num_blocks);
  return {.params = {.call = call,
                     .heads_divisor = core::Divisor(call.q.heads),
                     .batch_divisor = core::Divisor(std::max(call.get_batch_size(), 1)),
                     .work_tile_rows = work_tile_rows,
                     .aligned_workers = aligned_workers,
                     .aligned_cost = config.split_cost_tiles * num_workers * aligned_workers /
                                     std::max(num_workers - aligned_workers, 1),
                     .requests_per_worker = static_cast<float>(call.get_batch_size()) /
                                            static_cast<float>(aligned_workers),
                     .aligned_query = call.q.is_aligned(),
                     .is_uniform = call.q.indptr == nullptr &&
                                   call.mask.global_lengths == nullptr && call.mask.ranks == 1 &&
                                   !call.batch_invariant && num_rows <= work_tile_rows,
                     .counters = static_cast<Counter*>(counters),
                     .partials = layout.get_partials(partials),
                     .deferred_combines = layout.get_deferred_combines(partials)},
          .grid = dim3(num_workers, num_m_blocks)};
}

}  // namespace mixmla::gpu
