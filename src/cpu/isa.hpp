// Run-time selection of the instruction set.
#pragma once

#include "cpu/kernels.hpp"

namespace mixmla::cpu {

/// Returns the kernels of the widest instruction set that this CPU supports, or of the one that the
/// environment variable MIXMLA_CPU_ISA names at the first call. Throws std::invalid_argument if
/// this CPU does not support that one.
const Kernels& get_kernels();

}  // namespace mixmla::cpu
