// The released kernels use the current host code for launches.
#pragma once

#include "cuda/launch.cuh"
#include "cuda_released/cuda/backend.hpp"

namespace mixmla::released::cuda {

using mixmla::cuda::check_status;
using mixmla::cuda::DeviceGuard;
using mixmla::cuda::get_device_info;
using mixmla::cuda::kMaxDevices;
using mixmla::cuda::launch;
using mixmla::cuda::LaunchConfig;

}  // namespace mixmla::released::cuda
