// QK GEMM and online softmax for a quantised cache: S^T = K Q^T. Only wgmma's A operand may come
// from registers, so tokens are on M, and keys are dequantized in registers.
#pragma once

#include <climits>
#include <cstdint>
#include <type_traits>

#include "cuda_released/cuda/decode_wgmma/quantized/producer.cuh"
#include "cuda_released/cuda/decode_wgmma/quantized/query.cuh"
#include "cuda_released/cuda/decode_wgmma/softmax.cuh"

namespace mixmla::released::cuda::decode_wgmma::quantized {

/// Prefetches the keys of the column blocks [begin, end) by `kPrefetchDepth` blocks, because the
/// compiler moves no load across a wgmma wait.
template <class Tile, auto kLoadKeys, int kPrefetchDepth>
class KeyPrefetcher {
 public:
  using Keys = std::invoke_result_t<decltype(kLoadKeys), const Tile&, unsigned, unsigned>;

  __device__ __forceinline__ KeyPrefetcher(const Tile& tile, unsigned token, unsigned quad_lane,
                                           int begin, int end)
      : tile_(tile), token_(token), column_(quad_lane * kChunkColumns), end_(end) {
#pragma unroll
    for (int block = begin; block < begin + kPrefetchDepth; ++block) prefetch_block(block);
  }

  /// Writes the A operands of the two k-steps of `block`. Blocks must be requested in order.
  __device__ __forceinline__ void dequantize_block(int block,
                                                   arch::Packed16x2 (&a_operands)[2][4]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const uint4 pairs = prefetched_[block % kPrefetchDepth][h].dequantize();
      a_operands[0][h] = pairs.x;
      a_operands[0][h + 2] = pairs.y;
      a_operands[1][h] = pairs.z;
      a_operands[1][h + 2] = pairs.w;
    }
    if (block + kPrefetchDepth < end_) prefetch_block(block + kPrefetchDepth);
  }

 private:
  __device__ __forceinline__ void prefetch_block(int block) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      prefetched_[block % kPrefetchDepth][h] =
          (tile_.*kLoadKeys)(token_ + 8 * h, block * kBlockColumns + column_);
    }
  }

  const Tile& tile_;
  unsigned token_;
  unsigned column_;
  int end_;
  Keys prefetched_[kPrefetchDepth][2];
};

/// A thread holds the scores of two tokens, h = 0 and 1, for 16 query rows.
template <class Format>
class QkConsumer {
 public:
  using Tile = KvTile<Format>;

  __device__ __forceinline__ QkConsumer(const LaunchParams& launch, const WorkInfo& work,
                                        unsigned /*iteration*/, PipelineStorage<Tile>& pipelines,
                                        TensorStorage<Tile>& tensors)
      : pipelines_(pipelines), tensors_(tensors) {
    const core::DecodeParams& call = launch.params.call;
    const int block_row = coord_.get_lane_row();
    const QueryRowInfo row = get_query_row(launch.params, get_tile_config(), work, block_row);
    visit_stager<Tile>(call.q.dtype, tensors.query, [&](auto stager) { stager.load_async(row); });
    const float logit_scale = get_logit_scale(call, Tile::get_key_descale(call.cache));
    min_kv_end_ = call.get_kv_end(work.split.request, work.first_row / launch.params.heads_divisor);
    get_qk_barrier().sync();  // the previous work item's `finalize` must have read row_max
    pipelines.kv_end[block_row] = row.kv_end;
    visit_stager<Tile>(call.q.dtype, tensors.query, [&](auto stager) {
      pipelines.scaling[block_row] = {stager.convert(logit_scale), Rescale::kInitialRowMax};
    });
    arch::fence_proxy_async();
    get_qk_barrier().sync();
  }

  /// Computes the tile's `acc_s`, and calls `on_issued` once the last wgmma is issued.
  template <class Callback>
  __device__ __forceinline__ ValidMask gemm_qk(unsigned iteration, AccFragment& acc_s,
                                               Callback on_issued) {
    Tile& tile = tensors_.get_tile(iteration);
    pipelines_.kv_pipeline.consumer_wait(iteration);
    ValidMask valid_mask;
    if constexpr (OperandTraits<Format>::kScaling == Scaling::block_fp32) {
      gemm_qk_grouped(tile, acc_s, [&] {
        on_issued();
        tile.compute_multipliers(coord_);
      });
      arch::scheduling_fence();  // no registers are free for the loads below any earlier
      valid_mask = pipelines_.valid_mask[pipelines_.kv_pipeline.get_stage(iteration)];
      scaling_.load_rows(pipelines_.scaling, coord_.quad_lane);
    } else {
      KeyPrefetcher<Tile, &Tile::load_keys, 3> keys(tile, get_token(coord_.quad), coord_.quad_lane,
                                                    0, kBlocks);
      issue_gemm(keys, 0, kBlocks, acc_s);
      valid_mask = pipelines_.valid_mask[pipelines_.kv_pipeline.get_stage(iteration)];
      scaling_.load_rows(pipelines_.scaling, coord_.quad_lane);
      on_issued();
      arch::wgmma_wait<0>();
      arch::fence_accumulator(acc_s);
    }
    return valid_mask;
  }

  __device__ __forceinline__ void apply_mask(AccFragment& acc_s, const ValidMask& valid_mask,
                                             int first_position) const {
    if (valid_mask.is_all_valid() && first_position + kTileTokens <= min_kv_end_) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int token = get_token(coord_.quad + 8 * h);
      const int position = (valid_mask.valid >> token & 1) != 0 ? first_position + token : INT_MAX;
#pragma unroll
      for (int local_row = 0; local_row < RowFragment::kRowCount; ++local_row) {
        if (position >=
            pipelines_.kv_end[RowFragment::get_block_row(local_row, coord_.quad_lane)]) {
          acc_s[RowFragment::get_acc_index(local_row, h)] = -INFINITY;
        }
      }
    }
  }

  /// Computes `probs` with the current `row_max`. Above 2^`kRescaleThreshold`, updates `row_max`
  /// and recomputes them.
  __device__ __forceinline__ void compute_probs(const AccFragment& acc_s, const Probs& probs) {
    RowFragment tile_sum = store_probs(acc_s, probs.subtile);
    const bool needs_rescale = arch::sync_any(get_qk_barrier(), exceeds_threshold(tile_sum));
    if (needs_rescale) {
      update_row_max(acc_s, probs.rescale_factor);
      tile_sum = store_probs(acc_s, probs.subtile);
    }
    if (coord_.thread == 0) probs.needs_rescale = needs_rescale;
#pragma unroll
    for (int local_row = 0; local_row < RowFragment::kRowCount; ++local_row) {
      row_sum_.values[local_row] += tile_sum.values[local_row];
    }
  }

  __device__ __forceinline__ RowState finalize() {
    row_sum_.reduce_to(pipelines_.warp_reduction[coord_.warp], coord_,
                       [](float a, float b) { return a + b; });
    get_qk_barrier().sync();
    RowState state{.row = static_cast<int>(coord_.thread)};
    if (state.row < kBlockRows) {
      state.softmax.max = pipelines_.scaling[state.row].row_max;
      for (const auto& warp_sum : pipelines_.warp_reduction) {
        state.softmax.sum += warp_sum[state.row];
      }
    }
    return state;
  }

 private:
  using Rescale = RescalePolicy<typename Tile::Prob>;
  static constexpr int kSubtileBlocks = arch::SwizzledTile::kRowElements / kBlockColumns;

  /// The column blocks whose wgmma may be in flight while the next is dequantized.
  static constexpr int kBlocksInFlight =
      OperandTraits<Format>::kScaling == Scaling::block_fp32 ? 1 : 2;

  /// Returns the token at `row` of the warp's 16 rows of M. Four adjacent rows take every other
  /// token, which avoids bank conflicts.
  __device__ __forceinline__ unsigned get_token(unsigned row) const {
    return kMmaK * coord_.warp + row / 8 * 8 + row % 4 * 2 + row / 4 % 2;
  }

  /// Computes P, stores it in `subtile`, and returns this thread's partial row sums.
  __device__ __forceinline__ RowFragment store_probs(const AccFragment& acc_s,
                                                     arch::SwizzledTile& subtile) const {
    AccFragment probs;
    RowFragment tile_sum;
#pragma unroll
    for (int local_row = 0; local_row < RowFragment::kRowCount; ++local_row) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int i = RowFragment::get_acc_index(local_row, h);
        probs[i] = core::fast_exp2(scaling_.compute_exponent(local_row, acc_s[i]));
      }
      tile_sum.values[local_row] = probs[RowFragment::get_acc_index(local_row, 0)] +
                                   probs[RowFragment::get_acc_index(local_row, 1)];
    }
    store_fragment<typename Tile::Prob>(probs, subtile, get_token(coord_.thread % kMmaK));
    return tile_sum;
  }

  /// `tile_sum` is non-negative, so its values order as integers, which have a three-input max.
  __device__ __forceinline__ static bool exceeds_threshold(const RowFragment& tile_sum) {
    int tile_max[2] = {};
#pragma unroll
    for (int local_row = 0; local_row < RowFragment::kRowCount; local_row += 2) {
      int& partial_max = tile_max[local_row / 2 % 2];
      partial_max = __vimax3_s32(partial_max, __float_as_int(tile_sum.values[local_row]),
                                 __float_as_int(tile_sum.values[local_row + 1]));
    }
    return max(tile_max[0], tile_max[1]) > __float_as_int(1 << Rescale::kRescaleThreshold);
  }

  __device__ __forceinline__ static float compute_thread_max(const AccFragment& acc_s,
                                                             int local_row) {
    return fmaxf(acc_s[RowFragment::get_acc_index(local_row, 0)],
                 acc_s[RowFragment::get_acc_index(local_row, 1)]);
  }

  /// Issues the wgmmas that compute `acc` over the column blocks [begin, end).
  template <class Prefetcher>
  __device__ __forceinline__ void issue_gemm(Prefetcher& prefetcher, int begin, int end,
                                             AccFragment& acc) const {
    const arch::SmemDescriptor<arch::Major::k> query(tensors_.query);
#pragma unroll
    for (int block = begin; block < end; ++block) {
      arch::Packed16x2 keys[2][4];
      prefetcher.dequantize_block(block, keys);
      arch::wgmma_fence();
#pragma unroll
      for (int k_step = 0; k_step < 2; ++k_step) {
        arch::wgmma<typename Prefetcher::Keys::Operand>(
            acc, keys[k_step],
            query.at(block / kSubtileBlocks, block % kSubtileBlocks * 2 + k_step),
            block > begin || k_step > 0);
      }
      arch::wgmma_commit();
      arch::wgmma_wait<kBlocksInFlight>();
    }
  }

  /// Each scale group of columns has its own accumulator, which is scaled in fp32.
  template <class Callback>
  __device__ __forceinline__ void gemm_qk_grouped(const Tile& tile, AccFragment& acc_s,
                                                  Callback on_issued) const {
    constexpr int kGroupBlocks = Format::kGroup / kBlockColumns;
    const unsigned token = get_token(coord_.quad);
    KeyPrefetcher<Tile, &Tile::load_rope_keys, 1> rope(tile, token, coord_.quad_lane, kLatentBlocks,
                                                       kBlocks);
    KeyPrefetcher<Tile, &Tile::load_keys, 1> latent(tile, token, coord_.quad_lane, 0,
                                                    kLatentBlocks);
    issue_gemm(rope, kLatentBlocks, kBlocks, acc_s);
#pragma unroll
    for (int group = 0; group < Format::kGroups; ++group) {
      AccFragment acc_group;
      issue_gemm(latent, group * kGroupBlocks, (group + 1) * kGroupBlocks, acc_group);
      if (group == Format::kGroups - 1) on_issued();
      const float scales[2] = {tile.get_scale(token, group), tile.get_scale(token + 8, group)};
      arch::wgmma_wait<0>();
      arch::fence_accumulator(acc_s);
      arch::fence_accumulator(acc_group);
#pragma unroll
      for (int i = 0; i < 2 * RowFragment::kRowCount; ++i) {
        acc_s[i] += acc_group[i] * scales[i / 2 % 2];
      }
      arch::fence_accumulator(acc_s);
    }
  }

  /// A row's tokens are distributed over the warpgroup, so their maximum is reduced in shared
  /// memory.
  __device__ __forceinline__ void update_row_max(const AccFragment& acc_s,
                                                 float (&rescale_factor)[kBlockRows]) {
    RowFragment thread_max;
#pragma unroll
    for (int local_row = 0; local_row < RowFragment::kRowCount; ++local_row) {
      thread_max.values[local_row] = compute_thread_max(acc_s, local_row);
    }
    thread_max.reduce_to(pipelines_.warp_reduction[coord_.warp], coord_,
                         [](float a, float b) { return fmaxf(a, b); });
    get_qk_barrier().sync();
    if (const int row = static_cast<int>(coord_.thread); row < kBlockRows) {
      float tile_max = -INFINITY;
      for (const auto& warp_max : pipelines_.warp_reduction) {
        tile_max = fmaxf(tile_max, warp_max[row]);
      }
      RowScaling& scaling = pipelines_.scaling[row];
      rescale_factor[row] =
          Rescale::update_row_max(scaling.row_max, tile_max * scaling.logit_scale);
    }
    get_qk_barrier().sync();
    scaling_.load_rows(pipelines_.scaling, coord_.quad_lane);
    const RowFragment thread_rescale = RowFragment::load_rows(rescale_factor, coord_.quad_lane);
#pragma unroll
    for (int local_row = 0; local_row < RowFragment::kRowCount; ++local_row) {
      row_sum_.values[local_row] *= thread_rescale.values[local_row];
    }
  }

  PipelineStorage<Tile>& pipelines_;
  TensorStorage<Tile>& tensors_;
  ThreadCoord coord_;
  int min_kv_end_;  ///< no row of the work item masks a position below this
  RowFragment row_sum_{};
  ScalingFragment scaling_;  ///< reloaded for each tile: the QK GEMM needs its registers
};

}  // namespace mixmla::released::cuda::decode_wgmma::quantized
