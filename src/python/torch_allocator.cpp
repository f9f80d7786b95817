#include "python/torch_allocator.hpp"

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "python/dlpack.hpp"
#include "python/errors.hpp"

namespace mixmla::python {

void* TorchAllocator::do_allocate(std::size_t bytes, std::size_t /*alignment*/) {
  auto size = std::max<std::int64_t>(bytes, 1);
  DLTensor prototype{.data = nullptr,
                     .device = to_dlpack(device_),
                     .ndim = 1,
                     .dtype = {kDLUInt, 8, 1},
                     .shape = &size,
                     .strides = nullptr,
                     .byte_offset = 0};
  check_ffi_status(TVMFFIEnvTensorAlloc(&prototype, &tensor_));
  return get_data_pointer(*TVMFFITensorGetDLTensorPtr(tensor_));
}

void TorchAllocator::do_deallocate(void* /*pointer*/, std::size_t /*bytes*/,
                                   std::size_t /*alignment*/) {
  TVMFFIObjectDecRef(std::exchange(tensor_, nullptr));
}

}  // namespace mixmla::python
