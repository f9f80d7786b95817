#include <algorithm>
#include <array>
#include <format>
#include <string>
#include <string_view>
#include <utility>

#include "api/errors.hpp"
#include "mixmla/mixmla.hpp"

namespace mixmla {
namespace {

/// Indexed by DType.
constexpr auto kDTypeNames = std::to_array<std::string_view>(
    {"bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2",
     "uint8", "int32", "int64", "other"});

}  // namespace

std::string_view get_dtype_name(DType dtype) { return kDTypeNames.at(std::to_underlying(dtype)); }

Tensor Tensor::strided(const void* data, DType dtype, Extents shape, Extents strides,
                       Device device) {
  const int rank = api::check_range("shape", std::ssize(shape), " dimensions", 0, kMaxRank);
  if (strides.size() != shape.size()) {
    api::throw_invalid_argument("strides", "{} strides, expected {}, one per dimension",
                                strides.size(), rank);
  }
  Tensor tensor{.data = const_cast<void*>(data), .dtype = dtype, .device = device, .rank = rank};
  std::ranges::copy(shape, tensor.shape.begin());
  std::ranges::copy(strides, tensor.strides.begin());
  return tensor;
}

Tensor Tensor::dense(const void* data, DType dtype, Extents shape, Device device) {
  Tensor tensor = strided(data, dtype, shape, shape, device);
  std::int64_t stride = 1;
  for (int dim = tensor.rank - 1; dim >= 0; --dim) {
    tensor.strides[dim] = stride;
    stride *= tensor.shape[dim];
  }
  return tensor;
}

}  // namespace mixmla
