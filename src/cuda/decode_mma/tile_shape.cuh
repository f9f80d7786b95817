// The MMA kernel's warp counts and tile shapes.
#pragma once

#include "arch/warp.cuh"
#include "gpu/combine.cuh"
#include "gpu/decode_kernel.cuh"

namespace mixmla::cuda::decode_mma {

inline constexpr int kMmaWarps = 8;
inline constexpr int kSoftmaxWarps = 4;
inline constexpr int kProducerWarps = 3;
inline constexpr int kSchedulerAndProducerWarps = 1 + kProducerWarps;  // the scheduler comes first
inline constexpr int kWarps = kMmaWarps + kSoftmaxWarps + kSchedulerAndProducerWarps;
static_assert(kMmaWarps == kScanWarps && kMmaWarps == kCombineWarps && kWarps == 2 * kCombineWarps);

// An MMA multiplies an M tile of 16 query rows by an N tile of 8 tokens. A lane holds two tokens of
// rows `lane / 4` and `lane / 4 + 8`; the four lanes that share those rows are a quad.
inline constexpr int kMTileRows = 16;
inline constexpr int kNTileTokens = 8;
inline constexpr int kQuadLanes = 4;
inline constexpr int kQuads = arch::kWarpSize / kQuadLanes;
inline constexpr int kTileTokens = arch::kWarpSize;  // a producer lane looks up one token
inline constexpr int kNTiles = kTileTokens / kNTileTokens;
static_assert(kNTiles == kSoftmaxWarps, "each softmax warp computes one N tile's RoPE scores");

}  // namespace mixmla::cuda::decode_mma
