#include "cuda_released/cuda/decode_wgmma/launch.cuh"

namespace mixmla::released::cuda::decode_wgmma {
template std::optional<Kernel> select_kernel<core::Fp8Format>(const core::DecodeParams&, int, int);
}
