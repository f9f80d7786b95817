// Selects a decode kernel and its grid, and lays out the workspace.
#include <algorithm>
#include <cstdint>

#include "cuda_released/core/formats/formats.hpp"
#include "cuda_released/cuda/backend.hpp"
#include "cuda_released/cuda/decode_mma/select.cuh"
#include "cuda_released/cuda/decode_wgmma/select.cuh"
#include "cuda_released/cuda/launch.cuh"
#include "cuda_released/gpu/combine.cuh"
#include "cuda_released/gpu/params.cuh"

namespace mixmla::released::cuda {
namespace {

constexpr int kMinTileTokens = 32;
constexpr int kMaxMBlocks = 8;
constexpr int kPartialRowBytes = 1024;  // the widest latent part
constexpr int kInvariantCombineRows = 16;
constexpr int kInvariantCombineBlocksPerSm = 8;  // an upper limit

int get_max_blocks(int device) { return std::min(get_device_info(device).num_sms, kMaxBlocks); }

Kernel select_decode_kernel(const core::DecodeParams& call, int device) {
  // A batch-invariant call's kernel must not depend on the token counts of other requests.
  const int num_rows = call.q.heads * (call.batch_invariant ? 1 : call.q.per_request);
  return core::visit(call.cache.format, [&]<class Format>(Format) {
    if (const auto kernel = decode_wgmma::select_kernel<Format>(call, num_rows, device))
      return *kernel;
    return decode_mma::select_kernel<Format>(call, num_rows, get_device_info(device).architecture);
  });
}

/// Returns the largest worker count, up to `max_workers`, at which equal-length requests divide so
/// that no worker has splits of two work tiles.
int compute_aligned_workers(int num_requests, int max_workers) {
  if (num_requests <= max_workers) return max_workers - max_workers % std::max(num_requests, 1);
  const int requests_per_worker = (num_requests - 1) / max_workers + 1;
  return num_requests % requests_per_worker == 0 ? num_requests / requests_per_worker : max_workers;
}

int get_max_invariant_splits(const core::DecodeParams& call) {
  const core::Tiling finest_tiling{.tile_tokens = kMinTileTokens, .invariant = true};
  return finest_tiling.get_max_invariant_splits(
      finest_tiling.count_tiles(call.index.max_length(call.cache)));
}

/// The states of all partial rows, then their values.
struct PartialsLayout {
  std::size_t values_offset;
  std::size_t bytes;

  PartialsLayout(const core::DecodeParams& call, int device) {
    const std::size_t num_rows =
        call.batch_invariant
            ? std::size_t{1} * call.q.tokens * call.q.heads * get_max_invariant_splits(call)
            : std::size_t{2} * get_max_blocks(device) * kMaxBlockRows;
    constexpr std::size_t kAlignment = 256;
    values_offset = core::ceil_div(num_rows * sizeof(PartialState), kAlignment) * kAlignment;
    bytes = values_offset + num_rows * kPartialRowBytes;
  }
};

using InvariantCombineStorage = CombineStorage<kInvariantCombineRows>;

struct InvariantCombineParams {
  KernelParams params;
  TileConfig config;
};

/// In a batch-invariant call a block may produce any number of splits, so this second kernel
/// combines them. blockIdx.x is the request; its slices are strided over blockIdx.y.
///
/// With PDL this kernel starts only after the decode kernel has waited for all earlier work, so the
/// lengths can be read at once. Every block must still wait for the decode kernel, because later
/// work waits only for this one.
__global__ void __launch_bounds__(kCombineThreads)
    invariant_combine_kernel(const __grid_constant__ InvariantCombineParams combine_params) {
  extern __shared__ InvariantCombineStorage shared_storage[];
  const KernelParams& params = combine_params.params;
  const core::Request request = params.call.get_request(blockIdx.x);
  const core::Tiling tiling = combine_params.config.get_tiling(params);
  const int num_splits = tiling.count_granules(tiling.count_tiles(request.kv_range.length));
  const int num_rows = request.tokens * params.call.q.heads;
  const int total_slices =
      num_splits > 1 ? core::ceil_div(num_rows, kInvariantCombineRows) * num_splits : 0;
  if (blockIdx.y >= total_slices) return arch::wait_grid_dependency();
  const arch::NamedBarrier barrier{0, kCombineThreads};
  for (int iteration = blockIdx.y; iteration < total_slices; iteration += gridDim.y) {
    const int row = iteration / num_splits * kInvariantCombineRows;
    const SplitRows split_rows{
        .first_row = request.first_token * params.call.q.heads + row,
        .num_rows = min(num_rows - row, kInvariantCombineRows),
        .num_splits = num_splits,
        .num_slices = num_splits,
        .shifted_split = num_splits,
        .first_partial_row = get_first_invariant_partial_row(params, request, 0) + row,
        .split_stride = num_rows};
    const CombineSlice slice(params, split_rows, iteration % num_splits);
    arch::wait_grid_dependency();
    combine_slice(params, slice, shared_storage[0], barrier, arch::get_warp_index(), false);
  }
}

}  // namespace

std::size_t get_partials_bytes(const core::DecodeParams& call, int device) {
  return PartialsLayout(call, device).bytes;
}

void decode(const core::DecodeParams& call, gpu::Workspace workspace, DeviceStream stream) {
  const Kernel kernel = select_decode_kernel(call, stream.device);
  const int num_blocks = get_max_blocks(stream.device);
  const int num_rows = call.q.heads * call.q.per_request;
  const int num_m_blocks =
      std::min({core::ceil_div(num_rows, kernel.config.block_rows), kMaxMBlocks, num_blocks});
  const int num_workers = num_blocks / num_m_blocks;
  const int aligned_workers = compute_aligned_workers(call.index.batch, num_workers);

  const bool is_uniform = call.q.indptr == nullptr && call.mask.global_lengths == nullptr &&
                          call.mask.ranks == 1 && !call.batch_invariant &&
                          num_rows <= kernel.config.block_rows * num_m_blocks;

  auto* bytes = static_cast<std::uint8_t*>(workspace.partials);
  const KernelParams params{
      .call = call,
      .heads_divisor = core::Divisor(call.q.heads),
      .batch_divisor = core::Divisor(std::max(call.index.batch, 1)),
      .work_tile_rows = kernel.config.block_rows * num_m_blocks,
      .aligned_workers = aligned_workers,
      .aligned_cost = kernel.config.split_cost_tiles * num_workers * aligned_workers /
                      std::max(num_workers - aligned_workers, 1),
      .requests_per_worker =
          static_cast<float>(call.index.batch) / static_cast<float>(aligned_workers),
      .invariant_splits = call.batch_invariant ? get_max_invariant_splits(call) : 0,
      .aligned_query = call.q.is_aligned(),
      .is_uniform = is_uniform,
      .counters = static_cast<Counter*>(workspace.counters),
      .partials = {.values = reinterpret_cast<uint4*>(
                       bytes + PartialsLayout(call, stream.device).values_offset),
                   .states = reinterpret_cast<PartialState*>(bytes)}};
  kernel.launch(params, dim3(num_workers, num_m_blocks), stream);

  if (params.invariant_splits > 1) {
    const int total_slices =
        core::ceil_div(num_rows, kInvariantCombineRows) * params.invariant_splits;
    const dim3 grid(
        call.num_requests(),
        std::min(core::ceil_div(kInvariantCombineBlocksPerSm * num_blocks, call.num_requests()),
                 total_slices));
    launch<invariant_combine_kernel>({grid, kCombineThreads, sizeof(InvariantCombineStorage)},
                                     stream, InvariantCombineParams{params, kernel.config});
  }
}

}  // namespace mixmla::released::cuda
