// The entry points of the released kernels. gpu/backend.hpp describes them.
#pragma once

#include <cstddef>

#include "cuda_released/core/cache_ops.hpp"
#include "cuda_released/core/decode.hpp"
#include "cuda_released/core/merge.hpp"
#include "gpu/backend.hpp"

namespace mixmla::released::cuda {

using gpu::DeviceStream;
using gpu::kCounterBytes;

/// With batch_invariant the size is monotonic in the tokens, the heads and the index's capacity.
std::size_t get_partials_bytes(const core::DecodeParams& call, int device);

void decode(const core::DecodeParams& call, gpu::Workspace workspace, DeviceStream stream);
void append(const core::CacheOpParams& call, DeviceStream stream);
void gather(const core::CacheOpParams& call, DeviceStream stream);
void quantize(const core::CacheOpParams& call, DeviceStream stream);
void merge(const core::MergeParams& call, DeviceStream stream);

}  // namespace mixmla::released::cuda
