// Launches the decode kernel that the vendor's code selects.
#include <algorithm>

#include "gpu/backend.hpp"
#include "gpu/decode_kernel.cuh"
#include "gpu/dispatch.cuh"
#include "gpu/invariant_combine.cuh"
#include "launch.cuh"  // from the vendor's directory

namespace mixmla::gpu {
namespace {

using namespace vendor;

static_assert(sizeof(Counter) * arch::kMaxBlocks <= kCounterBytes);

struct InvariantCombineParams {
  KernelParams params;
  TileConfig config;
};

__global__ void __launch_bounds__(kInvariantCombineThreads)
    invariant_combine_kernel(const __grid_constant__ InvariantCombineParams arguments) {
  combine_deferred_rows(arguments.params, arguments.config);
}

int get_max_blocks(int device) {
  return std::min(get_device_info(device).num_sms, arch::kMaxBlocks);
}

}  // namespace

std::size_t get_partials_bytes(const core::DecodeParams& call, int device) {
  return PartialsLayout(call, get_max_blocks(device)).get_bytes();
}

void decode(const core::DecodeParams& call, Workspace workspace, DeviceStream stream) {
  const Kernel kernel = select_decode_kernel(call, stream.device);
  const auto [params, grid] = make_decode_launch(call, kernel.config, get_max_blocks(stream.device),
                                                 workspace.counters, workspace.partials);
  kernel.launch(params, grid, stream);
  if (!call.batch_invariant) return;

  const dim3 combine_grid(grid.x, grid.y, kernel.config.block_rows / kInvariantCombineRows);
  launch<invariant_combine_kernel>({combine_grid, kInvariantCombineThreads}, stream,
                                   InvariantCombineParams{params, kernel.config});
}

}  // namespace mixmla::gpu
