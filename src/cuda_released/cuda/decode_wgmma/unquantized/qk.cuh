// QK GEMM and online softmax for a 16-bit cache: S = Q K^T, with query rows on M.
#pragma once

#include <cstdint>

#include "cuda_released/cuda/decode_wgmma/softmax.cuh"
#include "cuda_released/cuda/decode_wgmma/unquantized/producer.cuh"
#include "cuda_released/gpu/query.cuh"

namespace mixmla::released::cuda::decode_wgmma::unquantized {

/// A thread holds the scores of 16 tokens for two query rows, h = 0 and 1.
template <class Type>
class QkConsumer {
 public:
  /// `iteration` is the KV pipeline iteration that holds Q.
  __device__ __forceinline__ QkConsumer(const LaunchParams& launch, const WorkInfo& work,
                                        unsigned iteration, PipelineStorage& pipelines,
                                        TensorStorage& tensors)
      : pipelines_(pipelines),
        tensors_(tensors),
        read_state_{static_cast<int>(kHalves * iteration % kHalfStages),
                    kHalves * iteration / kHalfStages % 2},
        needs_fence_(!launch.has_tensor_map),
        logit_scale_(get_logit_scale(launch.params.call, 1)) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      kv_end_[h] = get_query_row(launch.params, get_tile_config(), work, coord_.get_row(h)).kv_end;
    }
    load_query_fragments(iteration, launch.cluster_blocks);
    get_qk_barrier().sync();
  }

  /// Computes the tile's `acc_s`, and calls `on_issued` once the last wgmma is issued.
  template <class Callback>
  __device__ __forceinline__ ValidMask gemm_qk(unsigned iteration, AccFragment& acc_s,
                                               Callback on_issued) {
    const KMajorDescriptor query(tensors_.query);
    const KMajorDescriptor first_half(tensors_.halves[read_state_.index]);
#pragma unroll
    for (int k_step = 0; k_step < kHalfKSteps; ++k_step) {
      if (k_step % kQuarterKSteps == 0) wait_quarter(k_step / kQuarterKSteps);
      arch::wgmma<Type>(acc_s, query_[k_step],
                        first_half.at(k_step / kSubtileKSteps, k_step % kSubtileKSteps),
                        k_step > 0);
    }

    read_state_.advance();
    const KMajorDescriptor second_half(tensors_.halves[read_state_.index]);
    const KMajorDescriptor rope(&tensors_.rope[iteration % kRopeStages]);
    wait_quarter(0);
#pragma unroll
    for (int k_step = 0; k_step < kSubtileKSteps; ++k_step) {
      arch::wgmma<Type>(acc_s, query_[kHalfKSteps + k_step], rope.at(0, k_step));
    }
#pragma unroll
    for (int k_step = 0; k_step < kHalfKSteps; ++k_step) {
      if (k_step == kQuarterKSteps) wait_quarter(1);
      arch::wgmma<Type>(acc_s, query.at(k_step / kSubtileKSteps, k_step % kSubtileKSteps),
                        second_half.at(k_step / kSubtileKSteps, k_step % kSubtileKSteps));
    }
    arch::wgmma_commit();
    on_issued();
    read_state_.advance();
    const ValidMask valid_mask = pipelines_.valid_mask[iteration % kRopeStages];
    arch::wgmma_wait<0>();
    arch::fence_accumulator(acc_s);
    return valid_mask;
  }

  __device__ __forceinline__ void apply_mask(AccFragment& acc_s, const ValidMask& valid_mask,
                                             int first_position) const {
    if (valid_mask.is_all_valid() && first_position + kTileTokens <= min(kv_end_[0], kv_end_[1])) {
      return;
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int unmasked_count = max(kv_end_[h] - first_position, 0);
      const std::uint64_t causal_mask =
          unmasked_count < kTileTokens ? (1ULL << unmasked_count) - 1 : ~0ULL;
      const std::uint64_t thread_mask = (valid_mask.valid & causal_mask) >> (2 * coord_.quad_lane);
#pragma unroll
      for (int i = 0; i < kScoresPerRow; ++i) {
        if ((thread_mask >> (i / 2 * 8 + i % 2) & 1) == 0) acc_s[get_acc_index(h, i)] = -INFINITY;
      }
    }
  }

  __device__ __forceinline__ void compute_probs(const AccFragment& acc_s, const Probs& probs) {
    float rescale_factor[2] = {1, 1};
    const float2 thread_max{compute_thread_max(acc_s, 0), compute_thread_max(acc_s, 1)};
    const float max_exponent = fmaxf(thread_max.x - row_max_[0], thread_max.y - row_max_[1]);
    if (__any_sync(arch::kFullMask, max_exponent > RescalePolicy<Type>::kRescaleThreshold)) {
      update_row_max(thread_max, rescale_factor);
    }
    const float2 tile_sum = store_probs(acc_s, probs.subtile);
    row_sum_[0] = row_sum_[0] * rescale_factor[0] + tile_sum.x;
    row_sum_[1] = row_sum_[1] * rescale_factor[1] + tile_sum.y;
    if (coord_.quad_lane < 2) {
      probs.rescale_factor[coord_.get_row(coord_.quad_lane)] =
          coord_.quad_lane == 0 ? rescale_factor[0] : rescale_factor[1];
    }
  }

  __device__ __forceinline__ RowState finalize() {
#pragma unroll
    for (float& row_sum : row_sum_) {
      row_sum += __shfl_xor_sync(arch::kFullMask, row_sum, 1);
      row_sum += __shfl_xor_sync(arch::kFullMask, row_sum, 2);
    }
    if (coord_.quad_lane == 0) return {coord_.get_row(0), {row_max_[0], row_sum_[0]}};
    return {coord_.quad_lane == 1 ? coord_.get_row(1) : kBlockRows, {row_max_[1], row_sum_[1]}};
  }

 private:
  using KMajorDescriptor = arch::SmemDescriptor<arch::Major::k>;
  static constexpr int kScoresPerRow = 16;
  static constexpr int kHalfKSteps = kHalfSubtiles * kSubtileKSteps;
  static constexpr int kQuarterKSteps = kHalfKSteps / kQuartersPerHalf;
  static constexpr int kRegisterKSteps = kHalfKSteps + kSubtileKSteps;

  __device__ __forceinline__ static constexpr int get_acc_index(int h, int i) {
    return i / 2 * 4 + 2 * h + i % 2;
  }

  /// Returns the largest scaled score that this thread holds of row `h`.
  __device__ __forceinline__ float compute_thread_max(const AccFragment& acc_s, int h) const {
    float partial_max[2] = {acc_s[get_acc_index(h, 0)], acc_s[get_acc_index(h, 1)]};
#pragma unroll
    for (int i = 2; i < kScoresPerRow; ++i) {
      partial_max[i % 2] = fmaxf(partial_max[i % 2], acc_s[get_acc_index(h, i)]);
    }
    return fmaxf(partial_max[0], partial_max[1]) * logit_scale_;
  }

  __device__ __forceinline__ void update_row_max(float2 thread_max, float (&rescale_factor)[2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float tile_max = h == 0 ? thread_max.x : thread_max.y;
      tile_max = fmaxf(tile_max, __shfl_xor_sync(arch::kFullMask, tile_max, 1));
      tile_max = fmaxf(tile_max, __shfl_xor_sync(arch::kFullMask, tile_max, 2));
      rescale_factor[h] = RescalePolicy<Type>::update_row_max(row_max_[h], tile_max);
    }
  }

  /// Computes P, stores it in `subtile`, and returns this thread's partial row sums.
  __device__ __forceinline__ float2 store_probs(const AccFragment& acc_s,
                                                arch::SwizzledTile& subtile) const {
    AccFragment probs;
    float tile_sum[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kScoresPerRow; ++i) {
      const int h = i / 2 % 2;
      probs[i] = core::fast_exp2(acc_s[i] * logit_scale_ - row_max_[h]);
      tile_sum[h] += probs[i];
    }
    store_fragment<Type>(probs, subtile, coord_.get_lane_row());
    return {tile_sum[0], tile_sum[1]};
  }

  /// Moves this warp's rows of Q out of the KV stages: the first half and the RoPE part into
  /// `query_`, the second half into `tensors_.query`.
  __device__ __forceinline__ void load_query_fragments(unsigned iteration, int cluster_blocks) {
    const unsigned row = coord_.get_lane_row();
    const auto load_to_registers = [&](arch::SwizzledTile& subtile, int first_k_step) {
#pragma unroll
      for (int k_step = 0; k_step < kSubtileKSteps; ++k_step) {
        arch::load_matrices(query_[first_k_step + k_step],
                            subtile.at(row, 2 * k_step + coord_.quad / 4));
      }
    };
#pragma unroll
    for (int half = 0; half < kHalves; ++half, read_state_.advance()) {
      arch::SwizzledTile* const subtiles = tensors_.halves[read_state_.index];
      for (auto& pipeline : pipelines_.quarter_pipelines) {
        pipeline.full[read_state_.index].wait(read_state_.phase);
      }
#pragma unroll
      for (int i = 0; i < kHalfSubtiles; ++i) {
        half == 0 ? load_to_registers(subtiles[i], i * kSubtileKSteps)
                  : copy_warp_rows(subtiles[i], tensors_.query[i]);
      }
    }
    load_to_registers(tensors_.rope[iteration % kRopeStages], kHalfKSteps);
    // Needed for the wgmma that reads `tensors_.query`, and for the TMA load that refills the
    // stages: nothing has waited for the loads above, so the release could be reordered before
    // them.
    arch::fence_proxy_async();
    for (int half = 0; half < kHalves; ++half) {
      for (auto& pipeline : pipelines_.quarter_pipelines) {
        pipeline.consumer_release_cluster(kHalves * iteration + half, cluster_blocks);
      }
    }
  }

  __device__ __forceinline__ void copy_warp_rows(const arch::SwizzledTile& source,
                                                 arch::SwizzledTile& destination) const {
    constexpr int kLaneChunks = kMmaK * arch::SwizzledTile::kRowChunks / arch::kWarpSize;
    const unsigned first_chunk =
        coord_.warp * kLaneChunks * arch::kWarpSize + coord_.thread % arch::kWarpSize;
    uint4 chunks[kLaneChunks];
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i) {
      chunks[i] = source.chunks[first_chunk + i * arch::kWarpSize];
    }
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i) {
      destination.chunks[first_chunk + i * arch::kWarpSize] = chunks[i];
    }
  }

  __device__ __forceinline__ void wait_quarter(int quarter) {
    pipelines_.quarter_pipelines[quarter].full[read_state_.index].wait(read_state_.phase);
    if (needs_fence_) arch::fence_proxy_async();
    arch::wgmma_fence();
  }

  PipelineStorage& pipelines_;
  TensorStorage& tensors_;
  ThreadCoord coord_;
  arch::PipelineState<kHalfStages> read_state_;  ///< avoids divisions before each QK GEMM
  bool needs_fence_;                             ///< see CpAsyncCopier
  float logit_scale_;  ///< positive, so it preserves the order of the scores
  arch::Packed16x2 query_[kRegisterKSteps][4];
  int kv_end_[2];
  float row_max_[2] = {RescalePolicy<Type>::kInitialRowMax, RescalePolicy<Type>::kInitialRowMax};
  float row_sum_[2] = {};
};

}  // namespace mixmla::released::cuda::decode_wgmma::unquantized
