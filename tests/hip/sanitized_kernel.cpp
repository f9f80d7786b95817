// Replaces src/hip/decode.cu with the one kernel that decode_test.cpp runs, to compile it with a
// sanitizer.
#include "hip/decode_mfma/launch.cuh"

namespace mixmla::gpu {

Kernel select_decode_kernel(const core::DecodeParams& call, int /*device*/) {
  using namespace hip::decode_mfma;
  using Mxfp4 = core::FormatTraits<Format::mxfp4>;
  return {make_tile_config<Mxfp4>(call), launch_variant<KernelTraits<Mxfp4, 512, 64>>};
}

}  // namespace mixmla::gpu
