// A block's LDS.
#pragma once

#include <cstddef>

#include "arch/types.cuh"

namespace mixmla::arch {

/// Returns uninitialized LDS. It is static, because only device code knows the target's size.
template <class Storage>
__device__ __forceinline__ Storage& get_shared_storage() {
  alignas(Storage) __shared__ std::byte bytes[sizeof(Storage)];
  return *reinterpret_cast<Storage*>(bytes);
}

}  // namespace mixmla::arch
