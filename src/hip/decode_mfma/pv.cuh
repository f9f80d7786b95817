// The PV GEMM. Each wave accumulates an equal share of the latent columns, for all rows.
#pragma once

#include <cstdint>

#include "hip/decode_mfma/shared_storage.cuh"

namespace mixmla::hip::decode_mfma {

/// Computes acc_o transposed: the A operand is the values' transpose and B is the probabilities.
/// A lane reads kLaneColumns adjacent columns of eight tokens, and each column is one MFMA's A.
template <class Traits>
class Accumulator {
 public:
  __device__ __forceinline__ explicit Accumulator(int wave) : first_column_(wave * kWaveColumns) {}

  __device__ __forceinline__ void rescale(const MainloopStorage<Traits>& storage) {
    const float rescale_factor = storage.rescale_factors[get_mma_index()];
#pragma unroll
    for (arch::Fp32x4& fragment : fragments_) fragment *= rescale_factor;
  }

  /// Adds the tile's tokens from `first_token`, whose rows are in `storage.values`.
  __device__ __forceinline__ void gemm_pv(const MainloopStorage<Traits>& storage, int first_token) {
#pragma unroll
    for (int step = 0; step < kRoundTokens / kMmaDepth; ++step) {
      const int token = step * kMmaDepth + get_lane_group() * kChunkColumns;
      LaneValues values[kChunkColumns];
#pragma unroll
      for (int i = 0; i < kChunkColumns; ++i) {
        values[i] = reinterpret_cast<const LaneValues*>(
            storage.values[token + i])[first_column_ / kLaneColumns + get_mma_index()];
      }
      const auto* const probs = &storage.probs[get_mma_index()][(first_token + token) / 4];
#pragma unroll
      for (int part = 0; part < Traits::kProbParts; ++part) {
        const uint2 first = probs[0][part];
        const uint2 second = probs[1][part];
#pragma unroll
        for (int column = 0; column < kLaneColumns; ++column) {
          fragments_[column] =
              Traits::Operand::mma(transpose(values, column),
                                   {first.x, first.y, second.x, second.y}, fragments_[column]);
        }
      }
      if (step % 2 == 1) arch::scheduling_fence();
    }
  }

  __device__ __forceinline__ void store(MainloopStorage<Traits>& storage) const {
    float* const row = storage.acc_o[get_mma_index()] + first_column_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int column = 0; column < kLaneColumns; ++column) {
        row[(4 * get_lane_group() + i) * kLaneColumns + column] = fragments_[column][i];
      }
    }
  }

 private:
  static constexpr int kWaveColumns = Traits::kLatentDim / kWaves;
  static constexpr int kLaneColumns = kWaveColumns / kMmaSize;
  static_assert(Traits::kLatentDim % (2 * kWaves * kMmaSize) == 0);

  struct alignas(2 * kLaneColumns) LaneValues {
    arch::Packed16x2 pairs[kLaneColumns / 2];
  };

  /// Returns `column` of the eight tokens.
  __device__ __forceinline__ static uint4 transpose(const LaneValues (&values)[kChunkColumns],
                                                    int column) {
    const auto get_pair = [&](int token) {
      return arch::interleave(values[token].pairs[column / 2], values[token + 1].pairs[column / 2],
                              column % 2);
    };
    return {get_pair(0), get_pair(2), get_pair(4), get_pair(6)};
  }

  int first_column_;
  arch::Fp32x4 fragments_[kLaneColumns] = {};
};

}  // namespace mixmla::hip::decode_mfma
