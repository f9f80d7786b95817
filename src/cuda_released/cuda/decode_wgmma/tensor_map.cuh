// The TMA tensor map for runs of contiguous tokens.
#pragma once

#include <cuda.h>

#include "cuda_released/core/decode.hpp"

namespace mixmla::released::cuda::decode_wgmma {

/// The map's elements are 32-bit words for every format, since a box dimension is at most 256.
inline constexpr int kBoxColumnBytes = 4;

struct BoxShape {
  int columns;
  int tokens;
  bool swizzled;  ///< 128-byte swizzle, as in arch::SwizzledTile
};

/// Coordinates are (column, offset, page), or (column, page, 0) if page_size == 1. Returns false if
/// the call's tokens are seldom contiguous over a box, or if TMA cannot encode the cache's strides.
bool make_tensor_map(const core::DecodeParams& call, BoxShape shape, CUtensorMap& tensor_map);

}  // namespace mixmla::released::cuda::decode_wgmma
