// Attention in fp32 without tensor cores, for a work item with a block scale that the mainloops'
// 16-bit operands cannot represent. No model produces such scales, so this is simple, not fast.
#pragma once

#include <cstdint>

#include "core/formats/formats.hpp"
#include "gpu/cache_row.cuh"
#include "gpu/query.cuh"
#include "gpu/row_accumulator.cuh"

namespace mixmla::gpu {

/// The mainloops apply block scales from 2^kMinScaleExponent to 2^kMaxScaleExponent without
/// underflow or overflow.
inline constexpr int kMinScaleExponent = -64;
inline constexpr int kMaxScaleExponent = 47;

/// Subtracting kMinE8m0Code, with wrap-around, maps the e8m0 codes in that range to
/// [0, kMaxE8m0Offset].
inline constexpr unsigned kMinE8m0Code = core::kFp32Bias + kMinScaleExponent;
inline constexpr unsigned kMaxE8m0Offset = kMaxScaleExponent - kMinScaleExponent;

__device__ __forceinline__ bool is_scale_too_large(float scale) {
  return fabsf(scale) > core::power_of_two(kMaxScaleExponent);
}
__device__ __forceinline__ bool is_scale_too_small(float scale) {
  return fabsf(scale) < core::power_of_two(kMinScaleExponent);
}

__device__ __forceinline__ bool is_scale_in_range(float scale) {
  return !is_scale_too_small(scale) & !is_scale_too_large(scale);
}

/// Returns whether every work item of the call needs the fallback: the mainloops multiply
/// softmax_scale by a dequantizer's factor of up to 2^46, which could overflow.
__device__ __forceinline__ bool is_softmax_scale_too_large(const core::DecodeParams& call) {
  return call.softmax_scale > 0x1p64F;
}

template <class Format>
__device__ __forceinline__ typename Format::Scale::Code load_block_scale_code(
    const core::Cache& cache, core::RowLocation location, int block) {
  using Code = typename Format::Scale::Code;
  const std::uint8_t* const address =
      Format::kScaleLocation == core::ScaleLocation::row
          ? cache.row(location) + Format::kScalesOffset + block * sizeof(Code)
          : cache.row_scales(location) + block * cache.scale_block_stride;
  return *reinterpret_cast<const Code*>(address);
}

template <class Format>
__device__ __forceinline__ float load_block_scale(const core::Cache& cache,
                                                  core::RowLocation location, int block) {
  return Format::Scale::decode(load_block_scale_code<Format>(cache, location, block));
}

/// Sets `uses_fallback`, in shared memory, if the row at `location` needs the fallback. Producers
/// call this only for a row with a scale outside the range. That is common for blocks of zeros,
/// which need no fallback.
template <class Format>
__device__ __forceinline__ void check_row_for_fallback(const core::Cache& cache,
                                                       core::RowLocation location,
                                                       int& uses_fallback) {
  constexpr int kElementBits = core::get_element_bits(Format::kInfo.element);
  constexpr int kBlockVectors = Format::kBlockColumns * kElementBits / (8 * sizeof(uint4));
  constexpr std::uint32_t kSignBits = 0xffffffffU / ((1U << kElementBits) - 1)
                                      << (kElementBits - 1);
  const auto* const vectors = reinterpret_cast<const uint4*>(cache.row(location));
  const int num_blocks = Format::count_main_columns(cache.width()) / Format::kBlockColumns;
  bool needs_fallback = false;
#pragma unroll 1
  for (int i = 0; i < num_blocks * kBlockVectors; ++i) {
    const float scale = load_block_scale<Format>(cache, location, i / kBlockVectors);
    needs_fallback |= is_scale_too_large(scale);
    if (is_scale_too_small(scale)) {
      const auto [x, y, z, w] = vectors[i];
      needs_fallback |= ((x | y | z | w) & ~kSignBits) != 0;
    }
  }
  if (needs_fallback) atomicOr(&uses_fallback, 1);
}

/// Returns zeros past the end of the row.
template <class Format>
__device__ __forceinline__ Chunk load_key_chunk(const core::Cache& cache,
                                                core::RowLocation location, int chunk_index) {
  if (chunk_index * kChunkColumns >= cache.width()) return {};
  return CacheRow<Format>(cache, location).load(chunk_index).decode();
}

/// Called by one warp. Returns the dot product of the query `row` and the cache row at `location`.
template <class Format>
__device__ __forceinline__ float compute_score(const core::DecodeParams& call,
                                               const QueryRowInfo& row, core::RowLocation location,
                                               int lane) {
  const core::Cache& cache = call.segments[0].cache;
  float score = 0;
#pragma unroll 1
  for (int column = lane * kChunkColumns; column < cache.width();
       column += arch::kWarpSize * kChunkColumns) {
    const bool is_rope = column >= cache.latent_dim;
    Chunk query;
    QueryChunk::load_unaligned(call.q.dtype, is_rope ? row.q_rope : row.q_latent,
                               is_rope ? column - cache.latent_dim : column)
        .convert(call.q.dtype, query.values);
    const Chunk keys = load_key_chunk<Format>(cache, location, column / kChunkColumns);
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) score += query.values[i] * keys.values[i];
  }
#pragma unroll
  for (int distance = 1; distance < arch::kWarpSize; distance *= 2)
    score += arch::shuffle_xor(score, distance);
  return score;
}

/// Called by one warp. Adds the tokens of `work` for its row `block_row` to `accumulator`. It reads
/// the rows repeatedly, so as to need fewer registers than the mainloops.
template <class Format>
__device__ __forceinline__ void add_tokens_in_fp32(const KernelParams& params,
                                                   const TileConfig& config, const WorkInfo& work,
                                                   int block_row, RowAccumulator& accumulator) {
  const core::DecodeParams& call = params.call;
  const core::KvSegment& segment = call.segments[0];
  const QueryRowInfo row = get_query_row(params, config, work, block_row);
  const float logit_scale = get_logit_scale(call, 1);
  const int end_position = arch::make_warp_uniform(work.end_tile) * config.tile_tokens;
#pragma unroll 1
  for (int position = arch::make_warp_uniform(work.begin_tile) * config.tile_tokens;
       position < end_position; ++position) {
    const core::RowLocation location =
        segment.lookup.locate(work.split.request.sequences[0], position);
    if (location.kind == core::RowLocation::Kind::out_of_range) accumulator.invalidate();
    if (!arch::vote_all(location.kind == core::RowLocation::Kind::row &&
                        row.mask.is_visible(position)))
      continue;
    const float score = compute_score<Format>(call, row, location, accumulator.get_chunk_index(0));
    accumulator.add({__fmul_rn(score, logit_scale), 1}, 1, [&](int lane_chunk) {
      return load_key_chunk<Format>(segment.cache, location,
                                    accumulator.get_chunk_index(lane_chunk));
    });
  }
}

}  // namespace mixmla::gpu
