// The validated arguments of merge, as the back ends receive them.
#pragma once

#include <cstdint>

#include "cuda_released/core/decode.hpp"
#include "cuda_released/core/softmax_state.hpp"
#include "mixmla/types.hpp"

namespace mixmla::released::core {

/// Combines normalized results over disjoint sets of tokens. A part whose lse is -inf is not read.
struct MergeParams {
  DType dtype;  ///< of the parts and of `out`: bf16, fp16 or fp32
  int parts;
  int tokens;
  int heads;
  int columns;  ///< a multiple of 8

  HeadRows outs;             ///< part 0; aligned to 16 bytes
  std::int64_t outs_stride;  ///< bytes from one part to the next
  HeadRows lses;             ///< part 0; one float per row
  std::int64_t lses_stride;
  const float* sinks;  ///< [heads], or null

  HeadRows out;  ///< aligned to 16 bytes
  float* lse;    ///< contiguous [tokens, heads], or null
};

}  // namespace mixmla::released::core
