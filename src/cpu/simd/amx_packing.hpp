// Packs rows into AMX operands, with AVX-512.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/formats/formats.hpp"
#include "core/macros.hpp"
#include "core/numeric_types.hpp"
#include "cpu/kernels.hpp"
#include "cpu/simd/cache_row.hpp"
#include "cpu/simd/convert.hpp"
#include "cpu/simd/microkernel.hpp"
#include "cpu/simd/vector.hpp"

namespace mixmla::cpu::MIXMLA_ISA {

/// Returns the lanes `indices` of the concatenation of `low` and `high`.
MIXMLA_INLINE Words permute_words(Words low, Words high, Words indices) {
  return Words(_mm512_permutex2var_epi32(__m512i(low), __m512i(indices), __m512i(high)));
}

/// Stores the 16 x 16 matrix whose column i is `get_column(i)`.
template <class GetColumn>
MIXMLA_INLINE void store_transposed(Bf16x2* dst, const GetColumn& get_column) {
  constexpr Words kFirstHalves{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  std::array<Words, kLanes> rows{};
  static_for<kLanes>([&](int i) { rows[i] = get_column(i); });
  // Four perfect shuffles of 256 elements swap the row and column digits of their indices.
  static_for<4>([&](int /*round*/) {
    const std::array<Words, kLanes> previous = rows;
    static_for<kLanes>([&](unsigned i) {
      rows[i] =
          permute_words(previous[i / 2], previous[i / 2 + kLanes / 2], kFirstHalves + i % 2 * 8);
    });
  });
  static_for<kLanes>([&](int i) { store(dst + i * kLanes, rows[i]); });
}

/// The low and the high bf16 byte of each e4m3 magnitude, divided by kConvertDescale.
alignas(kVectorBytes) inline constexpr auto kE4m3Bytes = [] {
  std::array<std::array<std::uint8_t, 128>, 2> bytes{};
  for (unsigned code = 0; code < 128; ++code) {
    const float value = core::E4m3::decode(code);
    const std::uint16_t bits = core::Bf16::encode(
        code == core::E4m3::kNanCode ? value : value / kConvertDescale<core::E4m3>);
    bytes[0][code] = bits & 0xFF;
    bytes[1][code] = bits >> 8;
  }
  return bytes;
}();

/// Every e2m1 value times every e8m0 scale, as bf16, which holds the finite products exactly.
alignas(kVectorBytes) inline constexpr auto kScaledE2m1Values = [] {
  std::array<std::array<std::uint16_t, 16>, 256> values{};
  values[core::E8m0::kNanCode].fill(core::Bf16::kNanCode);
  for (std::size_t scale = 0; scale < core::E8m0::kNanCode; ++scale) {
    for (std::size_t code = 0; code < 8; ++code) {
      const double value = double{core::E2m1::decode(code)} * core::E8m0::decode(scale);
      values[scale][code] =
          core::Bf16::encode(value < 0x1p128 ? static_cast<float>(value) : INFINITY);
      values[scale][code + 8] = values[scale][code] | 0x8000;
    }
  }
  return values;
}();

/// Packs kPanels panels of a row: load_panel's values, as bf16.
template <int kPanels>
class Bf16Packer {
 public:
  using Panels = std::array<Words, kPanels>;

  MIXMLA_INLINE explicit Bf16Packer(const core::Cache& cache) : cache_(cache) {}

  /// Returns whether bf16 has held every value so far exactly.
  MIXMLA_INLINE bool is_exact() const {
    return _mm512_test_epi32_mask(__m512i(packed_bits_), _mm512_set1_epi32(0xFFFF)) == 0;
  }

  MIXMLA_INLINE Words pack_floats(const float* panel) {
    constexpr Shorts kUpperHalves{1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31,
                                  33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    const auto low = load<Words>(panel);
    const auto high = load<Words>(panel + kLanes);
    packed_bits_ |= low | high;
    return Words(_mm512_permutex2var_epi16(__m512i(low), __m512i(kUpperHalves), __m512i(high)));
  }

  template <class Traits>
  MIXMLA_INLINE Panels pack(RowPointers row, std::size_t column) {
    constexpr core::FormatInfo kInfo = Traits::kInfo;
    constexpr bool kHasOneElementType = kInfo.rope_part.columns == 0;
    if constexpr (kHasOneElementType && kInfo.element == DType::bf16 && !kInfo.is_quantized()) {
      return load_bf16(row, column);
    } else if constexpr (kHasOneElementType && kInfo.element == DType::e4m3 &&
                         kInfo.scale.location == core::ScaleLocation::per_tensor) {
      return pack_e4m3(row, column);
    } else if constexpr (kHasOneElementType && kInfo.element == DType::e2m1x2 &&
                         kInfo.scale.dtype == DType::e8m0 &&
                         kInfo.scale.block_columns >= kPanelColumns) {
      return pack_scaled_e2m1<Traits>(row, column);
    } else {
      return pack_through_fp32<Traits>(row, column);
    }
  }

 private:
  template <class Traits>
  MIXMLA_INLINE Panels pack_through_fp32(RowPointers row, std::size_t column) {
    return for_each_panel(column, [&](std::size_t first) {
      std::array<float, kPanelColumns> values;
      load_panel<Traits>(cache_, row, first / kPanelColumns, values.data());
      return pack_floats(values.data());
    });
  }

  MIXMLA_INLINE static Panels load_bf16(RowPointers row, std::size_t column) {
    return for_each_panel(column,
                          [&](std::size_t first) { return load<Words>(row.data + 2 * first); });
  }

  MIXMLA_INLINE static Panels pack_e4m3(RowPointers row, std::size_t column) {
    const __m512i bytes = kPanels == 2 ? load<__m512i>(row.data + column)
                                       : _mm512_zextsi256_si512(load<__m256i>(row.data + column));
    // Unpacking works within 128-bit lanes, so each lane must hold eight codes of each panel.
    const __m512i codes = _mm512_permutexvar_epi64(__m512i{0, 4, 1, 5, 2, 6, 3, 7}, bytes);
    const auto look_up = [&](const std::array<std::uint8_t, 128>& table) {
      return _mm512_permutex2var_epi8(load<__m512i>(&table[0]), codes, load<__m512i>(&table[64]));
    };
    const __m512i lows = look_up(kE4m3Bytes[0]);
    const __m512i highs = look_up(kE4m3Bytes[1]) | (codes & _mm512_set1_epi8(-0x80));
    return for_each_panel(0, [&](std::size_t first) {
      return Words(first == 0 ? _mm512_unpacklo_epi8(lows, highs)
                              : _mm512_unpackhi_epi8(lows, highs));
    });
  }

  template <class Traits>
  MIXMLA_INLINE Panels pack_scaled_e2m1(RowPointers row, std::size_t column) {
    return for_each_panel(column, [&](std::size_t first) {
      const auto bytes = Words(_mm512_cvtepu8_epi32(load<__m128i>(row.data + first / 2)));
      const std::uint8_t scale = get_scale_code<Traits>(cache_, row, first / Traits::kBlockColumns);
      // The permutation reads 5 bits of each index, so the 16-entry table is duplicated.
      const __m512i values = _mm512_broadcast_i64x4(load<__m256i>(&kScaledE2m1Values[scale]));
      return Words(_mm512_permutexvar_epi16(__m512i(bytes | bytes << 12), values));
    });
  }

  template <class PackPanel>
  MIXMLA_INLINE static Panels for_each_panel(std::size_t column, const PackPanel& pack_panel) {
    Panels panels{};
    static_for<kPanels>(
        [&](int panel) { panels[panel] = pack_panel(column + panel * kPanelColumns); });
    return panels;
  }

  core::Cache cache_;
  Words packed_bits_{};
};

}  // namespace mixmla::cpu::MIXMLA_ISA
