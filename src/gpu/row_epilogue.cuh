// The rare steps after a mainloop's own epilogue. They work on whole rows in the workspace, a warp
// per row, so they do not depend on the mainloop's register layout.
#pragma once

#include "gpu/combine.cuh"
#include "gpu/fp32_fallback.cuh"
#include "gpu/invariant_combine.cuh"

namespace mixmla::gpu {

/// Returns whether `work` needs run_row_epilogue even without the fp32 fallback.
__device__ __forceinline__ bool needs_row_epilogue(const KernelParams& params,
                                                   const WorkInfo& work) {
  return work.ends_split() &&
         (work.destination == Destination::carry || is_scratch_complete(params, work.split));
}

/// Called by kCombineWarps warps, once everything that the block has stored for `work` is visible
/// to them. With `uses_fallback` the mainloop has stored nothing, and this computes the work item
/// again. A split's last work item moves the carry to the output or the split's partial.
template <class Format>
__device__ __forceinline__ void run_row_epilogue(const KernelParams& params,
                                                 const TileConfig& config, const WorkInfo& work,
                                                 bool uses_fallback, int warp) {
  const core::Split& split = work.split;
  const bool ends_split = arch::vote_all(work.ends_split());
  const bool stores_result =
      arch::vote_all(uses_fallback || work.destination == Destination::carry);
  const bool combines_scratch = ends_split && arch::vote_all(is_scratch_complete(params, split));
  const int num_rows = arch::make_warp_uniform(work.num_rows);
#pragma unroll 1
  for (int block_row = warp; block_row < num_rows; block_row += kCombineWarps) {
    if (stores_result) {
      const ResultRow carry = get_carry_row(params, config, get_split_carry_index(), block_row);
      RowAccumulator accumulator(params);
      if (!work.begins_split()) accumulator.load_carry(carry);
      if constexpr (Format::kBlockColumns > 0) {
        if (arch::vote_all(uses_fallback))
          add_tokens_in_fp32<Format>(params, config, work, block_row, accumulator);
      }
      if (!ends_split) {
        accumulator.store_carry(carry);
      } else if (arch::vote_all(split.is_unsplit)) {
        accumulator.store_output(
            get_output_row(params, work.get_first_call_row(params.call) + block_row),
            params.call.out.dtype);
      } else {
        accumulator.store_partial(
            get_partial_row(params, config, get_partial_index(params, config, split), block_row));
      }
      arch::sync_warp();
    }
    if (combines_scratch) combine_scratch_row(params, config, work, block_row);
  }
}

}  // namespace mixmla::gpu
