// PyTorch's caching allocator, which tvm-ffi exposes during a call, as a memory resource.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstddef>
#include <memory_resource>

#include "mixmla/types.hpp"

namespace mixmla::python {

/// Holds one allocation at a time. PyTorch aligns it to 512 bytes and reuses it in stream order.
class TorchAllocator final : public std::pmr::memory_resource {
 public:
  explicit TorchAllocator(Device device) : device_(device) {}

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  void do_deallocate(void* pointer, std::size_t bytes, std::size_t alignment) override;
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  Device device_;
  TVMFFIObjectHandle tensor_ = nullptr;
};

}  // namespace mixmla::python
