// Dequantizers convert a chunk of eight cached values to four pairs of MMA operands, exactly.
//
// A dequantizer may pair columns in the cheapest order: a dot product is invariant to it if the
// query is packed the same way. `get_column(pair, half)` returns each value's source column.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>

#include "cuda_released/core/formats/formats.hpp"
#include "cuda_released/cuda/arch/mma.cuh"
#include "cuda_released/gpu/chunk.cuh"

namespace mixmla::released::cuda {

inline constexpr int kChunkPairs = kChunkColumns / 2;

struct IdentityColumnOrder {
  __host__ __device__ static constexpr int get_column(int pair, int half) {
    return 2 * pair + half;
  }
};

template <class Type>
struct HalfDequantizer : IdentityColumnOrder {
  using Operand = Type;
  static constexpr int kChunkWords = 4;

  __device__ __forceinline__ static void dequantize(const std::uint32_t* words,
                                                    arch::Packed16x2* pairs) {
#pragma unroll
    for (int i = 0; i < kChunkPairs; ++i) pairs[i] = words[i];
  }
};

/// Converts the two e4m3 codes in the low (`half` = 0) or high (1) half of `word` to fp16.
__device__ __forceinline__ arch::Packed16x2 convert_e4m3(std::uint32_t word, int half) {
#if __CUDA_ARCH__ >= 890
  std::uint16_t codes[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(codes[0]), "=h"(codes[1]) : "r"(word));  // saves a shift
  return ::cuda::std::bit_cast<arch::Packed16x2>(
      __nv_cvt_fp8x2_to_halfraw2(codes[half], __NV_E4M3));
#else
  // Shifted into fp16's exponent field, a code reads as its value / 2^8, subnormals included.
  const std::uint32_t spread = __byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424);
  const std::uint32_t magnitudes = (spread >> 1) & 0x3f803f80;
  const std::uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;  // only 0x7f carries this far
  return arch::Fp16::multiply((spread & 0x80008000) | magnitudes | nans, 0x5c005c00);
#endif
}

template <class Type>
struct E4m3Dequantizer : IdentityColumnOrder {
  using Operand = Type;
  static constexpr int kChunkWords = 2;

  __device__ __forceinline__ static void dequantize(const std::uint32_t* words,
                                                    arch::Packed16x2* pairs) {
#pragma unroll
    for (int i = 0; i < kChunkPairs; ++i) {
      pairs[i] = convert_e4m3(words[i / 2], i % 2);
      if constexpr (std::is_same_v<Type, arch::Bf16>) {
        const float2 values = arch::Fp16::unpack(pairs[i]);
        pairs[i] = Type::pack(values.x, values.y);
      }
    }
  }
};

/// With its sign in bit 15 and its other bits in 8..6, an e2m1 code reads as a bf16 of its value /
/// 2^126, subnormals included. One multiplication then applies the block's scale.
struct E2m1Dequantizer {
  using Operand = arch::Bf16;
  static constexpr int kChunkWords = 1;

  /// bf16 cannot hold scale * 2^126, so the multiplier is scale * 2^kPrescale, and a dequantized
  /// value must be multiplied by kDescale. Scales from 2^-80 to 2^47 are exact; larger ones give
  /// infinity or NaN.
  static constexpr int kPrescale = 80;
  static constexpr float kDescale = 0x1p46F;

  __host__ __device__ static constexpr int get_column(int pair, int half) {
    return pair + 4 * half;
  }

  __device__ __forceinline__ static std::uint16_t make_multiplier(std::uint32_t e8m0) {
    return min(e8m0 + kPrescale, 255U) << 7;
  }

  /// make_multiplier for the two scales in the low bytes of `e8m0_pair`.
  __device__ __forceinline__ static arch::Packed16x2 make_multiplier_pair(std::uint32_t e8m0_pair) {
    return __viaddmin_u16x2(__byte_perm(e8m0_pair, 0, 0x4140), kPrescale * 0x10001, 0x00ff00ff)
           << 7;
  }

  __device__ __forceinline__ static void dequantize(std::uint32_t word,
                                                    arch::Packed16x2 multipliers,
                                                    arch::Packed16x2* pairs) {
    // One select_bits aligns two nibbles of each half, the second four bits below the first.
    constexpr std::uint32_t kSignMask = 0x88008800;
    constexpr std::uint32_t kValueMask = 0x81c081c0;
    const std::uint32_t low = arch::select_bits(kSignMask, word << 8, word << 2);
    const std::uint32_t high = arch::select_bits(kSignMask, word, word >> 6);
    pairs[0] = Operand::multiply((low << 4) & kValueMask, multipliers);
    pairs[1] = Operand::multiply(low & kValueMask, multipliers);
    pairs[2] = Operand::multiply((high << 4) & kValueMask, multipliers);
    pairs[3] = Operand::multiply(high & kValueMask, multipliers);
  }
};

/// Where a format's scales are applied.
enum class Scaling {
  none,
  tensor,      ///< one per tensor, applied to logits and outputs
  block_e8m0,  ///< powers of two, applied by the dequantizer
  block_fp32   ///< arbitrary, so applied in fp32 to partial scores and to probabilities
};

/// The dequantizers, MMA operand type and scaling mode of a cache format.
template <class LatentDequantizer, Scaling kScalingMode, class RopeDequantizer = LatentDequantizer>
struct OperandTraitsBase {
  using Latent = LatentDequantizer;
  using Rope = RopeDequantizer;
  using Operand = typename Latent::Operand;
  static constexpr Scaling kScaling = kScalingMode;

  /// Returns the factor by which a dequantized value must be multiplied.
  __device__ __forceinline__ static float get_descale(const core::Cache& cache) {
    if constexpr (kScaling == Scaling::tensor) return *static_cast<const float*>(cache.scale);
    return kScaling == Scaling::block_e8m0 ? E2m1Dequantizer::kDescale : 1.0F;
  }
};

template <class Format>
struct OperandTraits;

template <>
struct OperandTraits<core::Bf16Format>
    : OperandTraitsBase<HalfDequantizer<arch::Bf16>, Scaling::none> {};
template <>
struct OperandTraits<core::Fp16Format>
    : OperandTraitsBase<HalfDequantizer<arch::Fp16>, Scaling::none> {};
template <>
struct OperandTraits<core::Fp8Format>
    : OperandTraitsBase<E4m3Dequantizer<arch::Fp16>, Scaling::tensor> {};
template <>
struct OperandTraits<core::Mxfp4Format> : OperandTraitsBase<E2m1Dequantizer, Scaling::block_e8m0> {
};
/// bf16 operands, because probability * scale needs bf16's range.
template <>
struct OperandTraits<core::Fp8BlockFormat>
    : OperandTraitsBase<E4m3Dequantizer<arch::Bf16>, Scaling::block_fp32,
                        HalfDequantizer<arch::Bf16>> {};

}  // namespace mixmla::released::cuda
