// Query loads for any dtype and alignment.
#pragma once

#include <cstdint>

#include "cuda_released/gpu/dequantize.cuh"
#include "cuda_released/gpu/rescale.cuh"

namespace mixmla::released::cuda {

/// Eight query values in their memory format. Loading and conversion are separate, so that other
/// work can hide the load latency.
struct QueryChunk {
  uint4 words;

  /// `row` must be 16-byte aligned.
  __device__ __forceinline__ static QueryChunk load(DType dtype, const std::uint8_t* row,
                                                    int column) {
    __builtin_assume(__isGlobal(row));
    if (dtype != DType::e4m3) return {*reinterpret_cast<const uint4*>(row + 2U * column)};
    const uint2 codes = *reinterpret_cast<const uint2*>(row + column);
    return {{codes.x, codes.y}};
  }

  /// Loads byte by byte, so `row` may have any alignment.
  __device__ __forceinline__ static QueryChunk load_unaligned(DType dtype, const std::uint8_t* row,
                                                              int column) {
    const int value_bytes = dtype == DType::e4m3 ? 1 : 2;
    uint4 words{};
#pragma unroll 1
    for (int i = kChunkColumns * value_bytes - 1; i >= 0; --i) {
      words = {words.x << 8 | row[column * value_bytes + i], __funnelshift_l(words.x, words.y, 8),
               __funnelshift_l(words.y, words.z, 8), __funnelshift_l(words.z, words.w, 8)};
    }
    return {words};
  }

  /// Returns the 16-bit values of columns `low` and `high`, unconverted. Multiplying by one gives
  /// the pair its own register: otherwise the compiler leaves it in the load's destination and
  /// copies it for every MMA.
  template <class Type>
  __device__ __forceinline__ arch::Packed16x2 get_pair(int low, int high) const {
    const arch::Packed16x2 pairs[kChunkPairs] = {words.x, words.y, words.z, words.w};
    if (low % 2 == 0 && high == low + 1) return Type::multiply(pairs[low / 2], Type::pack(1, 1));
    return __byte_perm(pairs[low / 2], pairs[high / 2],
                       0x5410 + low % 2 * 0x22 + high % 2 * 0x2200);
  }

  __device__ __forceinline__ void convert(DType dtype, float* values) const {
    arch::Packed16x2 pairs[kChunkPairs] = {words.x, words.y, words.z, words.w};
    if (dtype == DType::e4m3) {
      const std::uint32_t codes[] = {words.x, words.y};
      E4m3Dequantizer<arch::Fp16>::dequantize(codes, pairs);
    }
#pragma unroll
    for (int i = 0; i < kChunkPairs; ++i) {
      const float2 unpacked =
          dtype == DType::bf16 ? arch::Bf16::unpack(pairs[i]) : arch::Fp16::unpack(pairs[i]);
      values[2 * i] = unpacked.x;
      values[2 * i + 1] = unpacked.y;
    }
  }
};

/// Returns the factor from a dot product of query codes and dequantized values to a base-2 logit.
/// `descale` is OperandTraits::get_descale().
__device__ __forceinline__ float get_logit_scale(const core::DecodeParams& call, float descale) {
  const float q_scale = call.q.scale != nullptr ? *call.q.scale : 1.0F;
  return call.softmax_scale * core::kLog2e * q_scale * descale;
}

}  // namespace mixmla::released::cuda
