// Hardware limits that size the vendor-neutral code in src/gpu.
#pragma once

#include "arch/types.cuh"  // src/gpu uses them without an include, as CUDA code may

namespace mixmla::arch {

/// The most blocks of a decode kernel, and so the most splits in one combine: an MI300X's CUs.
inline constexpr int kMaxBlocks = 304;

/// The most query rows of a decode kernel's block.
inline constexpr int kMaxBlockRows = 16;

inline constexpr int kCacheLineBytes = 128;

/// The LDS of one block. Host code must not depend on it.
#ifdef __gfx950__
inline constexpr int kSharedBytes = 160 * 1024;
#else
inline constexpr int kSharedBytes = 64 * 1024;
#endif

}  // namespace mixmla::arch
