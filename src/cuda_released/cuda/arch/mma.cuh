// Warp-level matrix instructions and arithmetic on pairs of 16-bit values.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda/std/bit>

#include <cstdint>

namespace mixmla::released::cuda::arch {

/// Two 16-bit floats in a register, the first in the low half.
using Packed16x2 = std::uint32_t;

/// The operand types of the tensor cores. `mma` is m16n8k16: c += a * b.
struct Bf16 {
  __device__ __forceinline__ static Packed16x2 pack(float low, float high) {
    return ::cuda::std::bit_cast<Packed16x2>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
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
  std::uint32_t result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selectors));
  return result;
}

/// The bits of `a` where `mask` is set, else those of `b`, in one instruction.
__device__ __forceinline__ std::uint32_t select_bits(std::uint32_t mask, std::uint32_t a,
                                                     std::uint32_t b) {
  std::uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(result) : "r"(a), "r"(b), "r"(mask));
  return result;
}

}  // namespace mixmla::released::cuda::arch
