// Launches append, gather and quantize.
#include <algorithm>
#include <cstdint>

#include "core/cache_ops.hpp"
#include "core/formats/formats.hpp"
#include "gpu/backend.hpp"
#include "gpu/cache_ops.cuh"
#include "launch.cuh"  // from the vendor's directory

namespace mixmla::gpu {
namespace {

using namespace vendor;

template <class Traits, class Codec>
__global__ void __launch_bounds__(kCacheOpThreads)
    append_kernel(const __grid_constant__ core::CacheOpParams params) {
  append_rows<Traits, Codec>(params);
}

template <class Traits, class Codec>
__global__ void __launch_bounds__(kCacheOpThreads)
    gather_kernel(const __grid_constant__ core::CacheOpParams params) {
  gather_rows<Traits, Codec>(params);
}

template <class Traits, class Codec>
__global__ void __launch_bounds__(kCacheOpThreads)
    amax_kernel(const __grid_constant__ core::CacheOpParams params) {
  reduce_tensor_amax<Traits, Codec>(params);
}

template <class Traits>
__global__ void scale_from_amax_kernel(float* scale) {
  convert_amax_to_scale<Traits>(scale);
}

LaunchConfig get_launch_config(const core::CacheOpParams& params) {
  const auto num_blocks = core::ceil_div<std::int64_t>(params.rows.count, kCacheOpBlockRows);
  return {static_cast<unsigned>(num_blocks), kCacheOpThreads};
}

/// Calls `visitor(Traits{}, Codec{})` for the cache and the rows, unless there are no rows.
template <class Visitor>
void visit_types(const core::CacheOpParams& params, Visitor visitor) {
  if (params.rows.count == 0) return;
  core::visit(params.cache.format, [&](auto traits) {
    core::visit_float(params.rows.dtype, [&](auto codec) { visitor(traits, codec); });
  });
}

/// The scale's own four bytes hold the amax between the two kernels, so no workspace is needed.
template <class Traits>
void compute_tensor_scale(const core::CacheOpParams& params, DeviceStream stream) {
  constexpr unsigned kBlocksPerSm = 8;
  const DeviceGuard guard(stream.device);
  auto* const scale = static_cast<float*>(params.cache.scale);
  check_status(cudaMemsetAsync(scale, 0, sizeof *scale, static_cast<cudaStream_t>(stream.handle)),
               "clearing the scale");
  if (params.rows.count > 0) {
    LaunchConfig config = get_launch_config(params);
    config.blocks.x =
        std::min(config.blocks.x, get_device_info(stream.device).num_sms * kBlocksPerSm);
    core::visit_float(params.rows.dtype, [&]<class Codec>(Codec) {
      launch<amax_kernel<Traits, Codec>>(config, stream, params);
    });
  }
  launch<scale_from_amax_kernel<Traits>>({1, 1}, stream, scale);
}

}  // namespace

void append(const core::CacheOpParams& params, DeviceStream stream) {
  visit_types(params, [&]<class Traits, class Codec>(Traits, Codec) {
    launch<append_kernel<Traits, Codec>>(get_launch_config(params), stream, params);
  });
}

void gather(const core::CacheOpParams& params, DeviceStream stream) {
  visit_types(params, [&]<class Traits, class Codec>(Traits, Codec) {
    launch<gather_kernel<Traits, Codec>>(get_launch_config(params), stream, params);
  });
}

void quantize(const core::CacheOpParams& params, DeviceStream stream) {
  core::visit(params.cache.format, [&]<class Traits>(Traits) {
    if constexpr (Traits::kScaleLocation == core::ScaleLocation::per_tensor) {
      compute_tensor_scale<Traits>(params, stream);
    }
  });
  append(params, stream);
}

}  // namespace mixmla::gpu
