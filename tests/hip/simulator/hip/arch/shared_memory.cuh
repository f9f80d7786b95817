// Replaces src/hip/arch/shared_memory.cuh: each simulated block has its own LDS.
#pragma once

#include "scheduler.hpp"

namespace mixmla::arch {

template <class Storage>
Storage& get_shared_storage() {
  return *static_cast<Storage*>(simulator::get_shared_memory(sizeof(Storage)));
}

}  // namespace mixmla::arch
