// Selects a decode kernel.
#include "core/formats/formats.hpp"
#include "cuda/decode_mma/select.cuh"
#include "cuda/decode_wgmma/select.cuh"
#include "gpu/dispatch.cuh"

namespace mixmla::gpu {

Kernel select_decode_kernel(const core::DecodeParams& call, int device) {
  const int num_rows = count_selection_rows(call);
  return core::visit(call.segments[0].cache.format, [&]<class Format>(Format) {
    const auto kernel = cuda::decode_wgmma::select_kernel<Format>(call, num_rows, device);
    return kernel ? *kernel
                  : cuda::decode_mma::select_kernel<Format>(call, num_rows, device).value();
  });
}

}  // namespace mixmla::gpu
