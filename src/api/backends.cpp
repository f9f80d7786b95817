#include "api/backends.hpp"

#include <array>
#include <cstdint>
#include <format>
#include <memory>
#include <utility>

#include "api/errors.hpp"
#include "cpu/backend.hpp"
#include "gpu/backend.hpp"
#include "mixmla/mixmla.hpp"

namespace mixmla::api {
namespace {

using core::DeviceStream;

/// Host allocators align to less than this, so a CPU workspace includes padding for it.
constexpr std::size_t kCpuAlignment = 256;

std::size_t get_cpu_workspace_bytes(const core::DecodeParams& params, int /*device*/) {
  return cpu::get_workspace_bytes(params.rebind<cpu::kMaxSegments>()) + kCpuAlignment;
}

void decode_on_cpu(const core::DecodeParams& params, void* workspace, DeviceStream /*stream*/) {
  std::size_t padding = kCpuAlignment;
  cpu::decode(params.rebind<cpu::kMaxSegments>(), std::align(kCpuAlignment, 0, workspace, padding));
}

/// Keeps one workspace per thread: page faults in a new one would cost more than a small call.
void decode_with_thread_workspace(const core::DecodeParams& params,
                                  std::pmr::memory_resource& /*allocator*/, DeviceStream stream) {
  thread_local const auto workspace =
      std::make_unique_for_overwrite<std::byte[]>(workspace_bytes(Device{}));
  decode_on_cpu(params, workspace.get(), stream);
}

template <auto kFunction, class Params>
void call_without_stream(const Params& params, DeviceStream /*stream*/) {
  kFunction(params);
}

/// A build has at most one GPU back end.
template <int kIsBuilt>
constexpr Backend make_gpu_backend(std::string_view device_name, std::string_view compiler) {
  if constexpr (kIsBuilt == 0) {
    return {.device_name = device_name, .compiler = compiler};
  } else {
    return {.device_name = device_name,
            .workspace_alignment = gpu::kWorkspaceAlignment,
            .counter_bytes = gpu::kCounterBytes,
            .get_workspace_bytes = gpu::get_workspace_bytes,
            .prepare_workspace = gpu::prepare_workspace,
            .decode = gpu::decode_with_workspace,
            .decode_with_default_workspace = gpu::decode_with_default_workspace,
            .append = gpu::append,
            .gather = gpu::gather,
            .quantize = gpu::quantize,
            .merge = gpu::merge};
  }
}

/// Indexed by Device::Kind.
constexpr std::array kBackends{
    Backend{
        .device_name = "cpu",
        .is_host = true,
        .get_workspace_bytes = get_cpu_workspace_bytes,
        .prepare_workspace = [](void*, DeviceStream) {},
        .decode = decode_on_cpu,
        .decode_with_default_workspace = decode_with_thread_workspace,
        .append = call_without_stream<cpu::append>,
        .gather = call_without_stream<cpu::gather>,
        .quantize = call_without_stream<cpu::quantize>,
        .merge = call_without_stream<cpu::merge>,
    },
    make_gpu_backend<MIXMLA_WITH_CUDA>("cuda", "nvcc"),
    make_gpu_backend<MIXMLA_WITH_HIP>("hip", "hipconfig"),
};

}  // namespace

const Backend& get_backend(const char* argument, Device device) {
  const int kind = check_range(argument, std::to_underlying(device.kind), " as the device kind", 0,
                               std::ssize(kBackends) - 1);
  const Backend& backend = kBackends[kind];
  if (backend.decode == nullptr) {
    throw_invalid_argument(argument,
                           "device {}, expected cpu: mixmla was built without its {} back end; "
                           "rebuild it with {} on PATH",
                           to_string(device), backend.device_name, backend.compiler);
  }
  return backend;
}

std::string to_string(Device device) {
  const Backend& backend = kBackends.at(std::to_underlying(device.kind));
  if (backend.is_host) return std::string(backend.device_name);
  return std::format("{}:{}", backend.device_name, device.index);
}

}  // namespace mixmla::api
