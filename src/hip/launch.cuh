// Host-side plumbing that every kernel launch shares.
#pragma once

#include "gpu/backend.hpp"
#include "hip/arch/launch_kernel.cuh"
#include "hip/runtime.hpp"

namespace mixmla::hip {

// The HIP back end is the vendor-neutral layer in src/gpu plus its own mainloop.
using namespace gpu;

inline constexpr int kMaxDevices = 64;

/// Throws std::runtime_error unless `status` is success. `action` completes "while ...".
void check_status(hipError_t status, const char* action);

struct DeviceInfo {
  int num_sms;  ///< CUs
};

/// Throws if the library has no kernels for the device.
const DeviceInfo& get_device_info(int device);

/// Makes `device` current for a scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_device_ = 0;
};

struct LaunchConfig {
  dim3 blocks;
  int threads;
};

template <auto kKernel, class Params>
void launch(const LaunchConfig& config, DeviceStream stream, Params params) {
  get_device_info(stream.device);  // rejects an unsupported GPU
  const DeviceGuard guard(stream.device);
  check_status(arch::launch_kernel(kKernel, config.blocks, config.threads,
                                   static_cast<hipStream_t>(stream.handle), params),
               "launching a kernel");
}

}  // namespace mixmla::hip

namespace mixmla::gpu {
namespace vendor = hip;
}
