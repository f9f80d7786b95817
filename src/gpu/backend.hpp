// The build's GPU back end, CUDA or HIP, declared without their types. Parameters are validated,
// except for the values in index tensors. Every function runs on the given device, restores the
// current device, does not synchronize, and throws std::runtime_error for a runtime error or an
// unsupported GPU.
#pragma once

#include <cstddef>
#include <memory_resource>

#include "core/cache_ops.hpp"
#include "core/decode.hpp"
#include "core/device_stream.hpp"
#include "core/merge.hpp"

namespace mixmla::gpu {

using core::DeviceStream;

inline constexpr int kWorkspaceAlignment = 256;

/// A caller's workspace holds this many bytes of counters, then the partials.
#if MIXMLA_WITH_HIP
inline constexpr std::size_t kCounterBytes = 65536;
#else
inline constexpr std::size_t kCounterBytes = 32768;
#endif

/// The two regions of a workspace, each aligned to kWorkspaceAlignment.
struct Workspace {
  void* counters;  ///< kCounterBytes, zero before and after each kernel
  void* partials;  ///< get_partials_bytes, with any contents
};

/// Dereferences no pointer of `params`. Without batch_invariant the size depends only on the
/// device; with it, also on the heads, in which it is monotonic.
std::size_t get_partials_bytes(const core::DecodeParams& params, int device);

/// kCounterBytes + get_partials_bytes.
std::size_t get_workspace_bytes(const core::DecodeParams& params, int device);

/// Zeroes the counters at the start of `workspace`.
void prepare_workspace(void* workspace, DeviceStream stream);

/// Requires at least one query token, as do the next two functions.
void decode(const core::DecodeParams& params, Workspace workspace, DeviceStream stream);

/// `workspace` has get_workspace_bytes bytes and is prepared.
void decode_with_workspace(const core::DecodeParams& params, void* workspace, DeviceStream stream);

/// Returns any memory from `allocator` as soon as the kernels are launched.
void decode_with_default_workspace(const core::DecodeParams& params,
                                   std::pmr::memory_resource& allocator, DeviceStream stream);

/// Skips a row whose slot is out of range.
void append(const core::CacheOpParams& params, DeviceStream stream);

/// Writes NaN for a slot out of range.
void gather(const core::CacheOpParams& params, DeviceStream stream);

/// Encodes row i into slot i, after computing the per-tensor scale if the format has one.
void quantize(const core::CacheOpParams& params, DeviceStream stream);

void merge(const core::MergeParams& params, DeviceStream stream);

}  // namespace mixmla::gpu
