// Host-side plumbing that every kernel launch shares.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <array>
#include <cstddef>

#include "gpu/backend.hpp"
#include "gpu/host/once.hpp"

namespace mixmla::cuda {

// The CUDA back end is the vendor-neutral layer in src/gpu plus its own mainloops.
using namespace gpu;

inline constexpr int kMaxDevices = 64;

/// Throws std::runtime_error unless `status` is success. `action` completes "while ...".
void check_status(cudaError_t status, const char* action);

/// Looks up a driver function at run time, so that the library loads without a driver. It bypasses
/// the CUDA runtime, any call of which may create a context on the thread's current device.
void* get_driver_function(const char* name);

struct DeviceInfo {
  int num_sms;
  int architecture;  ///< of the kernels loaded for the device, as __CUDA_ARCH__ / 10: 80, 90, 120
};

/// Throws if the library has no kernels for the device.
const DeviceInfo& get_device_info(int device);

/// Makes `device` current for a scope. It creates no context on any other device.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUcontext previous_context_ = nullptr;
  decltype(&cuCtxSetCurrent) restore_context_ = nullptr;  ///< null if the device did not change
};

struct LaunchConfig {
  dim3 blocks;
  int threads;
  std::size_t shared_bytes = 0;  ///< dynamic; the same in every launch of a kernel on a device
  int cluster_rows = 1;          ///< blocks of a cluster, along y
};

void launch_kernel(const void* kernel, void** arguments, const LaunchConfig& config,
                   DeviceStream stream);
void set_max_shared_bytes(const void* kernel, std::size_t bytes, int device);

/// On Hopper and later the launch uses PDL, so the kernel must call arch::wait_grid_dependency()
/// before it accesses global memory.
template <auto kKernel, class Params>
void launch(const LaunchConfig& config, DeviceStream stream, Params params) {
  static_assert(std::is_same_v<decltype(kKernel), void (*)(Params)>);
  const void* kernel = reinterpret_cast<const void*>(kKernel);
  if (config.shared_bytes > 0) {
    static std::array<Once, kMaxDevices> is_configured;
    is_configured.at(stream.device).run([&] {
      set_max_shared_bytes(kernel, config.shared_bytes, stream.device);
    });
  }
  void* arguments[] = {&params};
  launch_kernel(kernel, arguments, config, stream);
}

}  // namespace mixmla::cuda

namespace mixmla::gpu {
namespace vendor = cuda;
}
