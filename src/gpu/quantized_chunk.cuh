// PackedChunk for the 8-bit and 4-bit element types. A new element type adds one specialization.
#pragma once

#include <cstdint>
#include <cstring>

#include "arch/quantize.cuh"
#include "core/numeric_types.hpp"
#include "gpu/chunk.cuh"

namespace mixmla::gpu {

template <>
struct alignas(8) PackedChunk<core::E4m3> {
  std::uint8_t codes[kChunkColumns];

  __device__ __forceinline__ static PackedChunk encode(const Chunk& chunk) {
    PackedChunk result;
#pragma unroll
    for (int i = 0; i < kChunkColumns; i += 2) {
      const std::uint16_t pair = arch::encode_e4m3x2(chunk.values[i], chunk.values[i + 1]);
      memcpy(&result.codes[i], &pair, sizeof pair);
    }
    return result;
  }

  __device__ __forceinline__ Chunk decode() const {
    Chunk result;
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) result.values[i] = core::E4m3::decode(codes[i]);
    return result;
  }
};

template <>
struct PackedChunk<core::E2m1> {
  std::uint32_t nibbles;

  /// Unlike core::E2m1::encode, gives an unspecified code for NaN.
  __device__ __forceinline__ static PackedChunk encode(const Chunk& chunk) {
    std::uint32_t magnitudes = 0;
    std::uint32_t signs = 0;
#pragma unroll
    for (int i = kChunkColumns - 1; i >= 0; --i) {
      magnitudes = 16 * magnitudes + encode_magnitude(chunk.values[i]);
      signs =
          arch::funnel_shift_left(core::float_as_uint(chunk.values[i]), signs, core::E2m1::kBits);
    }
    return {magnitudes | (signs & 0x88888888)};
  }

  __device__ __forceinline__ Chunk decode() const {
    Chunk result;
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) {
      result.values[i] = core::E2m1::decode(nibbles >> i * core::E2m1::kBits);
    }
    return result;
  }

 private:
  /// Returns core::E2m1::encode(abs(value)) in few enough instructions to stay memory-bound. The
  /// code is the minimum of three linear functions of the magnitude, each rounded by adding 2^23.
  __device__ __forceinline__ static std::uint32_t encode_magnitude(float value) {
    constexpr float kRoundingBias = 0x1p23F;
    const float magnitude = fabsf(value);
    const float below_2 = fmaf(magnitude, 2, kRoundingBias);
    const float below_4 = magnitude + (kRoundingBias + 2);
    const float up_to_6 =
        fmaf(arch::saturate(fmaf(magnitude, 0.125F, 0.25F)), 4, kRoundingBias + 3);
    return arch::min3(core::float_as_uint(below_2), core::float_as_uint(below_4),
                      core::float_as_uint(up_to_6)) -
           core::float_as_uint(kRoundingBias);
  }
};

}  // namespace mixmla::gpu
