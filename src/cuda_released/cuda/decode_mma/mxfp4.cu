#include "cuda_released/cuda/decode_mma/kernel.cuh"

namespace mixmla::released::cuda::decode_mma {
template Kernel select_kernel<core::Mxfp4Format>(const core::DecodeParams&, int, int);
}
