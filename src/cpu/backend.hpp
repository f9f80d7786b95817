// The CPU back end. Arguments, including the contents of indexes and slots, are already validated.
#pragma once

#include <cstddef>

#include "core/cache_ops.hpp"
#include "core/decode.hpp"
#include "core/merge.hpp"

namespace mixmla::cpu {

/// The most KV segments of a call. They may differ in format, page size and index kind.
inline constexpr int kMaxSegments = 2;
static_assert(core::kMaxSegments <= kMaxSegments);

using DecodeParams = core::BasicDecodeParams<kMaxSegments>;

/// Returns the workspace size that `decode` needs. Dereferences no pointer of `call`.
std::size_t get_workspace_bytes(const DecodeParams& call);

/// `workspace` is aligned to 256 bytes and may hold anything.
void decode(const DecodeParams& call, void* workspace);

void append(const core::CacheOpParams& call);
void gather(const core::CacheOpParams& call);

/// Quantizes row i into slot i, after writing the cache's per-tensor scale if it has one.
void quantize(const core::CacheOpParams& call);

void merge(const core::MergeParams& call);

}  // namespace mixmla::cpu
