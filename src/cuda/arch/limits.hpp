// Hardware limits that size the vendor-neutral code in src/gpu.
#pragma once

namespace mixmla::arch {

/// The most blocks of a decode kernel, and so the most splits in one combine.
inline constexpr int kMaxBlocks = 160;

/// The most query rows of a decode kernel's block.
inline constexpr int kMaxBlockRows = 64;

inline constexpr int kCacheLineBytes = 128;

}  // namespace mixmla::arch
