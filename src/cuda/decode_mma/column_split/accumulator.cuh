// An MMA warp's part of acc_o, and its stores.
#pragma once

#include <cstdint>

#include "cuda/decode_mma/column_split/fragment.cuh"
#include "gpu/carry.cuh"

namespace mixmla::cuda::decode_mma::column_split {

/// A lane holds its Fragment's columns of two rows per M tile. Its row i is block row
/// i * kQuads + lane / kQuadLanes.
template <class Traits>
struct Accumulator {
  using Latent = Fragment<Traits, RowPart::latent>;
  static constexpr int kLaneRows = 2 * Traits::kMTiles;

  /// Null for a row that is not stored.
  using RowPointers = uint4* [kLaneRows];

  float4 fragments[Traits::kMTiles][Latent::kPairs];

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (auto& m_tile : fragments) {
#pragma unroll
      for (float4& acc : m_tile) acc = {};
    }
  }

  /// `factors` has the upper and the lower row's.
  __device__ __forceinline__ void scale(int m_tile, float2 factors) {
#pragma unroll
    for (float4& acc : fragments[m_tile]) {
      acc = {acc.x * factors.x, acc.y * factors.x, acc.z * factors.y, acc.w * factors.y};
    }
  }

  /// Bounds each row by its sum of magnitudes: addition is twice as fast as max, and fp16 has
  /// enough range for the looser bound.
  __device__ __forceinline__ void update_bounds(AccBound (&bounds)[Traits::kRows], int quad) const {
#pragma unroll
    for (int m_tile = 0; m_tile < Traits::kMTiles; ++m_tile) {
      const auto [a, b, c, d] = fragments[m_tile][0];
      float4 abs_sum{fabsf(a), fabsf(b), fabsf(c), fabsf(d)};
#pragma unroll
      for (int i = 1; i < Latent::kPairs; ++i) {
        const auto [x, y, z, w] = fragments[m_tile][i];
        abs_sum = {abs_sum.x + fabsf(x), abs_sum.y + fabsf(y), abs_sum.z + fabsf(z),
                   abs_sum.w + fabsf(w)};
      }
      bounds[m_tile * kMTileRows + quad].update(abs_sum.x + abs_sum.y);
      bounds[m_tile * kMTileRows + kQuads + quad].update(abs_sum.z + abs_sum.w);
    }
  }

  /// The stores are relaxed atomics, since another block may be polling a partial.
  template <class Type>
  __device__ __forceinline__ void store(const RowPointers& rows, int first_column) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const bool is_stored = rows[i] != nullptr;
      uint4* vectors = rows[i] + first_column / unsigned{kVectorColumns};
      uint4 first = pack_output<Type>(get_chunk(i, 0));
      if constexpr (Latent::kChunks == 1) {
        arch::store_relaxed_if(is_stored, vectors, first);
      } else {
        // Adjacent lanes exchange a vector, so that each store fills entire 32-byte sectors.
        uint4 second = pack_output<Type>(get_chunk(i, 1));
        const bool is_odd_lane = arch::get_lane_index() % 2 != 0;
        const auto exchange = [is_odd_lane](std::uint32_t& a, std::uint32_t& b) {
          const std::uint32_t received = arch::shuffle_xor(is_odd_lane ? a : b, 1);
          a = is_odd_lane ? received : a;
          b = is_odd_lane ? b : received;
        };
        exchange(first.x, second.x);
        exchange(first.y, second.y);
        exchange(first.z, second.z);
        exchange(first.w, second.w);
        vectors -= arch::get_lane_index() % 2;
        arch::store_relaxed_if(is_stored, vectors, first);
        arch::store_relaxed_if(is_stored, vectors + 2, second);
      }
    }
  }

  __device__ __forceinline__ void add_to_carry(const RowPointers& rows, int first_column, int quad,
                                               const MeanWeights (&weights)[Traits::kRows]) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < Latent::kChunks; ++chunk) {
        add_values_to_carry(rows[i], first_column + chunk * kChunkColumns, 2, get_chunk(i, chunk),
                            weights[i * kQuads + quad]);
      }
    }
  }

 private:
  /// Returns a chunk of one of the lane's rows, in column order.
  __device__ __forceinline__ Chunk get_chunk(int lane_row, int chunk_index) const {
    Chunk chunk;
#pragma unroll
    for (int pair = 0; pair < kChunkPairs; ++pair) {
      const float4& acc = fragments[lane_row / 2][chunk_index * kChunkPairs + pair];
      chunk.values[Latent::get_lane_column(pair, 0)] = lane_row % 2 == 0 ? acc.x : acc.z;
      chunk.values[Latent::get_lane_column(pair, 1)] = lane_row % 2 == 0 ? acc.y : acc.w;
    }
    return chunk;
  }
};

}  // namespace mixmla::cuda::decode_mma::column_split
