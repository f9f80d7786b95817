// The description of a cache format: element types, byte offsets and scales.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "cuda_released/core/dims.hpp"
#include "cuda_released/core/formats/scale_rules.hpp"
#include "cuda_released/core/numeric_types.hpp"
#include "mixmla/types.hpp"

namespace mixmla::released::core {

enum class ScaleLocation : std::uint8_t {
  none,
  per_tensor,  ///< one scale for the whole cache, at Cache::scale
  row,         ///< block scales inside each row, at ScaleInfo::offset
  separate     ///< block scales outside the rows, at Cache::scale and its strides
};

/// value = element * scale.
struct ScaleInfo {
  ScaleLocation location = ScaleLocation::none;
  DType dtype = DType::fp32;
  ScaleRule rule = ScaleRule::none;
  int block_columns = 0;  ///< adjacent columns that share a block scale; 0 without block scales
  int offset = 0;         ///< ScaleLocation::row: bytes from the row's start to its first scale
};

/// The last columns of a row, where a format stores them unscaled and in a type of their own. They
/// need not be Dims::rope_dim: a model whose RoPE columns are also values has a `rope_dim` of 0.
struct RopePartInfo {
  int columns = 0;
  DType dtype = DType::bf16;
  int offset = 0;  ///< bytes from the row's start
};

/// A row starts with its main part: one `element` for each column that is not in `rope_part`.
struct FormatInfo {
  Format format;
  std::string_view name;
  DType element;
  ScaleInfo scale{};
  RopePartInfo rope_part{};
  std::optional<Dims> fixed_dims{};  ///< the only supported dimensions; empty for all of kDims

  constexpr std::span<const Dims> get_supported_dims() const {
    return fixed_dims ? std::span<const Dims>(&*fixed_dims, 1) : kDims;
  }

  constexpr bool is_quantized() const { return scale.location != ScaleLocation::none; }

  /// Whether the caller passes the scales in a tensor of their own.
  constexpr bool has_scale_tensor() const {
    return scale.location == ScaleLocation::per_tensor || scale.location == ScaleLocation::separate;
  }

  constexpr int count_main_columns(Dims dims) const { return dims.get_width() - rope_part.columns; }

  /// Returns the number of block scales of one row, wherever they are stored.
  constexpr int count_block_scales(Dims dims) const {
    return scale.block_columns == 0 ? 0 : count_main_columns(dims) / scale.block_columns;
  }

  /// Returns the size of one row of Cache::data.
  constexpr int get_row_bytes(Dims dims) const {
    const int inline_scales = scale.location == ScaleLocation::row ? count_block_scales(dims) : 0;
    return std::max({count_bytes(element, count_main_columns(dims)),
                     scale.offset + count_bytes(scale.dtype, inline_scales),
                     rope_part.offset + count_bytes(rope_part.dtype, rope_part.columns)});
  }

  /// Returns the dtype of a new data tensor: `element` if a row is a plain array of them, and
  /// otherwise uint8. An existing tensor may have either.
  constexpr DType get_storage_dtype() const {
    const bool is_plain_array = get_element_bits(element) >= 8 && rope_part.columns == 0 &&
                                scale.location != ScaleLocation::row;
    return is_plain_array ? element : DType::uint8;
  }

  /// Returns the size of the data tensor's last dimension.
  constexpr int count_storage_elements(Dims dims) const {
    return get_row_bytes(dims) / count_bytes(get_storage_dtype(), 1);
  }
};

}  // namespace mixmla::released::core
