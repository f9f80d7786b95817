// The kernel bodies of append, gather and quantize. Each group of kLanesPerRow lanes moves one row.
#pragma once

#include <cstdint>

#include "arch/sync.cuh"
#include "arch/warp.cuh"
#include "core/cache_ops.hpp"
#include "gpu/cache_row.cuh"

namespace mixmla::gpu {

inline constexpr int kCacheOpThreads = 128;
inline constexpr int kCacheOpBlockRows = kCacheOpThreads / kLanesPerRow;

__device__ __forceinline__ std::int64_t get_cache_op_row() {
  return std::int64_t{blockIdx.x} * kCacheOpBlockRows + threadIdx.x / kLanesPerRow;
}

/// `Traits` describes the cache and `Codec` the elements of `params.rows`, here and below.
template <class Traits, class Codec>
__device__ __forceinline__ void append_rows(const core::CacheOpParams& params) {
  arch::wait_grid_dependency();
  const std::int64_t row = get_cache_op_row();
  if (row >= params.rows.count) return;

  const std::int64_t slot = params.slots[row];
  const auto fragment = load_row(UnquantizedRow<Codec>{params.rows.row(row)}, params.cache.width());
  const core::RowLocation location = params.cache.locate_slot(slot);
  if (location.kind != core::RowLocation::Kind::row) return;
  store_row(CacheRow<Traits>(params.cache, location), params.cache.width(), fragment);
}

/// Writes zeros for slot -1, and NaN for a slot out of range.
template <class Traits, class Codec>
__device__ __forceinline__ void gather_rows(const core::CacheOpParams& params) {
  arch::wait_grid_dependency();
  const std::int64_t row = get_cache_op_row();
  if (row >= params.rows.count) return;

  const UnquantizedRow<Codec> destination{params.rows.row(row)};
  const int width = params.cache.width();
  const core::RowLocation location = params.cache.locate_slot(params.slots[row]);
  if (location.kind == core::RowLocation::Kind::row) {
    return store_row(destination, width, load_row(CacheRow<Traits>(params.cache, location), width));
  }
  Chunk fill;
#pragma unroll
  for (float& value : fill.values)
    value = location.kind == core::RowLocation::Kind::skipped ? 0 : NAN;
  for_each_chunk(width, [&](int /*iteration*/, int chunk) { destination.store(chunk, fill); });
}

/// Accumulates the amax bits of all rows in the cache's per-tensor scale, which must start at zero.
template <class Traits, class Codec>
__device__ __forceinline__ void reduce_tensor_amax(const core::CacheOpParams& params) {
  arch::wait_grid_dependency();
  const int width = params.cache.width();
  std::uint32_t amax_bits = 0;
  for (std::int64_t row = get_cache_op_row(); row < params.rows.count;
       row += gridDim.x * kCacheOpBlockRows) {
    const auto fragment = load_row(UnquantizedRow<Codec>{params.rows.row(row)}, width);
    for_each_chunk(width, [&](int iteration, int /*chunk*/) {
      amax_bits = max(amax_bits, compute_amax_bits<Traits>(fragment.chunks[iteration].decode()));
    });
  }
  amax_bits = arch::reduce_max(amax_bits);
  if (arch::get_lane_index() == 0)
    atomicMax(static_cast<std::uint32_t*>(params.cache.scale), amax_bits);
}

/// Replaces the result of reduce_tensor_amax by the scale. One thread runs it.
template <class Traits>
__device__ __forceinline__ void convert_amax_to_scale(float* scale) {
  arch::wait_grid_dependency();
  *scale = Traits::Rule::compute_scale(core::float_as_uint(*scale));
}

}  // namespace mixmla::gpu
