// Validated calls that move rows into and out of a cache, as the back ends receive them.
#pragma once

#include <cstdint>

#include "core/cache.hpp"
#include "core/macros.hpp"
#include "mixmla/types.hpp"

namespace mixmla::core {

/// Unencoded rows with dense columns, aligned to their element only. Row i starts at
/// (i / group_size) * group_stride + (i % group_size) * row_stride bytes.
struct Rows {
  DType dtype;  ///< bf16, fp16 or fp32
  std::uint8_t* data;
  std::int64_t count;
  std::int64_t group_size;  ///< `count` when one stride describes them all
  std::int64_t group_stride;
  std::int64_t row_stride;

  MIXMLA_INLINE std::uint8_t* row(std::int64_t i) const {
    if (i < group_size) return data + i * row_stride;
    return data + i / group_size * group_stride + i % group_size * row_stride;
  }
};

/// One dense slot number per row.
struct Slots {
  DType dtype;       ///< int32 or int64
  const void* data;  ///< null: row i has slot i

  MIXMLA_INLINE std::int64_t operator[](std::int64_t i) const {
    if (data == nullptr) return i;
    if (dtype == DType::int32) return static_cast<const std::int32_t*>(data)[i];
    return static_cast<const std::int64_t*>(data)[i];
  }
};

/// `append` encodes rows into slots; `gather` decodes slots into rows.
struct CacheOpParams {
  Cache cache;
  Rows rows;
  Slots slots;
};

}  // namespace mixmla::core
