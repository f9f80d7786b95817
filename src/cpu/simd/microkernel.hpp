// The register-blocked microkernel of the QK and PV GEMMs.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/macros.hpp"
#include "cpu/simd/vector.hpp"

namespace mixmla::cpu::MIXMLA_ISA {

/// Registers for accumulators; the others hold operands.
inline constexpr int kAccumulators = kRegisters * 3 / 4;

/// Covers [first, end) with calls of `body(first, size)`, where `size` is a compile-time constant:
/// kSize as often as it fits, then decreasing powers of two down to kMinSize, which must divide the
/// range.
template <int kSize, int kMinSize = 1, class Body>
MIXMLA_INLINE void for_each_block(int first, int end, const Body& body) {
  for (; first + kSize <= end; first += kSize) body(first, std::integral_constant<int, kSize>{});
  if constexpr (kSize > kMinSize)
    for_each_block<int{std::bit_floor(kSize - 1U)}, kMinSize>(first, end, body);
}

/// Calls `body(i)` for i in [0, kCount), unrolled so that arrays indexed by i stay in registers.
template <int kCount, class Body>
MIXMLA_INLINE void static_for(const Body& body) {
#pragma GCC unroll 32
  for (int i = 0; i < kCount; ++i) body(i);
}

/// A row-major matrix of floats.
struct Matrix {
  float* data;
  std::int64_t stride;

  MIXMLA_INLINE float* at(std::int64_t row, std::int64_t column) const {
    return data + row * stride + column;
  }
};

/// kRows x kVectors accumulators in registers.
template <int kRows, int kVectors>
struct RegisterBlock {
  std::array<std::array<Floats, kVectors>, kRows> acc{};

  /// acc[row][vector] += get_a(row) * get_b(vector)
  template <class GetA, class GetB>
  MIXMLA_INLINE void add_outer_product(const GetA& get_a, const GetB& get_b) {
    std::array<Floats, kVectors> b{};
    static_for<kVectors>([&](int vector) { b[vector] = get_b(vector); });
    static_for<kRows>([&](int row) {
      const Floats a = get_a(row);
      static_for<kVectors>([&](int vector) { acc[row][vector] += a * b[vector]; });
    });
  }
};

}  // namespace mixmla::cpu::MIXMLA_ISA
