#include "hip/launch.cuh"

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>

#include "gpu/host/once.hpp"

namespace mixmla::hip {
namespace {

/// The comma-separated targets of this build.
constexpr std::string_view kBuiltTargets = MIXMLA_HIP_ARCHITECTURES;

DeviceInfo query_device_info(int device) {
  hipDeviceProp_t properties{};
  check_status(hipGetDeviceProperties(&properties, device), "reading the GPU's properties");
  const std::string target_id = properties.gcnArchName;  // such as gfx942:sramecc+:xnack-
  const std::string target = target_id.substr(0, target_id.find(':'));
  const std::string message = "device: got " + std::string(properties.name) + " (" + target + ")";
  if (target != "gfx942" && target != "gfx950") {
    throw std::runtime_error(message + ", expected gfx942 (MI300) or gfx950 (MI350)");
  }
  if (!kBuiltTargets.contains(target)) {
    throw std::runtime_error(message + ", expected " + std::string(kBuiltTargets) +
                             "; mixmla must be built with CMAKE_HIP_ARCHITECTURES=" + target);
  }
  return {properties.multiProcessorCount};
}

}  // namespace

void check_status(hipError_t status, const char* action) {
  if (status == hipSuccess) return;
  std::ignore = hipGetLastError();  // Clears the error for the caller's next HIP call.
  throw std::runtime_error(std::string("HIP failed (") + hipGetErrorString(status) + ") while " +
                           action);
}

const DeviceInfo& get_device_info(int device) {
  static std::array<Once, kMaxDevices> is_queried;
  static std::array<DeviceInfo, kMaxDevices> infos;
  is_queried.at(device).run([device] { infos[device] = query_device_info(device); });
  return infos[device];
}

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check_status(hipGetDevice(&previous_device_), "reading the current device");
  if (previous_device_ != device)
    check_status(hipSetDevice(device), "selecting the tensors' device");
}

DeviceGuard::~DeviceGuard() {
  if (previous_device_ != device_) std::ignore = hipSetDevice(previous_device_);
}

}  // namespace mixmla::hip
