// Implements gpu/backend.hpp with the released kernels, by converting to their parameter types.
#include <bit>

#include "cuda_released/cuda/backend.hpp"
#include "gpu/backend.hpp"

namespace mixmla::gpu {
namespace {

released::core::DecodeParams convert_params(const core::DecodeParams& params) {
  const core::Index& source = params.segments[0].index;
  const auto cache = std::bit_cast<released::core::Cache>(params.segments[0].cache);
  const released::core::Index index{.kind = static_cast<released::core::Index::Kind>(source.kind),
                                    .batch = source.batch,
                                    .indptr = source.indptr,
                                    .lengths = source.lengths,
                                    .entries = source.entries,
                                    .entry_stride = source.entry_stride,
                                    .num_entries = source.num_entries};
  return {.q = std::bit_cast<released::core::Query>(params.q),
          .cache = cache,
          .index = index,
          .lookup = {index, cache},
          .mask = std::bit_cast<released::core::Mask>(params.mask),
          .out = std::bit_cast<released::core::Output>(params.out),
          .softmax_scale = params.softmax_scale,
          .batch_invariant = params.batch_invariant};
}

}  // namespace

std::size_t get_partials_bytes(const core::DecodeParams& params, int device) {
  return released::cuda::get_partials_bytes(convert_params(params), device);
}

void decode(const core::DecodeParams& params, Workspace workspace, DeviceStream stream) {
  released::cuda::decode(convert_params(params), workspace, stream);
}

void append(const core::CacheOpParams& params, DeviceStream stream) {
  released::cuda::append(std::bit_cast<released::core::CacheOpParams>(params), stream);
}

void gather(const core::CacheOpParams& params, DeviceStream stream) {
  released::cuda::gather(std::bit_cast<released::core::CacheOpParams>(params), stream);
}

void quantize(const core::CacheOpParams& params, DeviceStream stream) {
  released::cuda::quantize(std::bit_cast<released::core::CacheOpParams>(params), stream);
}

void merge(const core::MergeParams& params, DeviceStream stream) {
  released::cuda::merge(std::bit_cast<released::core::MergeParams>(params), stream);
}

}  // namespace mixmla::gpu
