// Selects a decode kernel.
#include "core/formats/formats.hpp"
#include "hip/decode_mfma/select.cuh"

namespace mixmla::gpu {

Kernel select_decode_kernel(const core::DecodeParams& call, int /*device*/) {
  return core::visit(call.segments[0].cache.format, [&]<class Format>(Format) {
    return hip::decode_mfma::select_kernel<Format>(call).value();
  });
}

}  // namespace mixmla::gpu
