// The non-owning view that describes every tensor argument.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "mixmla/types.hpp"

namespace mixmla {

/// A strided view of memory that the caller owns. Calls write only through their outputs.
struct Tensor {
  static constexpr int kMaxRank = 5;
  using Extents = std::initializer_list<std::int64_t>;

  /// A contiguous row-major tensor.
  static Tensor dense(const void* data, DType dtype, Extents shape, Device device = {});
  static Tensor strided(const void* data, DType dtype, Extents shape, Extents strides,
                        Device device = {});

  void* data = nullptr;
  DType dtype = DType::other;
  Device device{};
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};  ///< in elements
  const char* other_dtype_name = "other";        ///< names DType::other in error messages
};

}  // namespace mixmla
