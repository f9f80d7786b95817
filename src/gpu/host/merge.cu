// Launches merge.
#include <cstdint>

#include "core/formats/formats.hpp"
#include "gpu/backend.hpp"
#include "gpu/merge.cuh"
#include "launch.cuh"  // from the vendor's directory

namespace mixmla::gpu {
namespace {

using namespace vendor;

template <class Codec>
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ core::MergeParams params) {
  merge_rows<Codec>(params);
}

}  // namespace

void merge(const core::MergeParams& params, DeviceStream stream) {
  const std::int64_t num_rows = std::int64_t{params.tokens} * params.heads;
  if (num_rows == 0) return;
  const auto num_blocks =
      static_cast<unsigned>(core::ceil_div<std::int64_t>(num_rows, kMergeBlockRows));
  core::visit_float(params.dtype, [&]<class Codec>(Codec) {
    launch<merge_kernel<Codec>>({num_blocks, kMergeThreads}, stream, params);
  });
}

}  // namespace mixmla::gpu
