// Softmax warps turn the MMA warps' partial scores into `probs`. Each first computes the RoPE
// scores of one N tile for all rows, then handles four rows of every M tile, so that `row_max` is
// never reduced across warps.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/decode_mma/column_split/fragment.cuh"
#include "cuda/decode_mma/column_split/storage.cuh"
#include "gpu/online_softmax.cuh"

namespace mixmla::cuda::decode_mma::column_split {

/// The online softmax of one row, distributed over the 16 lanes that hold its tokens.
template <class Prob>
struct OnlineSoftmax {
  using Rescale = RescalePolicy<Prob>;

  float row_max = Rescale::kInitialRowMax;
  float row_sum = 0;  ///< this lane's partial sum

  template <class Operator>
  __device__ __forceinline__ static float reduce_row(float value, Operator op) {
#pragma unroll
    for (const int distance : {1, 2, 8, 16}) {
      value = op(value, arch::shuffle_xor(value, distance));
    }
    return value;
  }

  __device__ __forceinline__ bool needs_rescale(float2 logits) const {
    return fmaxf(logits.x, logits.y) - row_max > Rescale::kRescaleThreshold;
  }

  /// Returns the rescale factor for everything accumulated with the previous `row_max`.
  __device__ __forceinline__ float update_row_max(float2 logits) {
    const float tile_max =
        reduce_row(fmaxf(logits.x, logits.y), [](float a, float b) { return fmaxf(a, b); });
    const float rescale_factor = Rescale::update_row_max(row_max, tile_max);
    row_sum *= rescale_factor;
    return rescale_factor;
  }

  __device__ __forceinline__ float2 compute_probs(float2 logits) {
    const float2 probs{core::fast_exp2(logits.x - row_max), core::fast_exp2(logits.y - row_max)};
    row_sum += probs.x + probs.y;
    return probs;
  }

  __device__ __forceinline__ core::SoftmaxState reduce_state() const {
    return {row_max, reduce_row(row_sum, [](float a, float b) { return a + b; })};
  }
};

template <class Traits>
class SoftmaxWarp {
  /// Replaces the RoPE Fragment when kRopeDim is 0.
  struct NoRope {
    struct RawQuery {};

    __device__ __forceinline__ NoRope(const Stage<Traits>& /*stage0*/, int /*first_column*/,
                                      int /*first_n_tile*/) {}
    __device__ __forceinline__ RawQuery load_query(const KernelParams&,
                                                   const WorkDescriptor<Traits>&) const {
      return {};
    }
    __device__ __forceinline__ void set_query(const KernelParams&, RawQuery) {}
  };
  using Rope = std::conditional_t<(Traits::kRopeDim > 0), Fragment<Traits, RowPart::rope>, NoRope>;

  /// A weighted mean of fp16 operands fits fp16 unscaled. This scales e4m3's maximum, 448, to the
  /// top of the range.
  static constexpr float kPartialPrescale =
      Traits::Operands::kScaling == Scaling::tensor ? 0x1p7F : 1;

  /// The mask and scales of this lane's two tokens in a stage.
  struct TokenInfo {
    bool is_visible[2 * Traits::kMTiles][2];  ///< [row][token]
    typename Traits::Scales::GroupScales scales;
  };

 public:
  __device__ __forceinline__ SoftmaxWarp(const KernelParams& params, BlockStorage<Traits>& block,
                                         Storage<Traits>& storage, int warp_index)
      : params_(params),
        block_(block),
        storage_(storage),
        n_tile_(arch::get_lane_index() / 8),
        fragment_lane_(warp_index * 8 + arch::get_lane_index() % 8),
        first_token_(arch::keep_in_register(
            static_cast<int>(n_tile_ * kNTileTokens + 2 * (fragment_lane_ % kQuadLanes)))),
        rope_(block.stages[0], 0, warp_index),
        rope_scores_(
            arch::keep_in_register(&storage.rope_scores[0][0][warp_index][arch::get_lane_index()])),
        scores_(arch::keep_in_register(&storage.latent_scores[0][0][n_tile_][fragment_lane_])),
        probs_(arch::keep_in_register(
            reinterpret_cast<uint2*>(&storage.probs[0][0][0][n_tile_ / 2][fragment_lane_]) +
            n_tile_ % 2)),
        rescale_factors_(arch::keep_in_register(&storage.rescale_factors[0][get_quad()])) {}

  __device__ __forceinline__ void run() {
    const float value_descale = Traits::Operands::get_descale(params_.call.segments[0].cache);
    logit_scale_ = get_logit_scale(params_.call, value_descale);
#pragma unroll 1
    for (PipelineState<Traits::kDescriptors> descriptor_state;; descriptor_state.advance()) {
      const WorkDescriptor<Traits>& descriptor = block_.wait_descriptor(descriptor_state);
      if (descriptor.num_tiles == WorkDescriptor<Traits>::kEndOfWork) return;
      rope_.set_query(params_, rope_.load_query(params_, descriptor));
      init_rows(descriptor);
#pragma unroll 1
      for (int remaining_tiles = descriptor.num_tiles; remaining_tiles > 0; --remaining_tiles) {
        const TokenInfo token_info = exchange_scores();
        publish_probs(token_info);
      }
      finalize_rows(descriptor_state, value_descale);
    }
  }

 private:
  static constexpr int kLaneRows = 2 * Traits::kMTiles;  // upper and lower row per M tile
  static constexpr int kScoresStride = sizeof(typename Storage<Traits>::Scores) / sizeof(float4);
  static constexpr int kMTileStride = kNTiles * arch::kWarpSize;

  __device__ __forceinline__ int get_quad() const { return fragment_lane_ / kQuadLanes; }

  __device__ __forceinline__ void init_rows(const WorkDescriptor<Traits>& descriptor) {
    out_of_range_ = descriptor.sequence.out_of_range;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      softmax_rows_[i] = {};
      masks_[i] = descriptor.rows[i * kQuads + get_quad()].mask.shift_origin(
          descriptor.begin_tile * kTileTokens + first_token_);
    }
  }

  /// Stores this warp's RoPE scores, and waits for all other partial scores of the tile.
  __device__ __forceinline__ TokenInfo exchange_scores() {
    block_.kv_pipeline.consumer_wait(stage_state_);
    const Stage<Traits>& stage = block_.stages[stage_state_.index];
    rope_buffer_offset_ ^= kScoresStride;
    if constexpr (Traits::kRopeDim > 0) {
      const auto keys =
          rope_.dequantize(rope_.read_codes(stage_state_.index, 0),
                           rope_.template read_multipliers<arch::Packed16x2>(stage_state_.index));
#pragma unroll
      for (int m_tile = 0; m_tile < Traits::kMTiles; ++m_tile) {
        arch::store_shared(rope_scores_ + rope_buffer_offset_ + m_tile * kMTileStride,
                           rope_.compute_scores(m_tile, keys));
      }
    }

    TokenInfo token_info;
    const std::uint32_t valid_bits = stage.valid_mask >> first_token_;
    out_of_range_ |= stage.out_of_range;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      token_info.is_visible[i][0] = (valid_bits & 1) != 0 && masks_[i].is_visible(0);
      token_info.is_visible[i][1] = (valid_bits & 2) != 0 && masks_[i].is_visible(1);
      masks_[i] = masks_[i].shift_origin(kTileTokens);
    }
    token_info.scales.read(stage.rows[first_token_], stage.rows[first_token_ + 1]);
    get_scores_barrier().sync_aligned();
    return token_info;
  }

  /// Returns the full scores of this lane's two rows and two tokens.
  __device__ __forceinline__ float4 sum_scores(int m_tile, const TokenInfo& token_info) const {
    const auto add = [](float4 a, float4 b) {
      return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    };
    const auto read_partial = [&](int warp) {
      return scores_[warp * kScoresStride + m_tile * kMTileStride];
    };
    constexpr int kPairs = kMmaWarps / 2;
    static_assert(Traits::Scales::kGroups == 1 || Traits::Scales::kGroups == kPairs,
                  "two MMA warps share a scale");
    float4 pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float4 scores = add(read_partial(2 * i), read_partial(2 * i + 1));
      const float2 upper = token_info.scales.apply(i, {scores.x, scores.y});
      const float2 lower = token_info.scales.apply(i, {scores.z, scores.w});
      pairs[i] = {upper.x, upper.y, lower.x, lower.y};
    }
    if constexpr (Traits::kRopeDim > 0) {
      static_assert(offsetof(Storage<Traits>, rope_scores) -
                        offsetof(Storage<Traits>, latent_scores) ==
                    sizeof(storage_.latent_scores));
      pairs[0] =
          add(pairs[0],
              scores_[kMmaWarps * kScoresStride + rope_buffer_offset_ + m_tile * kMTileStride]);
    }
    return add(add(pairs[0], pairs[1]), add(pairs[2], pairs[3]));
  }

  /// The product is always rounded; see RescalePolicy::needs_rounded_logits.
  __device__ __forceinline__ float compute_logit(float score, bool is_visible) const {
    return is_visible ? __fmul_rn(score, logit_scale_) : -INFINITY;
  }

  __device__ __forceinline__ void publish_probs(const TokenInfo& token_info) {
    float2 logits[kLaneRows];
    bool needs_rescale = false;
#pragma unroll
    for (int m_tile = 0; m_tile < Traits::kMTiles; ++m_tile) {
      const float4 scores = sum_scores(m_tile, token_info);
#pragma unroll
      for (int i = 2 * m_tile; i < 2 * m_tile + 2; ++i) {
        logits[i] = {compute_logit(i % 2 == 0 ? scores.x : scores.z, token_info.is_visible[i][0]),
                     compute_logit(i % 2 == 0 ? scores.y : scores.w, token_info.is_visible[i][1])};
        needs_rescale |= softmax_rows_[i].needs_rescale(logits[i]);
      }
    }

    float rescale_factors[kLaneRows];
#pragma unroll
    for (float& rescale_factor : rescale_factors) rescale_factor = 1;
    if (arch::vote_any(needs_rescale)) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i)
        rescale_factors[i] = softmax_rows_[i].update_row_max(logits[i]);
    }

#pragma unroll
    for (int m_tile = 0; m_tile < Traits::kMTiles; ++m_tile) {
      const float2 upper = softmax_rows_[2 * m_tile].compute_probs(logits[2 * m_tile]);
      const float2 lower = softmax_rows_[2 * m_tile + 1].compute_probs(logits[2 * m_tile + 1]);
      if (first_token_ == 0) {
        arch::store_shared(rescale_factors_ + m_tile * kQuads,
                           __float_as_uint(rescale_factors[2 * m_tile]),
                           __float_as_uint(rescale_factors[2 * m_tile + 1]));
      }
#pragma unroll
      for (int group = 0; group < Traits::Scales::kGroups; ++group) {
        store_probs(group, m_tile, token_info.scales.apply(group, upper),
                    token_info.scales.apply(group, lower));
      }
    }
    storage_.probs_ready.arrive();
    block_.kv_pipeline.consumer_release(stage_state_);
    stage_state_.advance();
  }

  /// Stores the hi part and, with kProbParts = 2, the lo part: the hi part's rounding error.
  __device__ __forceinline__ void store_probs(int group, int m_tile, float2 upper,
                                              float2 lower) const {
    const auto extract_part = [](float2& residual) {
      const arch::Packed16x2 pair = Traits::Operand::pack(residual.x, residual.y);
      const float2 rounded = Traits::Operand::unpack(pair);
      residual = {residual.x - rounded.x, residual.y - rounded.y};
      return pair;
    };
#pragma unroll
    for (int part = 0; part < kProbParts<Traits>; ++part) {
      const int matrix = (group * kProbParts<Traits> + part) * Traits::kMTiles + m_tile;
      arch::store_shared(probs_ + matrix * kMTileStride, extract_part(upper), extract_part(lower));
    }
  }

  /// Every lane of a row gets its reduced state, so the lanes of each N tile finalize a different
  /// row.
  __device__ __forceinline__ void finalize_rows(
      PipelineState<Traits::kDescriptors> descriptor_state, float descale) const {
    static_assert(kLaneRows <= kNTiles);
    const WorkDescriptor<Traits>& descriptor = block_.descriptors[descriptor_state.index];
    const int block_row = n_tile_ % kLaneRows * kQuads + get_quad();
    const ResultRow row = descriptor.rows[block_row];
    const Destination destination = descriptor.destination;
    const bool uses_fallback = Traits::Scales::kHasBlockScales && descriptor.uses_fallback != 0;
    const bool is_writer =
        n_tile_ < kLaneRows && fragment_lane_ % kQuadLanes == 0 && !uses_fallback;

    core::SoftmaxState state = softmax_rows_[0].reduce_state();
#pragma unroll
    for (int i = 1; i < kLaneRows; ++i) {
      const core::SoftmaxState row_state = softmax_rows_[i].reduce_state();
      if (n_tile_ == i) state = row_state;
    }
    if (out_of_range_ != 0) state.sum = NAN;
    const bool is_prescaled = !kComputesAccBound<Traits> && destination == Destination::partial;
    const float output_scale =
        (is_prescaled ? kPartialPrescale : descale) * state.get_output_scale(row.sink_logit);
    if (is_writer) {
      auto& output_scales = storage_.output_scales[descriptor_state.index];
      reinterpret_cast<float*>(&output_scales[n_tile_ / 2][get_quad()])[n_tile_ % 2] = output_scale;
      if (destination == Destination::carry) [[unlikely]] {
        storage_.carry_weights[block_row] = add_state_to_carry(row, state, descriptor.begins_split);
      }
    }
    block_.epilogue_ready[descriptor_state.index].arrive();
    block_.wait_epilogue_ready(descriptor_state);
    if (is_writer && destination != Destination::carry) {
      row.store_softmax_state(state);
      if (is_prescaled) row.store_descale(descale / kPartialPrescale);
    }
    block_.descriptor_pipeline.consumer_release(descriptor_state);
  }

  const KernelParams& params_;
  BlockStorage<Traits>& block_;
  Storage<Traits>& storage_;
  unsigned n_tile_;         ///< the N tile whose scores this lane processes
  unsigned fragment_lane_;  ///< the MMA warps' lane that holds those scores
  int first_token_;         ///< the first of this lane's two, within a tile
  Rope rope_;

  // This lane's addresses in shared memory.

  float4* rope_scores_;
  const float4* scores_;
  uint2* probs_;
  float2* rescale_factors_;

  PipelineState<Traits::kStages> stage_state_;
  int rope_buffer_offset_ = 0;  ///< 0 or kScoresStride
  float logit_scale_ = 0;
  std::uint32_t out_of_range_ = 0;
  OnlineSoftmax<typename Traits::Operand> softmax_rows_[kLaneRows];
  core::RowMask masks_[kLaneRows];  ///< position 0 is this lane's first token in the next tile
};

}  // namespace mixmla::cuda::decode_mma::column_split
