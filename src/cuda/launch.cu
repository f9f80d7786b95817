#include "cuda/launch.cuh"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace mixmla::cuda {
namespace {

/// Never launched. Its attributes give the compiled architecture that a device loads.
__global__ void probe_kernel() {}

DeviceInfo query_device_info(int device) {
  const DeviceGuard guard(device);
  cudaDeviceProp properties{};
  check_status(cudaGetDeviceProperties(&properties, device), "reading the GPU's properties");
  const int capability = properties.major * 10 + properties.minor;
  const std::string name =
      std::string(properties.name) + " (sm_" + std::to_string(capability) + ")";
  if (capability < 80) {
    throw std::runtime_error("device: got " + name + ", expected sm_80 (Ampere) or later");
  }
  cudaFuncAttributes attributes{};
  const std::string action = "loading kernels for " + name +
                             "; mixmla must be built with CUDAARCHS=" + std::to_string(capability);
  check_status(cudaFuncGetAttributes(&attributes, probe_kernel), action.c_str());
  return {properties.multiProcessorCount, attributes.ptxVersion};
}

struct ContextFunctions {
  decltype(&cuCtxGetCurrent) get_current;
  decltype(&cuCtxSetCurrent) set_current;
};

const ContextFunctions& get_context_functions() {
  static const ContextFunctions functions{
      reinterpret_cast<decltype(&cuCtxGetCurrent)>(get_driver_function("cuCtxGetCurrent")),
      reinterpret_cast<decltype(&cuCtxSetCurrent)>(get_driver_function("cuCtxSetCurrent"))};
  return functions;
}

}  // namespace

void check_status(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that the caller's next CUDA call does not see it.
  throw std::runtime_error(std::string("CUDA failed (") + cudaGetErrorString(status) + ") while " +
                           action);
}

void* get_driver_function(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = driver != nullptr ? dlsym(driver, name) : nullptr;
  if (function == nullptr) {
    throw std::runtime_error(std::string("CUDA failed while loading the driver: ") + dlerror());
  }
  return function;
}

const DeviceInfo& get_device_info(int device) {
  static std::array<Once, kMaxDevices> is_queried;
  static std::array<DeviceInfo, kMaxDevices> infos;
  is_queried.at(device).run([device] { infos[device] = query_device_info(device); });
  return infos[device];
}

DeviceGuard::DeviceGuard(int device) {
  get_context_functions().get_current(&previous_context_);
  int previous_device = 0;  // the runtime's default for a thread without a context
  if (previous_context_ != nullptr) {
    check_status(cudaGetDevice(&previous_device), "reading the current device");
  }
  if (previous_device != device) restore_context_ = get_context_functions().set_current;
  if (previous_device != device || previous_context_ == nullptr) {
    check_status(cudaSetDevice(device), "selecting the tensors' device");
  }
}

DeviceGuard::~DeviceGuard() {
  // cudaSetDevice would create a context on the previous device if the thread had none.
  if (restore_context_ != nullptr) restore_context_(previous_context_);
}

void set_max_shared_bytes(const void* kernel, std::size_t bytes, int device) {
  const DeviceGuard guard(device);
  check_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(bytes)),
               "reserving shared memory");
}

void launch_kernel(const void* kernel, void** arguments, const LaunchConfig& config,
                   DeviceStream stream) {
  const DeviceGuard guard(stream.device);
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (get_device_info(stream.device).architecture >= 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (config.cluster_rows > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {1, static_cast<unsigned>(config.cluster_rows), 1};
  }
  const cudaLaunchConfig_t launch_config{.gridDim = config.blocks,
                                         .blockDim = dim3(config.threads),
                                         .dynamicSmemBytes = config.shared_bytes,
                                         .stream = static_cast<cudaStream_t>(stream.handle),
                                         .attrs = attributes.data(),
                                         .numAttrs = count};
  check_status(cudaLaunchKernelExC(&launch_config, kernel, arguments), "launching a kernel");
}

}  // namespace mixmla::cuda
