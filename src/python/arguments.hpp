// Parses the arguments of a call from Python. It uses only tvm-ffi's stable C ABI, so the library
// loads under older tvm-ffi versions than it was built with.
#pragma once

#include <tvm/ffi/c_api.h>

#include <forward_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "mixmla/mixmla.hpp"

namespace mixmla::python {

/// Consumes the positional arguments in order. `name` is the argument's name in error messages.
class ArgumentParser {
 public:
  explicit ArgumentParser(std::span<const TVMFFIAny> values) : values_(values) {}

  /// Consumes the next argument and returns true if it is None.
  bool skip_none();
  bool is_next_int() const { return peek().type_index == kTVMFFIInt; }

  Tensor parse_tensor(const char* name);
  std::optional<Tensor> parse_optional_tensor(const char* name);
  std::string_view parse_string(const char* name);
  /// Accepts 0 to INT32_MAX.
  int parse_int(const char* name);
  float parse_float(const char* name);
  bool parse_bool(const char* name);

 private:
  const TVMFFIAny& peek() const;
  const TVMFFIAny& pop();

  std::span<const TVMFFIAny> values_;
  std::forward_list<std::string> dtype_names_;  ///< storage for Tensor::other_dtype_name
};

}  // namespace mixmla::python
