// Warp-level matrix instructions and arithmetic on pairs of 16-bit values.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda/ptx>
#include <cuda/std/bit>

#include <cstdint>

namespace mixmla::arch {

/// Two 16-bit floats in a register, the first in the low half.
using Packed16x2 = std::uint32_t;

/// The operand types of the tensor cores. `mma` is m16n8k16: c += a * b.
struct Bf16 {
  __device__ __forceinline__ static Packed16x2 pack(float low, float high) {
    return ::cuda::std::bit_cast<Packed16x2>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  }
  /// bf16 has fp32's exponent range, so an accumulator overflows before its rounding does.
  __device__ __forceinline__ static Packed16x2 pack_output(float low, float high) {
    return pack(low, high);
  }
  __device__ __forceinline__ static float2 unpack(Packed16x2 pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  /// Returns the elementwise maximum magnitude, with unspecified signs.
  __device__ __forceinline__ static Packed16x2 max_abs(Packed16x2 a, Packed16x2 b) {
    Packed16x2 result = 0;
#if __CUDA_ARCH__ >= 860
    asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
#else
    constexpr Packed16x2 kAbsMask = 0x7fff7fff;
    asm("max.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a & kAbsMask), "r"(b & kAbsMask));
#endif
    return result;
  }
  /// multiply_add and multiply preserve subnormals.
  __device__ __forceinline__ static Packed16x2 multiply_add(Packed16x2 a, Packed16x2 b,
                                                            Packed16x2 c) {
    Packed16x2 result = 0;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
  }
  __device__ __forceinline__ static Packed16x2 multiply(Packed16x2 a, Packed16x2 b) {
    constexpr Packed16x2 kNegativeZeros = 0x80008000;  // sm_80 has fma for bf16 but no mul
    return multiply_add(a, b, kNegativeZeros);
  }
  __device__ __forceinline__ static void mma(float4& c, uint4 a, Packed16x2 b0, Packed16x2 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }
};

struct Fp16 {
  __device__ __forceinline__ static Packed16x2 pack(float low, float high) {
    return ::cuda::std::bit_cast<Packed16x2>(__half2_raw(__floats2half2_rn(low, high)));
  }
  /// Saturates: rounding errors can carry a weighted mean of values up to 65504 beyond it.
  __device__ __forceinline__ static Packed16x2 pack_output(float low, float high) {
    Packed16x2 pair = 0;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  }
  __device__ __forceinline__ static float2 unpack(Packed16x2 pair) {
    return __half22float2(::cuda::std::bit_cast<__half2_raw>(pair));
  }
  __device__ __forceinline__ static Packed16x2 multiply(Packed16x2 a, Packed16x2 b) {
    Packed16x2 product = 0;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
  }
  __device__ __forceinline__ static void mma(float4& c, uint4 a, Packed16x2 b0, Packed16x2 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }
};

/// Converts the two e4m3 codes in the low (`half` = 0) or high (1) half of `word` to fp16.
__device__ __forceinline__ Packed16x2 convert_e4m3(std::uint32_t word, int half) {
#if __CUDA_ARCH__ >= 890
  std::uint16_t codes[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(codes[0]), "=h"(codes[1]) : "r"(word));  // saves a shift
  return ::cuda::std::bit_cast<Packed16x2>(__nv_cvt_fp8x2_to_halfraw2(codes[half], __NV_E4M3));
#else
  // Shifted into fp16's exponent field, a code reads as its value / 2^8, subnormals included.
  const std::uint32_t spread = __byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424);
  const std::uint32_t magnitudes = (spread >> 1) & 0x3f803f80;
  const std::uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;  // only 0x7f carries this far
  return Fp16::multiply((spread & 0x80008000) | magnitudes | nans, 0x5c005c00);
#endif
}

/// Transposes the 8 x 8 matrix of which each lane holds a pair.
__device__ __forceinline__ Packed16x2 transpose(Packed16x2 pair) {
  Packed16x2 result = 0;
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

/// Returns the low (`half` = 0) or high (1) element of `pair` in both halves.
__device__ __forceinline__ Packed16x2 broadcast_half(Packed16x2 pair, int half) {
  return __byte_perm(pair, 0, half == 0 ? 0x1010 : 0x3232);
}

/// __byte_perm without its masking of `selectors`: a selector with bit 3 set replicates the sign
/// bit of its byte.
__device__ __forceinline__ std::uint32_t permute_bytes(std::uint32_t a, std::uint32_t b,
                                                       std::uint32_t selectors) {
  return ::cuda::ptx::prmt(a, b, selectors);
}

/// The bits of `a` where `mask` is set, else those of `b`, in one instruction.
__device__ __forceinline__ std::uint32_t select_bits(std::uint32_t mask, std::uint32_t a,
                                                     std::uint32_t b) {
  std::uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(a), "r"(b), "r"(mask));
  return result;
}

/// Returns min(a + b, limit) in each unsigned 16-bit half.
__device__ __forceinline__ std::uint32_t add_min_u16x2(std::uint32_t a, std::uint32_t b,
                                                       std::uint32_t limit) {
  return __viaddmin_u16x2(a, b, limit);
}

/// Returns max(a + b, limit) in each unsigned 16-bit half. The sum wraps.
__device__ __forceinline__ std::uint32_t add_max_u16x2(std::uint32_t a, std::uint32_t b,
                                                       std::uint32_t limit) {
  return __viaddmax_u16x2(a, b, limit);
}

}  // namespace mixmla::arch
