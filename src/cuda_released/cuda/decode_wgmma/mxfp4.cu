#include "cuda_released/cuda/decode_wgmma/launch.cuh"

namespace mixmla::released::cuda::decode_wgmma {
template std::optional<Kernel> select_kernel<core::Mxfp4Format>(const core::DecodeParams&, int,
                                                                int);
}
