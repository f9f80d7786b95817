// Loads and stores one cache row as floats, in the layout that the format's traits describe.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/cache.hpp"
#include "core/formats/formats.hpp"
#include "core/macros.hpp"
#include "cpu/simd/convert.hpp"
#include "cpu/simd/microkernel.hpp"

namespace mixmla::cpu::MIXMLA_ISA {

struct RowPointers {
  std::uint8_t* data = nullptr;
  std::uint8_t* scales = nullptr;  ///< Read with ScaleLocation::separate only
};

MIXMLA_INLINE RowPointers get_row_pointers(const core::Cache& cache, core::RowLocation location) {
  return {cache.row(location), cache.row_scales(location)};
}

/// Returns the factor that load_panel omits from every value, for its caller to apply once.
MIXMLA_INLINE float get_descale(const core::Cache& cache) {
  return core::visit(cache.format, [&]<class Traits>(Traits) {
    if constexpr (Traits::kScaleLocation == core::ScaleLocation::per_tensor) {
      static_assert(Traits::kRopePartColumns == 0, "a per-tensor scale applies to every column");
      return kConvertDescale<typename Traits::Element> * *static_cast<const float*>(cache.scale);
    } else {
      return 1.0F;
    }
  });
}

/// An array of `Codec` elements of whole bytes, read and written as floats.
template <class Codec>
class ElementArray {
 public:
  MIXMLA_INLINE explicit ElementArray(std::uint8_t* data)
      : codes_(reinterpret_cast<typename Codec::Code*>(data)) {}

  MIXMLA_INLINE float operator[](int i) const { return Codec::decode(codes_[i]); }
  MIXMLA_INLINE void set(int i, float value) const { codes_[i] = Codec::encode(value); }

 private:
  typename Codec::Code* codes_;
};

/// Returns a reference to the code of one of the row's block scales.
template <class Traits>
MIXMLA_INLINE auto& get_scale_code(const core::Cache& cache, RowPointers row, std::int64_t block) {
  using Code = Traits::Scale::Code;
  if constexpr (Traits::kScaleLocation == core::ScaleLocation::row) {
    return reinterpret_cast<Code*>(row.data + Traits::kScalesOffset)[block];
  } else {
    return *reinterpret_cast<Code*>(row.scales + block * cache.scale_block_stride);
  }
}

/// Adjacent panels that share a block scale, or 1.
template <class Traits>
inline constexpr int kPanelsPerScale = std::max(Traits::kBlockColumns / kPanelColumns, 1);

template <class Traits>
MIXMLA_INLINE std::size_t count_main_panels(const core::Cache& cache) {
  return static_cast<unsigned>(Traits::count_main_columns(cache.width())) / kPanelColumns;
}

/// Returns the factors that load_panel applies to the main part's `panel`.
template <class Traits>
MIXMLA_INLINE auto load_panel_scales(const core::Cache& cache, RowPointers row, std::size_t panel) {
  if constexpr (Traits::kScaleLocation == core::ScaleLocation::none) {
    return kUnitScale;
  } else if constexpr (Traits::kScaleLocation == core::ScaleLocation::per_tensor) {
    return PanelScales<1>{1 / kConvertDescale<typename Traits::Element>};
  } else {
    constexpr int kNumScales = core::ceil_div(kPanelColumns, Traits::kBlockColumns);
    static_assert(kNumScales * Traits::kBlockColumns == kPanelsPerScale<Traits> * kPanelColumns);
    const std::int64_t first_block = panel / kPanelsPerScale<Traits> * kNumScales;
    PanelScales<kNumScales> scales{};
    for (int i = 0; i < kNumScales; ++i) {
      const auto code = get_scale_code<Traits>(cache, row, first_block + i);
      if constexpr (sizeof code == 1) {
        scales.values[i] = kCodeValues<typename Traits::Scale, 256>[code];  // one broadcast load
      } else {
        scales.values[i] = Traits::Scale::decode(code);
      }
    }
    return scales;
  }
}

template <class Traits>
MIXMLA_INLINE void load_main_panel(const core::Cache& cache, RowPointers row, std::size_t panel,
                                   float* dst) {
  convert(typename Traits::Element{}, row.data + panel * Traits::get_column_offset(kPanelColumns),
          load_panel_scales<Traits>(cache, row, panel), dst);
}

/// `panel` counts from the start of the RoPE part.
template <class Traits>
MIXMLA_INLINE void load_rope_panel(RowPointers row, std::size_t panel, float* dst) {
  using Element = Traits::RopeElement;
  static_assert(Traits::kRopePartColumns % kPanelColumns == 0);
  constexpr std::size_t kPanelBytes = kPanelColumns * sizeof(typename Element::Code);
  convert(Element{}, row.data + Traits::kRopeOffset + panel * kPanelBytes, kUnitScale, dst);
}

/// Dequantizes the kPanelColumns columns from `panel` * kPanelColumns, divided by
/// get_descale(cache).
template <class Traits>
MIXMLA_INLINE void load_panel(const core::Cache& cache, RowPointers row, std::size_t panel,
                              float* dst) {
  const std::size_t main_panels = count_main_panels<Traits>(cache);
  if (Traits::kRopePartColumns > 0 && panel >= main_panels) {
    return load_rope_panel<Traits>(row, panel - main_panels, dst);
  }
  load_main_panel<Traits>(cache, row, panel, dst);
}

/// Loads every panel. Not inlined, so that it does not compete with a GEMM for registers.
template <class Traits>
[[gnu::noinline]] void load_row(const core::Cache& cache, RowPointers row, float* __restrict dst) {
  const std::size_t main_panels = count_main_panels<Traits>(cache);
  // A step loads its scale once. With 4 lanes, a step of several panels would spill.
  constexpr int kStepPanels = kLanes > 4 ? kPanelsPerScale<Traits> : 1;
#pragma GCC unroll 2
  for (std::size_t step = 0; step < main_panels / kStepPanels; ++step) {
    static_for<kStepPanels>([&](int i) {
      const std::size_t panel = step * kStepPanels + i;
      load_main_panel<Traits>(cache, row, panel, dst + panel * kPanelColumns);
    });
  }
  for (int panel = 0; panel < Traits::kRopePartColumns / kPanelColumns; ++panel) {
    load_rope_panel<Traits>(row, panel, dst + (main_panels + panel) * kPanelColumns);
  }
}

template <class Traits, class Values>
MIXMLA_INLINE std::uint32_t compute_amax_bits(Values values, int first_column, int num_columns) {
  std::uint32_t amax_bits = 0;
  for (int i = 0; i < num_columns; ++i) {
    amax_bits = std::max(amax_bits, Traits::Rule::get_amax_operand(values[first_column + i]));
  }
  return amax_bits;
}

/// Stores the scale and the codes of one block of the main part.
template <class Traits, class Values>
MIXMLA_INLINE void store_block(const core::Cache& cache, RowPointers row, Values values,
                               int block) {
  using Code = Traits::Element::Code;
  constexpr int kColumns = Traits::kBlockColumns;
  const int first = block * kColumns;
  const auto scale =
      Traits::Rule::compute_scale(compute_amax_bits<Traits>(values, first, kColumns));
  get_scale_code<Traits>(cache, row, block) = scale;

  auto* const dst = reinterpret_cast<Code*>(row.data + Traits::get_column_offset(first));
  if constexpr (Traits::kElementBits == 4) {
    std::array<Code, kColumns> codes{};
    for (int i = 0; i < kColumns; ++i) codes[i] = Traits::quantize(values[first + i], scale);
    for (int i = 0; i < kColumns / 2; ++i) dst[i] = codes[2 * i] | codes[2 * i + 1] << 4;
  } else {
    for (int i = 0; i < kColumns; ++i) dst[i] = Traits::quantize(values[first + i], scale);
  }
}

/// Quantizes `values[column]` for every column. A per-tensor scale is read, not written.
template <class Traits, class Values>
void store_row(const core::Cache& cache, RowPointers row, Values values) {
  const int main_columns = Traits::count_main_columns(cache.width());
  if constexpr (Traits::kBlockColumns > 0) {
    for (int block = 0; block < main_columns / Traits::kBlockColumns; ++block) {
      store_block<Traits>(cache, row, values, block);
    }
  } else {
    static_assert(Traits::kElementBits >= 8, "only store_block packs nibbles");
    auto* const dst = reinterpret_cast<Traits::Element::Code*>(row.data);
    if constexpr (Traits::kScaleLocation == core::ScaleLocation::per_tensor) {
      const float scale = *static_cast<const float*>(cache.scale);
      for (int i = 0; i < main_columns; ++i) dst[i] = Traits::quantize(values[i], scale);
    } else {
      for (int i = 0; i < main_columns; ++i) dst[i] = Traits::Element::encode(values[i]);
    }
  }
  const ElementArray<typename Traits::RopeElement> rope(row.data + Traits::kRopeOffset);
  for (int i = 0; i < Traits::kRopePartColumns; ++i) rope.set(i, values[main_columns + i]);
}

}  // namespace mixmla::cpu::MIXMLA_ISA
