// Creates tensors on the CPU or on a GPU, for tests of the public API.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <vector>

#if MIXMLA_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include "mixmla/mixmla.hpp"

namespace mixmla::testing {

inline bool is_available(Device device) {
  int gpu_count = 0;
#if MIXMLA_WITH_CUDA
  if (cudaGetDeviceCount(&gpu_count) != cudaSuccess) gpu_count = 0;
#endif
  return device.kind == Device::Kind::cpu || device.index < gpu_count;
}

/// Owns the tensors that it makes. Each has an allocation of its exact size, for the sanitizers.
class TensorFactory {
 public:
  explicit TensorFactory(Device device) : device_(device) {}

  template <class Element>
  Tensor make_tensor(DType dtype, Tensor::Extents shape, const std::vector<Element>& values) {
    const std::size_t bytes = values.size() * sizeof(Element);
    void* data = allocations_.emplace_back(allocate(bytes)).get();
    copy_bytes(data, values.data(), bytes);
    return Tensor::dense(data, dtype, shape, device_);
  }

  template <class Element>
  Tensor make_filled(DType dtype, Tensor::Extents shape, Element value) {
    return make_tensor(dtype, shape,
                       std::vector<Element>(count_elements(shape.begin(), shape.end()), value));
  }

  Tensor make_int32(const std::vector<std::int32_t>& values) {
    return make_tensor(DType::int32, {std::ssize(values)}, values);
  }

  /// Waits for the default stream, and returns a dense tensor's elements.
  template <class Element>
  std::vector<Element> copy_to_host(const Tensor& tensor) const {
    std::vector<Element> values(
        count_elements(tensor.shape.data(), tensor.shape.data() + tensor.rank));
    copy_bytes(values.data(), tensor.data, values.size() * sizeof(Element));
    return values;
  }

 private:
  static std::int64_t count_elements(const std::int64_t* begin, const std::int64_t* end) {
    return std::accumulate(begin, end, std::int64_t{1}, std::multiplies());
  }

  std::shared_ptr<void> allocate(std::size_t bytes) const {
#if MIXMLA_WITH_CUDA
    if (device_.kind == Device::Kind::cuda) {
      void* data = nullptr;
      if (cudaMalloc(&data, bytes) != cudaSuccess) throw std::bad_alloc();
      return {data, cudaFree};
    }
#endif
    return {operator new(bytes), [](void* data) { operator delete(data); }};
  }

  void copy_bytes(void* destination, const void* source, std::size_t bytes) const {
#if MIXMLA_WITH_CUDA
    if (device_.kind == Device::Kind::cuda) {
      const cudaError_t status = cudaMemcpy(destination, source, bytes, cudaMemcpyDefault);
      if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
      return;
    }
#endif
    if (bytes > 0) std::memcpy(destination, source, bytes);
  }

  Device device_;
  std::vector<std::shared_ptr<void>> allocations_;
};

}  // namespace mixmla::testing
