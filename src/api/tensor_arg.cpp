#include "api/tensor_arg.hpp"

#include <algorithm>
#include <ranges>

#include "mixmla/mixmla.hpp"

namespace mixmla::api {

const TensorArg& TensorArg::check_dtype(std::initializer_list<DType> allowed,
                                        const char* message_suffix) const {
  const DType got = tensor_->dtype;
  if (std::ranges::contains(allowed, got)) return *this;
  const auto expected = std::views::transform(allowed, get_dtype_name);
  throw_invalid_argument<TypeError>(
      name_, "dtype {}, expected {}{}",
      got == DType::other ? tensor_->other_dtype_name : get_dtype_name(got), join_choices(expected),
      message_suffix);
}

const TensorArg& TensorArg::check_shape(std::initializer_list<Dim> expected,
                                        const char* message_suffix) const {
  const auto matches = [](const Dim& dim, std::int64_t size) {
    return dim.name != nullptr || dim.size == size;
  };
  if (!std::ranges::equal(expected, truncate_to_rank(tensor_->shape), matches)) {
    throw_shape_error("{::}{}", std::views::transform(expected, &Dim::to_string), message_suffix);
  }
  return *this;
}

const TensorArg& TensorArg::check_contiguous_rows() const {
  if (!empty() && columns() > 1 && tensor_->strides[tensor_->rank - 1] != 1) {
    throw_stride_error("stride 1 in the last dimension");
  }
  return *this;
}

const TensorArg& TensorArg::check_contiguous() const {
  std::int64_t stride = 1;
  for (int dim = tensor_->rank - 1; dim >= 0 && !empty(); --dim) {
    if (size(dim) > 1 && tensor_->strides[dim] != stride) throw_stride_error("a contiguous tensor");
    stride *= size(dim);
  }
  return *this;
}

const TensorArg& TensorArg::check_aligned(int bytes) const {
  if (empty()) return *this;
  if (address() % bytes != 0) {
    throw_invalid_argument(
        name_, "an address {0} bytes past a multiple of {1}, expected one aligned to {1} bytes",
        address() % bytes, bytes);
  }
  for (int dim = 0; dim + 1 < tensor_->rank; ++dim) {
    if (stride_bytes(dim) % bytes != 0) {
      throw_invalid_argument(
          name_, "a stride of {} bytes in dimension {}, expected rows aligned to {} bytes",
          stride_bytes(dim), dim, bytes);
    }
  }
  return *this;
}

const TensorArg& TensorArg::check_no_self_overlap() const {
  // Each stride must exceed the span of the dimensions with smaller strides.
  const auto& strides = tensor_->strides;
  for (int dim = 0; dim < tensor_->rank && !empty(); ++dim) {
    std::int64_t inner_span = 0;
    for (int inner = 0; inner < tensor_->rank; ++inner) {
      if (inner != dim && size(inner) > 1 && strides[inner] <= strides[dim]) {
        inner_span += (size(inner) - 1) * strides[inner];
      }
    }
    if (size(dim) > 1 && strides[dim] <= inner_span) {
      throw_stride_error("non-overlapping elements in an output");
    }
  }
  return *this;
}

const TensorArg& TensorArg::check_no_overlap(const TensorArg& other) const {
  if (address() < other.end_ && other.address() < end_ && !is_interleaved_with(other) &&
      !other.is_interleaved_with(*this)) {
    throw_invalid_argument(name_, "memory that overlaps {}, expected no overlap for an output",
                           other.name_);
  }
  return *this;
}

const std::int32_t* TensorArg::validate_int32_vector(Dim size, const char* message_suffix) const {
  return check_dtype({DType::int32})
      .check_shape({size}, message_suffix)
      .check_contiguous()
      .data<std::int32_t>();
}

float* TensorArg::validate_fp32_scalar() const {
  check_dtype({DType::fp32});
  for (int dim = 0; dim < tensor_->rank; ++dim) {
    if (size(dim) != 1) throw_shape_error("one element");
  }
  return data<float>();
}

bool TensorArg::empty() const { return end_ == 0; }

void TensorArg::throw_stride_error(const char* expected) const {
  throw_invalid_argument(name_, "strides {} for shape {}, expected {}",
                         truncate_to_rank(tensor_->strides), truncate_to_rank(tensor_->shape),
                         expected);
}

/// Returns the bytes from the first element to the end of the last, with strides modulo `period`.
std::int64_t TensorArg::get_span_bytes(std::int64_t period) const {
  std::int64_t span = element_bytes(tensor_->dtype);
  for (int dim = 0; dim < tensor_->rank; ++dim) {
    span += (size(dim) - 1) * (stride_bytes(dim) % period);
  }
  return span;
}

/// Whether the tensors are disjoint modulo one of this tensor's strides, like two layers of a pool.
bool TensorArg::is_interleaved_with(const TensorArg& other) const {
  const auto distance = static_cast<std::int64_t>(other.address() - address());
  for (int dim = 0; dim < tensor_->rank; ++dim) {
    const std::int64_t period = stride_bytes(dim);
    if (period == 0) continue;
    const std::int64_t phase = (distance % period + period) % period;
    if (get_span_bytes(period) <= phase && phase + other.get_span_bytes(period) <= period)
      return true;
  }
  return false;
}

TensorArg TensorArgList::add(const char* name, const Tensor& tensor, bool is_output) {
  if (args_.empty()) {
    backend_ = &get_backend(name, tensor.device);
  } else if (tensor.device != device()) {
    throw_invalid_argument(name, "device {}, expected {}, the device of {}",
                           to_string(tensor.device), to_string(device()), args_[0].name());
  }
  check_range(name, tensor.rank, " dimensions", 0, Tensor::kMaxRank);

  TensorArg arg(name, tensor, is_output);
  const int bytes = element_bytes(tensor.dtype);
  std::int64_t span = bytes;
  bool is_empty = false;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (arg.size(dim) < 0) arg.throw_shape_error("non-negative sizes");
    if (arg.stride_bytes(dim) < 0) arg.throw_stride_error("non-negative strides");
    span += (arg.size(dim) - 1) * arg.stride_bytes(dim);
    is_empty = is_empty || arg.size(dim) == 0;
  }
  if (!is_empty) {
    if (tensor.data == nullptr)
      throw_invalid_argument(name, "a null pointer, expected the address of its elements");
    arg.end_ = arg.address() + span;
    if ((arg.address() & (bytes - 1)) != 0) arg.check_aligned(bytes);
  }
  return args_.emplace_back(arg);
}

void TensorArgList::check_overlaps() const {
  // Outputs are added last, so the reverse order names the output rather than the input.
  for (const TensorArg& output : args_ | std::views::reverse) {
    if (!output.is_output_) continue;
    output.check_no_self_overlap();
    for (const TensorArg& other : args_) {
      if (&other != &output) output.check_no_overlap(other);
    }
  }
}

}  // namespace mixmla::api
