// The addresses of a cache's rows. core/formats/ describes the bytes of a row.
#pragma once

#include <cstdint>

#include "core/macros.hpp"
#include "cuda_released/core/dims.hpp"
#include "cuda_released/core/math.hpp"
#include "mixmla/types.hpp"

namespace mixmla::released::core {

/// The page and offset of one row, or the reason why there is no row.
struct RowLocation {
  enum class Kind : int {
    row,          ///< `page` and `offset` are in range
    skipped,      ///< slot -1, or a position past the request's length
    out_of_range  ///< the caller's index points outside the cache
  };

  Kind kind = Kind::skipped;
  int page = 0;
  int offset = 0;
};

/// A validated cache. Strides are in bytes; `data` and its strides are multiples of 16.
struct Cache {
  Format format;
  int latent_dim;
  int rope_dim;
  int num_pages;
  int page_size;

  std::uint8_t* data;
  std::int64_t page_stride;
  std::int64_t row_stride;

  /// ScaleLocation::per_tensor: one float. ScaleLocation::separate: the block scales, at any
  /// strides. Otherwise null.
  void* scale;
  std::int64_t scale_page_stride;
  std::int64_t scale_row_stride;
  std::int64_t scale_block_stride;

  constexpr Dims get_dims() const { return {latent_dim, rope_dim}; }
  MIXMLA_INLINE int width() const { return latent_dim + rope_dim; }
  MIXMLA_INLINE std::int64_t num_slots() const { return std::int64_t{num_pages} * page_size; }

  /// A template, so that a 32-bit `slot` needs only a 32-bit division.
  template <class Int>
  MIXMLA_INLINE RowLocation locate_slot(Int slot) const {
    if (slot == -1) return {};
    if (slot < 0 || slot >= num_slots()) return {RowLocation::Kind::out_of_range};
    return {RowLocation::Kind::row, static_cast<int>(slot / page_size),
            static_cast<int>(slot % page_size)};
  }

  MIXMLA_INLINE std::uint8_t* row(RowLocation location) const {
    return data + multiply_stride(page_stride, location.page) +
           multiply_stride(row_stride, location.offset);
  }

  /// Returns the address of the row's first block scale, for ScaleLocation::separate.
  MIXMLA_INLINE std::uint8_t* row_scales(RowLocation location) const {
    return static_cast<std::uint8_t*>(scale) + multiply_stride(scale_page_stride, location.page) +
           multiply_stride(scale_row_stride, location.offset);
  }
};

}  // namespace mixmla::released::core
