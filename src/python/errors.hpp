// Errors that tvm-ffi itself reports.
#pragma once

#include <exception>

namespace mixmla::python {

/// tvm-ffi already holds the error to raise in Python.
struct ErrorAlreadySet : std::exception {};

inline void check_ffi_status(int status) {
  if (status != 0) throw ErrorAlreadySet();
}

}  // namespace mixmla::python
