// Replaces src/api/backends.cpp: calls on host tensors run on the simulated HIP back end.
#include "api/backends.hpp"

#include <memory>

#include "api/errors.hpp"
#include "gpu/backend.hpp"

namespace mixmla::api {
namespace {

/// Host allocators align to less than a GPU's, so a workspace includes this padding.
constexpr std::size_t kPadding = gpu::kWorkspaceAlignment;

void* align_workspace(void* workspace) {
  std::size_t padding = kPadding;
  return std::align(gpu::kWorkspaceAlignment, 0, workspace, padding);
}

constexpr Backend kSimulatedBackend{
    .device_name = "cpu",
    .counter_bytes = gpu::kCounterBytes + kPadding,
    .get_workspace_bytes =
        [](const core::DecodeParams& params, int device) {
          return gpu::get_workspace_bytes(params, device) + kPadding;
        },
    .prepare_workspace =
        [](void* workspace, core::DeviceStream stream) {
          gpu::prepare_workspace(align_workspace(workspace), stream);
        },
    .decode =
        [](const core::DecodeParams& params, void* workspace, core::DeviceStream stream) {
          gpu::decode_with_workspace(params, align_workspace(workspace), stream);
        },
    .decode_with_default_workspace = gpu::decode_with_default_workspace,
    .append = gpu::append,
    .gather = gpu::gather,
    .quantize = gpu::quantize,
    .merge = gpu::merge,
};

}  // namespace

const Backend& get_backend(const char* /*argument*/, Device /*device*/) {
  return kSimulatedBackend;
}

std::string to_string(Device /*device*/) { return std::string(kSimulatedBackend.device_name); }

}  // namespace mixmla::api
