// The vector types of the instruction set being compiled, whose namespace is MIXMLA_ISA.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "core/macros.hpp"
#include "core/math.hpp"
#include "core/numeric_types.hpp"

namespace mixmla::cpu::MIXMLA_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;
#else
inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 16;
#endif

inline constexpr int kVectorBytes = 4 * kLanes;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = std::int32_t __attribute__((vector_size(kVectorBytes)));
using Words = std::uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = std::uint16_t __attribute__((vector_size(kVectorBytes)));

template <class Vector = Floats>
MIXMLA_INLINE Vector load(const void* src) {
  Vector vector{};
  std::memcpy(&vector, src, sizeof vector);
  return vector;
}

/// Not memcpy, which may alias any object and so forces GCC to reload pointers and counts.
MIXMLA_INLINE void store(float* dst, Floats vector) {
  using Unaligned __attribute__((aligned(alignof(float)))) = Floats;
  *reinterpret_cast<Unaligned*>(dst) = vector;
}

MIXMLA_INLINE void store(std::uint32_t* dst, Words vector) {
  using Unaligned __attribute__((aligned(alignof(std::uint32_t)))) = Words;
  *reinterpret_cast<Unaligned*>(dst) = vector;
}

MIXMLA_INLINE Floats splat(float value) { return value - Floats{}; }

/// Broadcasts two adjacent floats.
MIXMLA_INLINE Floats splat_pair(const float* src) {
  using Pairs = std::uint64_t __attribute__((vector_size(kVectorBytes)));
  return Floats(load<std::uint64_t>(src) + Pairs{});
}

/// Returns the sums of adjacent lanes: those of `low`, then those of `high`.
MIXMLA_INLINE Floats add_pairs(Floats low, Floats high) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Floats{low[2 * kLane]..., high[2 * kLane]...} +
           Floats{low[2 * kLane + 1]..., high[2 * kLane + 1]...};
  }(std::make_integer_sequence<int, kLanes / 2>{});
}

/// Returns `a` in lanes where `b` is NaN.
MIXMLA_INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }

/// Returns 2^x for x <= 0, with a relative error of about 2e-7. Propagates NaN, and flushes
/// subnormal results to 0.
MIXMLA_INLINE Floats exp2(Floats x) {
  // Adding this rounds x to an integer, and leaves it in the low bits with the exponent bias added.
  constexpr float kRoundingBias = 0x1.8p23F + core::kFp32Bias;
  const Floats rounded = x + kRoundingBias;
  const auto power = Floats(Words(rounded) << core::kFp32MantissaBits);

  // The Taylor series of e^y for |y| <= ln(2) / 2, in pairs of terms for a short dependency chain.
  const Floats y = (x - (rounded - kRoundingBias)) * core::kLn2;
  const Floats square = y * y;
  Floats series = square * (1.0F / 720) + (y * (1.0F / 120) + 1.0F / 24);
  series = series * square + (y * (1.0F / 6) + 1.0F / 2);
  series = series * square + (y + 1);
  return x < 1.0F - core::kFp32Bias ? Floats{} : series * power;
}

}  // namespace mixmla::cpu::MIXMLA_ISA
