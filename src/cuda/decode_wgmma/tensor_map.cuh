// The tensor map through which runs of adjacent tokens are copied.
#pragma once

#include <cuda.h>

#include "core/decode.hpp"

namespace mixmla::cuda::decode_wgmma {

/// The map's columns are 32-bit words, whatever the format, since a box has at most 256 of them.
inline constexpr int kBoxColumnBytes = 4;

struct BoxShape {
  int columns;
  int tokens;
  bool swizzled;  ///< as ptx::Slab is
};

/// Coordinates are (column, offset, page), or (column, page, 0) at page size 1. Returns false if
/// the call's tokens will seldom fill a box, or if a tensor map cannot hold the cache's strides.
bool make_tensor_map(const core::DecodeParams& call, BoxShape shape, CUtensorMap& tensor_map);

}  // namespace mixmla::cuda::decode_wgmma
