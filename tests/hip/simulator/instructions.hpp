// The CDNA instructions behind the builtins, written from AMD's ISA guides and without src/core.
#pragma once

#include <cstdint>

namespace simulator {

using Fp32x4 = float __attribute__((vector_size(16)));

void sync_wave();
std::uint64_t ballot(bool predicate);

/// ds_bpermute_b32. An inactive source lane gives 0.
int permute_lanes(int byte_address, int value);

/// v_readfirstlane_b32. Fails unless all lanes pass the same `value`.
int read_uniform(int value);

/// v_perm_b32, for the selectors 0 to 7 and 12 (zero).
inline std::uint32_t permute_bytes(std::uint32_t high, std::uint32_t low, std::uint32_t selectors) {
  const std::uint64_t bytes = std::uint64_t{high} << 32 | low;
  const auto select = [&](int shift) __attribute__((always_inline)) {
    const unsigned selector = selectors >> shift & 0xff;
    return selector == 12 ? 0 : static_cast<std::uint32_t>(bytes >> 8 * selector & 0xff) << shift;
  };
  return select(0) | select(8) | select(16) | select(24);
}

/// The v_cvt_scalef32_pk_* conversions. Only the exponent of `scale` counts.
std::uint32_t convert_fp4_to_bf16(std::uint32_t word, float scale, int byte_index);
std::uint32_t convert_fp8_to_bf16(std::uint32_t word, float scale, bool is_high_half);
std::uint32_t convert_fp8_to_fp16(std::uint32_t word, float scale, bool is_high_half);

enum class OperandType : std::uint8_t { bf16, fp16 };

/// v_mfma_f32_16x16xK, with K = 4 * kLaneElements. `a` and `b` point to the lane's elements.
template <OperandType kType, int kLaneElements>
Fp32x4 multiply_matrices(const void* a, const void* b, Fp32x4 c);

template <class Vector>
Fp32x4 multiply_bf16(const Vector& a, const Vector& b, Fp32x4 c) {
  return multiply_matrices<OperandType::bf16, sizeof a / 2>(&a, &b, c);
}

template <class Vector>
Fp32x4 multiply_fp16(const Vector& a, const Vector& b, Fp32x4 c) {
  return multiply_matrices<OperandType::fp16, sizeof a / 2>(&a, &b, c);
}

}  // namespace simulator
