// Validation of tensor arguments.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <format>
#include <initializer_list>
#include <memory_resource>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "api/backends.hpp"
#include "api/errors.hpp"
#include "core/decode.hpp"
#include "mixmla/tensor.hpp"

namespace mixmla::api {

/// The back ends load and store rows in vectors of this many bytes.
inline constexpr int kRowAlignment = 16;

constexpr int element_bytes(DType dtype) {
  if (dtype == DType::bf16 || dtype == DType::fp16) return 2;
  if (dtype == DType::fp32 || dtype == DType::int32) return 4;
  return dtype == DType::int64 ? 8 : 1;
}

/// One dimension of an expected shape: a fixed size, or the name of an unconstrained one.
struct Dim {
  Dim(std::int64_t size) : size(size) {}
  Dim(const char* name) : name(name) {}

  std::string to_string() const { return name != nullptr ? name : std::to_string(size); }

  std::int64_t size = 0;
  const char* name = nullptr;
};

/// A tensor and its argument name. The checks chain, and throw an error that ends in
/// `message_suffix`.
class TensorArg {
 public:
  TensorArg(const char* name, const Tensor& tensor, bool is_output)
      : name_(name), tensor_(&tensor), is_output_(is_output) {}

  const TensorArg& check_dtype(std::initializer_list<DType> allowed,
                               const char* message_suffix = "") const;
  const TensorArg& check_shape(std::initializer_list<Dim> expected,
                               const char* message_suffix = "") const;
  /// The last dimension has stride 1.
  const TensorArg& check_contiguous_rows() const;
  const TensorArg& check_contiguous() const;
  /// Every row starts at a multiple of `bytes`.
  const TensorArg& check_aligned(int bytes) const;
  /// No two elements have the same address.
  const TensorArg& check_no_self_overlap() const;
  const TensorArg& check_no_overlap(const TensorArg& other) const;

  /// Returns the data of a contiguous int32 vector.
  const std::int32_t* validate_int32_vector(Dim size, const char* message_suffix = "") const;
  /// Returns the data of a one-element fp32 tensor of any rank.
  float* validate_fp32_scalar() const;

  template <class... Values>
  [[noreturn]] void throw_shape_error(std::format_string<Values...> expected,
                                      Values... values) const {
    throw_invalid_argument(name_, "shape {}, expected {}", truncate_to_rank(tensor_->shape),
                           std::format(expected, std::move(values)...));
  }

  const char* name() const { return name_; }
  const Tensor* operator->() const { return tensor_; }
  std::int64_t size(int dim) const { return tensor_->shape[dim]; }
  std::int64_t columns() const { return size(tensor_->rank - 1); }
  bool empty() const;

  /// Returns `fallback` for a dimension of size 1, whose stride is arbitrary.
  std::int64_t stride_bytes(int dim, std::int64_t fallback = 0) const {
    return size(dim) > 1 ? tensor_->strides[dim] * element_bytes(tensor_->dtype) : fallback;
  }

  template <class Element = std::uint8_t>
  Element* data() const {
    return static_cast<Element*>(tensor_->data);
  }

  /// The [tokens, heads, ...] array that starts at dimension `token_dim`.
  core::HeadRows get_head_rows(int token_dim = 0) const {
    return {data(), stride_bytes(token_dim), stride_bytes(token_dim + 1)};
  }

 private:
  friend class TensorArgList;

  std::span<const std::int64_t> truncate_to_rank(std::span<const std::int64_t> extents) const {
    return extents.first(tensor_->rank);
  }
  [[noreturn]] void throw_stride_error(const char* expected) const;
  std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(tensor_->data); }
  std::int64_t get_span_bytes(std::int64_t period) const;
  bool is_interleaved_with(const TensorArg& other) const;

  const char* name_;
  const Tensor* tensor_;
  bool is_output_;
  std::uintptr_t end_ = 0;  ///< the address after its last byte; 0 when it is empty
};

/// The tensors of one call. All are on the device of the first, and no output overlaps another.
class TensorArgList {
 public:
  TensorArgList() { args_.reserve(kInlineCapacity); }

  TensorArg add_input(const char* name, const Tensor& tensor) { return add(name, tensor, false); }
  TensorArg add_output(const char* name, const Tensor& tensor) { return add(name, tensor, true); }
  TensorArg add(const char* name, const Tensor& tensor, bool is_output);

  Device device() const { return args_[0]->device; }
  const Backend& backend() const { return *backend_; }

  /// Call it last, so that dtype and shape errors take precedence.
  void check_overlaps() const;

 private:
  /// Tensors beyond this count move the list to the heap.
  static constexpr int kInlineCapacity = 32;

  alignas(TensorArg) std::array<std::byte, kInlineCapacity * sizeof(TensorArg)> inline_storage_;
  std::pmr::monotonic_buffer_resource resource_{inline_storage_.data(), inline_storage_.size()};
  std::pmr::vector<TensorArg> args_{&resource_};
  const Backend* backend_ = nullptr;
};

}  // namespace mixmla::api
