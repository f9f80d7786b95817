// Dequantizers convert a chunk of eight cached values to four pairs of MMA operands, exactly.
//
// A dequantizer may pair columns in the cheapest order: a dot product is invariant to it if the
// query is packed the same way. `get_column(pair, half)` returns each value's source column.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/mma.cuh"
#include "core/formats/formats.hpp"
#include "gpu/chunk.cuh"

namespace mixmla::gpu {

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

template <class Type>
struct E4m3Dequantizer : IdentityColumnOrder {
  using Operand = Type;
  static constexpr int kChunkWords = 2;

  __device__ __forceinline__ static void dequantize(const std::uint32_t* words,
                                                    arch::Packed16x2* pairs) {
#pragma unroll
    for (int i = 0; i < kChunkPairs; ++i) {
      pairs[i] = arch::convert_e4m3(words[i / 2], i % 2);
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
  /// value must be multiplied by kDescale. That is exact for scales from 2^-80 to 2^47.
  static constexpr int kPrescale = 80;
  static constexpr float kDescale = 0x1p46F;

  __host__ __device__ static constexpr int get_column(int pair, int half) {
    return pair + 4 * half;
  }

  __device__ __forceinline__ static std::uint16_t make_multiplier(std::uint32_t e8m0) {
    return min(e8m0 + kPrescale, 255U) << 7;
  }

  /// make_multiplier for the two scales in the 16-bit halves of `e8m0_pair`.
  __device__ __forceinline__ static arch::Packed16x2 make_multiplier_pair(std::uint32_t e8m0_pair) {
    return arch::add_min_u16x2(e8m0_pair, kPrescale * 0x10001, 0x00ff00ff) << 7;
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

/// The dequantizer from an element codec to an MMA operand type.
template <class Element, class Operand>
struct DequantizerMap;
template <>
struct DequantizerMap<core::Bf16, arch::Bf16> : std::type_identity<HalfDequantizer<arch::Bf16>> {};
template <>
struct DequantizerMap<core::Fp16, arch::Fp16> : std::type_identity<HalfDequantizer<arch::Fp16>> {};
template <class Operand>
struct DequantizerMap<core::E4m3, Operand> : std::type_identity<E4m3Dequantizer<Operand>> {};
template <>
struct DequantizerMap<core::E2m1, arch::Bf16> : std::type_identity<E2m1Dequantizer> {};

/// The scaling mode, MMA operand type and dequantizers that follow from a format's traits.
template <class Format>
struct OperandTraits {
  static constexpr Scaling kScaling = [] {
    if (Format::kScaleLocation == core::ScaleLocation::none) return Scaling::none;
    if (Format::kScaleLocation == core::ScaleLocation::per_tensor) return Scaling::tensor;
    return std::is_same_v<typename Format::Scale, core::E8m0> ? Scaling::block_e8m0
                                                              : Scaling::block_fp32;
  }();

  /// fp16 has more precision, but block scales need bf16's range.
  using Operand = std::conditional_t<(Format::kBlockColumns > 0 ||
                                      std::is_same_v<typename Format::Element, core::Bf16>),
                                     arch::Bf16, arch::Fp16>;

  using Latent = typename DequantizerMap<typename Format::Element, Operand>::type;
  using Rope = typename DequantizerMap<
      std::conditional_t<(Format::kRopePartColumns > 0), typename Format::RopeElement,
                         typename Format::Element>,
      Operand>::type;

  /// Returns the factor by which a dequantized value must be multiplied.
  __device__ __forceinline__ static float get_descale(const core::Cache& cache) {
    if constexpr (kScaling == Scaling::tensor) {
      return *static_cast<const float*>(cache.scale);
    } else if constexpr (kScaling == Scaling::block_e8m0) {
      return Latent::kDescale;
    } else {
      return 1;
    }
  }
};

}  // namespace mixmla::gpu
