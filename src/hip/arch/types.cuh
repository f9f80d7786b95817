// The HIP runtime's header, and the CUDA types and qualifiers that src/gpu uses.
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>

#ifndef __grid_constant__
#define __grid_constant__  // NOLINT(bugprone-reserved-identifier): kernel arguments are never
                           // copied
#endif

namespace mixmla {

// These hide HIP's vector classes, which are not aggregates.

struct alignas(8) uint2 {
  std::uint32_t x, y;
};

struct alignas(16) uint4 {
  std::uint32_t x, y, z, w;
};

struct alignas(8) float2 {
  float x, y;
};

}  // namespace mixmla
