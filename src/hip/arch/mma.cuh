// MFMA instructions, and arithmetic on pairs of 16-bit values.
#pragma once

#include <bit>
#include <cstdint>

#include "arch/types.cuh"
#include "core/numeric_types.hpp"

namespace mixmla::arch {

/// Two 16-bit floats in a register, the first in the low half.
using Packed16x2 = std::uint32_t;

using Fp32x4 = float __attribute__((vector_size(16)));
using Fp16x2 = _Float16 __attribute__((vector_size(4)));
using Fp16x4 = _Float16 __attribute__((vector_size(8)));
using Fp16x8 = _Float16 __attribute__((vector_size(16)));
using Bf16x2 = __bf16 __attribute__((vector_size(4)));
using Bf16x8 = __bf16 __attribute__((vector_size(16)));
using Int16x2 = short __attribute__((vector_size(4)));
using Int16x4 = short __attribute__((vector_size(8)));

/// Returns the low (`half` = 0) or high (1) elements of `first` and `second`, as a pair.
__device__ __forceinline__ Packed16x2 interleave(Packed16x2 first, Packed16x2 second, int half) {
  return __builtin_amdgcn_perm(second, first, half == 0 ? 0x05040100 : 0x07060302);
}

/// Conversions that are bit-identical to `Codec`, for values that are stored in memory.
template <class Codec>
struct StoragePacker {
  __device__ __forceinline__ static Packed16x2 pack(float low, float high) {
    return Codec::encode(low) | Packed16x2{Codec::encode(high)} << 16;
  }
  __device__ __forceinline__ static Packed16x2 pack_output(float low, float high) {
    return pack(low, high);
  }
};

// The operand types. `pack_operand` rounds to nearest even, and does not saturate.
//
// `mma` returns c + a * b for 16 x 32 times 32 x 16. Lane l holds row l % 16 of `a` and column
// l % 16 of `b`, both at the same eight indices k, which depend only on l / 16. Element i of its
// result is at row 4 * (l / 16) + i and column l % 16.

struct Bf16 : StoragePacker<core::Bf16> {
  __device__ __forceinline__ static Packed16x2 pack_operand(float low, float high) {
    return std::bit_cast<Packed16x2>(Bf16x2{static_cast<__bf16>(low), static_cast<__bf16>(high)});
  }
  /// Rounds to nearest, in a third of pack_operand's instructions on gfx942. NaN may become 0.
  __device__ __forceinline__ static Packed16x2 pack_finite(float low, float high) {
#ifdef __gfx950__
    return pack_operand(low, high);
#else
    return interleave(core::float_as_uint(low) + 0x8000, core::float_as_uint(high) + 0x8000, 1);
#endif
  }
  /// `low` and `high` must be representable.
  __device__ __forceinline__ static Packed16x2 pack_exact(float low, float high) {
    return interleave(core::float_as_uint(low), core::float_as_uint(high), 1);
  }
  __device__ __forceinline__ static float2 unpack(Packed16x2 pair) {
    return {core::uint_as_float(pair << 16), core::uint_as_float(pair & 0xffff0000)};
  }
  /// Preserves subnormals. The products must be representable.
  __device__ __forceinline__ static Packed16x2 multiply(Packed16x2 a, Packed16x2 b) {
    return pack_exact(unpack(a).x * unpack(b).x, unpack(a).y * unpack(b).y);
  }
  __device__ __forceinline__ static Fp32x4 mma(uint4 a, uint4 b, Fp32x4 c) {
#ifdef __gfx950__
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(std::bit_cast<Bf16x8>(a),
                                                   std::bit_cast<Bf16x8>(b), c, 0, 0, 0);
#else
    const auto multiply_add = [](uint2 a_half, uint2 b_half, Fp32x4 sum) {
      return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
          std::bit_cast<Int16x4>(a_half), std::bit_cast<Int16x4>(b_half), sum, 0, 0, 0);
    };
    return multiply_add({a.z, a.w}, {b.z, b.w}, multiply_add({a.x, a.y}, {b.x, b.y}, c));
#endif
  }
};

struct Fp16 : StoragePacker<core::Fp16> {
  __device__ __forceinline__ static Packed16x2 pack_operand(float low, float high) {
    return std::bit_cast<Packed16x2>(
        Fp16x2{static_cast<_Float16>(low), static_cast<_Float16>(high)});
  }
  __device__ __forceinline__ static float2 unpack(Packed16x2 pair) {
    const auto values = std::bit_cast<Fp16x2>(pair);
    return {static_cast<float>(values[0]), static_cast<float>(values[1])};
  }
  __device__ __forceinline__ static Packed16x2 multiply(Packed16x2 a, Packed16x2 b) {
    return std::bit_cast<Packed16x2>(std::bit_cast<Fp16x2>(a) * std::bit_cast<Fp16x2>(b));
  }
  __device__ __forceinline__ static Fp32x4 mma(uint4 a, uint4 b, Fp32x4 c) {
#ifdef __gfx950__
    return __builtin_amdgcn_mfma_f32_16x16x32_f16(std::bit_cast<Fp16x8>(a),
                                                  std::bit_cast<Fp16x8>(b), c, 0, 0, 0);
#else
    const auto multiply_add = [](uint2 a_half, uint2 b_half, Fp32x4 sum) {
      return __builtin_amdgcn_mfma_f32_16x16x16f16(std::bit_cast<Fp16x4>(a_half),
                                                   std::bit_cast<Fp16x4>(b_half), sum, 0, 0, 0);
    };
    return multiply_add({a.z, a.w}, {b.z, b.w}, multiply_add({a.x, a.y}, {b.x, b.y}, c));
#endif
  }
};

/// Converts the two e4m3 codes in the low (`half` = 0) or high (1) half of `word` to fp16.
__device__ __forceinline__ Packed16x2 convert_e4m3(std::uint32_t word, int half) {
#ifdef __gfx950__
  return std::bit_cast<Packed16x2>(
      half == 0 ? __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(word, 1.0F, false)
                : __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(word, 1.0F, true));
#else
  // gfx942's fp8 instructions are for e4m3fnuz. In the high byte of an int16 that is shifted right
  // by 1, a code reads as an fp16 of its value / 2^8, once the copy of its sign is cleared.
  const auto spread =
      std::bit_cast<Int16x2>(__builtin_amdgcn_perm(0, word, half == 0 ? 0x010c000c : 0x030c020c));
  const std::uint32_t values = std::bit_cast<std::uint32_t>(spread >> 1) & 0xbf80bf80;
  const std::uint32_t nan_bits = (values + 0x00800080) & 0x40004000;  // only from magnitude 0x7f
  return Fp16::multiply(values | nan_bits, 0x5c005c00);
#endif
}

__device__ __forceinline__ Packed16x2 convert_e4m3_to_bf16(std::uint32_t word, int half) {
#ifdef __gfx950__
  return std::bit_cast<Packed16x2>(
      half == 0 ? __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(word, 1.0F, false)
                : __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(word, 1.0F, true));
#else
  const auto [low, high] = Fp16::unpack(convert_e4m3(word, half));
  return Bf16::pack_exact(low, high);
#endif
}

#ifdef __gfx950__
/// Converts the two e2m1 codes in byte kByte of `word` to bf16, times the e8m0 code that is in the
/// exponent field of `scale`.
template <int kByte>
__device__ __forceinline__ Packed16x2 convert_e2m1(std::uint32_t word, float scale) {
  return std::bit_cast<Packed16x2>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, kByte));
}
#endif

/// The bits of `a` where `mask` is set, else those of `b`.
__device__ __forceinline__ std::uint32_t select_bits(std::uint32_t mask, std::uint32_t a,
                                                     std::uint32_t b) {
  return (a & mask) | (b & ~mask);
}

/// Returns min(a + b, limit) in each unsigned 16-bit half. The sums must not overflow.
__device__ __forceinline__ std::uint32_t add_min_u16x2(std::uint32_t a, std::uint32_t b,
                                                       std::uint32_t limit) {
  return min((a + b) & 0xffff, limit & 0xffff) | min((a + b) >> 16, limit >> 16) << 16;
}

}  // namespace mixmla::arch
