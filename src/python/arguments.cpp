#include "python/arguments.hpp"

#include <cstdint>
#include <format>
#include <ranges>
#include <stdexcept>
#include <utility>

#include "python/dlpack.hpp"

namespace mixmla::python {
namespace {

std::optional<std::string_view> get_string(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFIRawStr) return value.v_c_str;
  if (value.type_index == kTVMFFISmallStr) {
    return std::string_view(value.v_bytes, value.small_str_len);
  }
  if (value.type_index != kTVMFFIStr) return std::nullopt;
  const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(value.v_obj);
  return std::string_view(bytes->data, bytes->size);
}

std::string describe_dtype(DLDataType dtype) {
  TVMFFIAny text{};
  TVMFFIDataTypeToString(&dtype, &text);
  std::string name(get_string(text).value_or("other"));
  if (text.type_index == kTVMFFIStr) TVMFFIObjectDecRef(text.v_obj);
  return name;
}

const char* describe_type(const TVMFFIAny& value) {
  switch (value.type_index) {
    case kTVMFFINone:
      return "None";
    case kTVMFFIBool:
      return "a bool";
    case kTVMFFIInt:
      return "an int";
    case kTVMFFIFloat:
      return "a float";
    case kTVMFFITensor:
      return "a tensor";
    case kTVMFFIArray:
      return "a list or tuple";
    default:
      return get_string(value) ? "a str" : "an object of another type";
  }
}

[[noreturn]] void throw_type_error(const char* name, const TVMFFIAny& value, const char* expected) {
  throw TypeError(std::format("{}: got {}, expected {}", name, describe_type(value), expected));
}

[[noreturn]] void throw_range_error(const char* name, std::int64_t value, const char* unit,
                                    int max) {
  throw std::invalid_argument(
      std::format("{}: got {}{}, expected 0 to {}", name, value, unit, max));
}

[[noreturn]] void throw_device_error(const char* name, DLDevice device) {
  throw std::invalid_argument(
      std::format("{}: got DLPack device type {}, expected one of {}", name,
                  std::to_underlying(device.device_type),
                  std::views::transform(
                      kDeviceTypes, [](DLDeviceType type) { return std::to_underlying(type); })));
}

}  // namespace

const TVMFFIAny& ArgumentParser::peek() const {
  if (values_.empty())
    throw std::logic_error(
        "mixmla's Python package and its compiled library have different versions");
  return values_.front();
}

const TVMFFIAny& ArgumentParser::pop() {
  const TVMFFIAny& value = peek();
  values_ = values_.subspan(1);
  return value;
}

bool ArgumentParser::skip_none() {
  const bool is_none = peek().type_index == kTVMFFINone;
  if (is_none) pop();
  return is_none;
}

Tensor ArgumentParser::parse_tensor(const char* name) {
  const TVMFFIAny& value = pop();
  if (value.type_index != kTVMFFITensor) throw_type_error(name, value, "a tensor");
  const DLTensor& source = *TVMFFITensorGetDLTensorPtr(value.v_obj);
  const std::optional<Device> device = from_dlpack(source.device);
  if (!device) throw_device_error(name, source.device);
  if (source.ndim > Tensor::kMaxRank) {
    throw_range_error(name, source.ndim, " dimensions", Tensor::kMaxRank);
  }
  Tensor tensor{.data = get_data_pointer(source),
                .dtype = from_dlpack(source.dtype),
                .device = *device,
                .rank = source.ndim};
  for (int dim = 0; dim < tensor.rank; ++dim) {
    tensor.shape[dim] = source.shape[dim];
    tensor.strides[dim] = source.strides[dim];
  }
  if (tensor.dtype == DType::other) {
    tensor.other_dtype_name = dtype_names_.emplace_front(describe_dtype(source.dtype)).c_str();
  }
  return tensor;
}

std::optional<Tensor> ArgumentParser::parse_optional_tensor(const char* name) {
  if (skip_none()) return std::nullopt;
  return parse_tensor(name);
}

std::string_view ArgumentParser::parse_string(const char* name) {
  const TVMFFIAny& value = pop();
  const std::optional<std::string_view> text = get_string(value);
  if (!text) throw_type_error(name, value, "a str");
  return *text;
}

int ArgumentParser::parse_int(const char* name) {
  const TVMFFIAny& value = pop();
  if (value.type_index != kTVMFFIInt) throw_type_error(name, value, "an int");
  if (value.v_int64 < 0 || value.v_int64 > INT32_MAX) {
    throw_range_error(name, value.v_int64, "", INT32_MAX);
  }
  return static_cast<int>(value.v_int64);
}

float ArgumentParser::parse_float(const char* name) {
  const TVMFFIAny& value = pop();
  if (value.type_index == kTVMFFIInt) return static_cast<float>(value.v_int64);
  if (value.type_index != kTVMFFIFloat) throw_type_error(name, value, "a float");
  return static_cast<float>(value.v_float64);
}

bool ArgumentParser::parse_bool(const char* name) {
  const TVMFFIAny& value = pop();
  if (value.type_index != kTVMFFIBool && value.type_index != kTVMFFIInt) {
    throw_type_error(name, value, "a bool");
  }
  return value.v_int64 != 0;
}

}  // namespace mixmla::python
