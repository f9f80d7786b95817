// Converts a panel of 32 codes to scaled floats. The loops over core/numeric_types.hpp define the
// results; the x86 overloads compute the same ones in fewer instructions.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/dims.hpp"
#include "core/macros.hpp"
#include "core/numeric_types.hpp"
#include "cpu/simd/vector.hpp"

namespace mixmla::cpu::MIXMLA_ISA {

/// Columns converted at a time.
inline constexpr int kPanelColumns = 32;
static_assert(std::ranges::all_of(core::kDims, [](core::Dims dims) {
  return dims.latent_dim % kPanelColumns == 0 && dims.rope_dim % kPanelColumns == 0;
}));

/// The scales of a panel's kNumScales equal blocks.
template <int kNumScales>
struct PanelScales {
  static_assert(kPanelColumns / kNumScales % kLanes == 0, "the lanes of a vector share a scale");

  std::array<float, kNumScales> values;

  MIXMLA_INLINE float operator[](std::int64_t column) const {
    return values[kNumScales == 1 ? 0 : column * kNumScales / kPanelColumns];
  }
};

inline constexpr PanelScales<1> kUnitScale{1};

/// With a scale of 1 / kConvertDescale, `convert` needs no multiplication. An e4m3 code that is
/// shifted below the top exponent bit of an fp16 reads as its value / 256, subnormals included.
template <class Codec>
inline constexpr float kConvertDescale = std::is_same_v<Codec, core::E4m3> ? 256 : 1;

/// A lookup table of the values of the codes [0, kNumCodes).
template <class Codec, int kNumCodes>
inline constexpr auto kCodeValues = [] {
  std::array<float, kNumCodes> values{};
  for (int code = 0; code < kNumCodes; ++code) values[code] = Codec::decode(code);
  return values;
}();

template <class Codec, int kNumScales>
MIXMLA_INLINE void convert(Codec /*type*/, const std::uint8_t* __restrict codes,
                           PanelScales<kNumScales> scales, float* __restrict dst) {
  const auto* typed = reinterpret_cast<const typename Codec::Code*>(codes);
#pragma GCC unroll 1  // or GCC unrolls the loop before it can vectorize it
  for (int i = 0; i < kPanelColumns; ++i) dst[i] = Codec::decode(typed[i]) * scales[i];
}

#ifndef __AVX2__

template <int kNumScales>
MIXMLA_INLINE void convert(core::E2m1 /*type*/, const std::uint8_t* __restrict codes,
                           PanelScales<kNumScales> scales, float* __restrict dst) {
#pragma GCC unroll 1
  for (std::int64_t i = 0; i < kPanelColumns / 2; ++i) {
    dst[2 * i] = core::E2m1::decode(codes[i]) * scales[2 * i];
    dst[2 * i + 1] = core::E2m1::decode(codes[i] >> core::E2m1::kBits) * scales[2 * i];
  }
}

#else

// A HalfRegister holds as many 16-bit values as there are lanes.
#ifdef __AVX512F__
using HalfRegister = __m256i;
MIXMLA_INLINE Floats convert_bf16(__m256i shorts) {
  return Floats(Words(_mm512_cvtepu16_epi32(shorts)) << 16);
}
MIXMLA_INLINE Shorts sign_extend(__m256i bytes) { return Shorts(_mm512_cvtepi8_epi16(bytes)); }
MIXMLA_INLINE Floats convert_fp16(__m256i shorts) { return _mm512_cvtph_ps(shorts); }
MIXMLA_INLINE __m256i get_low_half(Shorts shorts) {
  return _mm512_castsi512_si256(__m512i(shorts));
}
MIXMLA_INLINE __m256i get_high_half(Shorts shorts) {
  return _mm512_extracti64x4_epi64(__m512i(shorts), 1);
}
#else
using HalfRegister = __m128i;
MIXMLA_INLINE Floats convert_bf16(__m128i shorts) {
  // The broadcast folds into the load, so this is one instruction. An index of 0xFF selects zero.
  const Words indices = (Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x0202 + 0x0100) << 16 | 0xFFFF;
  return Floats(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(shorts), __m256i(indices)));
}
MIXMLA_INLINE Shorts sign_extend(__m128i bytes) { return Shorts(_mm256_cvtepi8_epi16(bytes)); }
MIXMLA_INLINE Floats convert_fp16(__m128i shorts) { return _mm256_cvtph_ps(shorts); }
MIXMLA_INLINE __m128i get_low_half(Shorts shorts) {
  return _mm256_castsi256_si128(__m256i(shorts));
}
MIXMLA_INLINE __m128i get_high_half(Shorts shorts) {
  return _mm256_extracti128_si256(__m256i(shorts), 1);
}
#endif

template <int kNumScales>
MIXMLA_INLINE void convert(core::Bf16 /*type*/, const std::uint8_t* codes,
                           PanelScales<kNumScales> scales, float* dst) {
  for (std::int64_t i = 0; i < kPanelColumns; i += kLanes) {
    store(dst + i, convert_bf16(load<HalfRegister>(codes + 2 * i)) * scales[i]);
  }
}

template <int kNumScales>
MIXMLA_INLINE void convert(core::Fp16 /*type*/, const std::uint8_t* codes,
                           PanelScales<kNumScales> scales, float* dst) {
  for (std::int64_t i = 0; i < kPanelColumns; i += kLanes) {
    store(dst + i, convert_fp16(load<HalfRegister>(codes + 2 * i)) * scales[i]);
  }
}

template <int kNumScales>
MIXMLA_INLINE void convert(core::E4m3 /*type*/, const std::uint8_t* codes,
                           PanelScales<kNumScales> scales, float* dst) {
  constexpr float kDescale = kConvertDescale<core::E4m3>;
  for (int i = 0; i < kPanelColumns; i += 2 * kLanes) {
    // The top exponent bit holds a copy of the sign. Adding one code step flips that bit only for
    // NaN, so the XOR sets it for NaN and clears it for every other code.
    const Shorts shifted = sign_extend(load<HalfRegister>(codes + i)) << 7;
    const Shorts halves = shifted ^ ((shifted + 0x80) & 0x4000);
    store(dst + i, convert_fp16(get_low_half(halves)) * (kDescale * scales[i]));
    store(dst + i + kLanes, convert_fp16(get_high_half(halves)) * (kDescale * scales[i + kLanes]));
  }
}

#ifdef __AVX512F__

/// All 16 scaled values fit one register, and a permutation reads only the low nibble of an index.
template <int kNumScales>
MIXMLA_INLINE void convert(core::E2m1 /*type*/, const std::uint8_t* codes,
                           PanelScales<kNumScales> scales, float* dst) {
  constexpr auto kValues = std::bit_cast<Floats>(kCodeValues<core::E2m1, 16>);
  const Words shifts{0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
  const Ints word_indices{0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
  const __m512i words = _mm512_zextsi128_si512(load<__m128i>(codes));
  for (int i = 0; i < kPanelColumns; i += kLanes) {
    const auto lane_words = Words(_mm512_permutexvar_epi32(__m512i(word_indices + i / 8), words));
    store(dst + i, _mm512_permutexvar_ps(__m512i(lane_words >> shifts), kValues * scales[i]));
  }
}

#else

/// An e2m1 value needs only the high byte of an fp16, so one byte shuffle looks up all 32.
template <int kNumScales>
MIXMLA_INLINE void convert(core::E2m1 /*type*/, const std::uint8_t* codes,
                           PanelScales<kNumScales> scales, float* dst) {
  constexpr auto kHighBytes = [] {
    std::array<std::uint8_t, 16> bytes{};
    for (int code = 0; code < 16; ++code)
      bytes[code] = core::Fp16::encode(core::E2m1::decode(code)) >> 8;
    return bytes;
  }();
  const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(kHighBytes.data()));
  const auto pairs = Shorts(_mm256_cvtepu8_epi16(load<__m128i>(codes)));
  const __m256i high_bytes = _mm256_shuffle_epi8(table, __m256i((pairs | pairs << 4) & 0x0F0F));

  // Unpacking works within 128-bit lanes: these hold columns 0-7 | 16-23 and 8-15 | 24-31.
  const auto first = Shorts(_mm256_unpacklo_epi8(__m256i{}, high_bytes));
  const auto second = Shorts(_mm256_unpackhi_epi8(__m256i{}, high_bytes));
  store(dst, convert_fp16(get_low_half(first)) * scales[0]);
  store(dst + 8, convert_fp16(get_low_half(second)) * scales[8]);
  store(dst + 16, convert_fp16(get_high_half(first)) * scales[16]);
  store(dst + 24, convert_fp16(get_high_half(second)) * scales[24]);
}

#endif
#endif

}  // namespace mixmla::cpu::MIXMLA_ISA
