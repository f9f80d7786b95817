// Softmax warps turn the MMA warps' partial scores into `probs`. Each first computes the RoPE
// scores of one N tile for all rows, then handles four rows of every M tile, so that `row_max` is
// never reduced across warps.
#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>

#include "cuda_released/cuda/decode_mma/fragment.cuh"
#include "cuda_released/cuda/decode_mma/shared_storage.cuh"

namespace mixmla::released::cuda::decode_mma {

/// The online softmax of one row, distributed over the 16 lanes that hold its tokens.
struct OnlineSoftmax {
  /// `row_max` is updated only when a logit exceeds it by this much, so rescaling is rare.
  static constexpr float kRescaleThreshold = 4;

  float row_max = -FLT_MAX;  ///< finite, so that a masked logit minus it is not NaN
  float row_sum = 0;         ///< this lane's partial sum

  template <class Operator>
  __device__ __forceinline__ static float reduce_row(float value, Operator op) {
#pragma unroll
    for (const int distance : {1, 2, 8, 16}) {
      value = op(value, __shfl_xor_sync(arch::kFullMask, value, distance));
    }
    return value;
  }

  __device__ __forceinline__ bool needs_rescale(float2 logits) const {
    return fmaxf(logits.x, logits.y) - row_max > kRescaleThreshold;
  }

  /// Returns the rescale factor for everything accumulated with the previous `row_max`.
  __device__ __forceinline__ float update_row_max(float2 logits) {
    const float previous_max = row_max;
    row_max = reduce_row(fmaxf(row_max, fmaxf(logits.x, logits.y)),
                         [](float a, float b) { return fmaxf(a, b); });
    const float rescale_factor = core::fast_exp2(previous_max - row_max);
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

    __device__ __forceinline__ explicit NoRope(int /*first_column*/) {}
    __device__ __forceinline__ RawQuery load_query(const KernelParams&,
                                                   const WorkDescriptor<Traits>&) const {
      return {};
    }
    __device__ __forceinline__ void set_query(const KernelParams&, RawQuery) {}
  };
  using Rope = std::conditional_t<(Traits::kRopeDim > 0), Fragment<Traits, RowPart::rope>, NoRope>;

  /// `probs` reach 2^kRescaleThreshold. This scales them to the top of fp16's range, so that small
  /// ones do not underflow.
  static constexpr float kProbPrescale =
      std::is_same_v<typename Traits::Operand, arch::Fp16> ? 0x1p11F : 1;

  /// A weighted mean of fp16 operands fits fp16 unscaled. This scales e4m3's maximum, 448, to the
  /// top of the range.
  static constexpr float kPartialPrescale =
      Traits::Operands::kScaling == Scaling::tensor ? 0x1p7F : 1;

  /// The mask and scales of this lane's two tokens in a stage.
  struct TokenInfo {
    bool is_visible[2 * Traits::kMTiles][2];  ///< [row][token]
    float2 scales[Traits::kScaleGroups];
  };

 public:
  __device__ __forceinline__ SoftmaxWarp(const KernelParams& params, SharedStorage<Traits>& storage,
                                         int warp_index)
      : params_(params),
        storage_(storage),
        n_tile_(arch::get_lane_index() / 8),
        fragment_lane_(warp_index * 8 + arch::get_lane_index() % 8),
        first_token_(arch::keep_in_register(
            static_cast<int>(n_tile_ * kNTileTokens + 2 * (fragment_lane_ % kQuadLanes)))),
        rope_(0),
        rope_scores_(
            arch::keep_in_register(&storage.rope_scores[0][0][warp_index][arch::get_lane_index()])),
        scores_(arch::keep_in_register(&storage.latent_scores[0][0][n_tile_][fragment_lane_])),
        probs_(arch::keep_in_register(
            reinterpret_cast<uint2*>(&storage.probs[0][0][0][n_tile_ / 2][fragment_lane_]) +
            n_tile_ % 2)),
        rescale_factors_(arch::keep_in_register(&storage.rescale_factors[0][get_quad()])) {
    if constexpr (Traits::kRopeDim > 0) {
      rope_codes_ = arch::keep_in_register(rope_.get_codes_pointer(storage.stages[0], warp_index));
      rope_multiplier_ =
          arch::keep_in_register(rope_.get_multipliers_pointer(storage.stages[0]) + warp_index);
    }
  }

  __device__ __forceinline__ void run() {
    const float value_descale = Traits::Operands::get_descale(params_.call.cache);
    logit_scale_ = get_logit_scale(params_.call, value_descale);
#pragma unroll 1
    for (arch::PipelineState<Traits::kDescriptors> descriptor_state;; descriptor_state.advance()) {
      const WorkDescriptor<Traits>& descriptor = storage_.wait_descriptor(descriptor_state);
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
  static constexpr int kScoresStride =
      sizeof(typename SharedStorage<Traits>::Scores) / sizeof(float4);
  static constexpr int kMTileStride = kNTiles * arch::kWarpSize;

  __device__ __forceinline__ int get_quad() const { return fragment_lane_ / kQuadLanes; }

  /// Every lane of a row gets its reduced state, so the lanes of each N tile finalize a different
  /// row.
  __device__ __forceinline__ const QueryRowInfo& get_row_to_finalize(
      const WorkDescriptor<Traits>& descriptor) const {
    static_assert(kLaneRows <= kNTiles);
    return descriptor.rows[n_tile_ % kLaneRows * kQuads + get_quad()];
  }

  __device__ __forceinline__ void init_rows(const WorkDescriptor<Traits>& descriptor) {
    out_of_range_ = descriptor.kv_range.out_of_range;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      softmax_rows_[i] = {};
      remaining_visible_[i] = descriptor.rows[i * kQuads + get_quad()].kv_end -
                              descriptor.begin_tile * kTileTokens - first_token_;
    }
  }

  /// Stores this warp's RoPE scores, and waits for all other partial scores of the tile.
  __device__ __forceinline__ TokenInfo exchange_scores() {
    storage_.stage_full[stage_state_.index].wait(stage_state_.phase);
    const Stage<Traits>& stage = storage_.stages[stage_state_.index];
    rope_buffer_offset_ ^= kScoresStride;
    if constexpr (Traits::kRopeDim > 0) {
      const auto codes = read_stage<Traits, typename Rope::Codes>(rope_codes_, stage_state_.index);
      const arch::Packed16x2 multiplier =
          Traits::kE8m0BlockScales
              ? read_stage<Traits, arch::Packed16x2>(rope_multiplier_, stage_state_.index)
              : 0;
      const auto keys = rope_.dequantize(codes, multiplier);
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
      token_info.is_visible[i][0] = (valid_bits & 1) != 0 && remaining_visible_[i] > 0;
      token_info.is_visible[i][1] = (valid_bits & 2) != 0 && remaining_visible_[i] > 1;
      remaining_visible_[i] -= kTileTokens;
    }
    if constexpr (Traits::kFp32BlockScales) {
      const auto read_scales = [&](int token) {
        return *reinterpret_cast<const float4*>(&stage.rows[token][Traits::Format::kScalesOffset]);
      };
      const float4 even = read_scales(first_token_);
      const float4 odd = read_scales(first_token_ + 1);
      token_info.scales[0] = {even.x, odd.x};
      token_info.scales[1] = {even.y, odd.y};
      token_info.scales[2] = {even.z, odd.z};
      token_info.scales[3] = {even.w, odd.w};
    }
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
    static_assert(!Traits::kFp32BlockScales || Traits::kScaleGroups == kPairs,
                  "two MMA warps share a scale");
    float4 pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      pairs[i] = add(read_partial(2 * i), read_partial(2 * i + 1));
      if constexpr (Traits::kFp32BlockScales) {
        const float2 scale = token_info.scales[i];
        pairs[i] = {pairs[i].x * scale.x, pairs[i].y * scale.y, pairs[i].z * scale.x,
                    pairs[i].w * scale.y};
      }
    }
    if constexpr (Traits::kRopeDim > 0) {
      static_assert(offsetof(SharedStorage<Traits>, rope_scores) -
                        offsetof(SharedStorage<Traits>, latent_scores) ==
                    sizeof(storage_.latent_scores));
      pairs[0] =
          add(pairs[0],
              scores_[kMmaWarps * kScoresStride + rope_buffer_offset_ + m_tile * kMTileStride]);
    }
    return add(add(pairs[0], pairs[1]), add(pairs[2], pairs[3]));
  }

  /// The product is rounded here: fused with the subtraction of a very large `row_max`, it could
  /// leave a very large residual.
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
    if (__any_sync(arch::kFullMask, needs_rescale)) {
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
      for (int group = 0; group < Traits::kScaleGroups; ++group) {
        const float2 scale = Traits::kFp32BlockScales ? token_info.scales[group]
                                                      : float2{kProbPrescale, kProbPrescale};
        store_probs(group, m_tile, {upper.x * scale.x, upper.y * scale.y},
                    {lower.x * scale.x, lower.y * scale.y});
      }
    }
    storage_.probs_ready.arrive();
    storage_.stage_empty[stage_state_.index].arrive();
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
    for (int part = 0; part < Traits::kProbParts; ++part) {
      const int matrix = (group * Traits::kProbParts + part) * Traits::kMTiles + m_tile;
      arch::store_shared(probs_ + matrix * kMTileStride, extract_part(upper), extract_part(lower));
    }
  }

  __device__ __forceinline__ void finalize_rows(
      arch::PipelineState<Traits::kDescriptors> descriptor_state, float descale) const {
    WorkDescriptor<Traits>& descriptor = storage_.descriptors[descriptor_state.index];
    const QueryRowInfo row = get_row_to_finalize(descriptor);
    core::SoftmaxState state = softmax_rows_[0].reduce_state();
#pragma unroll
    for (int i = 1; i < kLaneRows; ++i) {
      const core::SoftmaxState row_state = softmax_rows_[i].reduce_state();
      if (n_tile_ == i) state = row_state;
    }
    if (out_of_range_ != 0) state.sum = NAN;
    const bool is_writer = n_tile_ < kLaneRows && fragment_lane_ % kQuadLanes == 0;
    const bool is_prescaled = !Traits::kComputesAccBound && !descriptor.is_unsplit;
    const float output_scale = (is_prescaled ? kPartialPrescale : descale) / kProbPrescale *
                               state.get_output_scale(row.sink_logit);
    if (is_writer) {
      reinterpret_cast<float*>(&descriptor.output_scales[n_tile_ / 2][get_quad()])[n_tile_ % 2] =
          output_scale;
    }
    storage_.epilogue_ready[descriptor_state.index].arrive();
    storage_.epilogue_ready[descriptor_state.index].wait(descriptor_state.phase);
    if (is_writer) {
      row.store_softmax_state(state);
      if (is_prescaled) row.store_descale(descale / kPartialPrescale);
    }
    storage_.descriptor_empty[descriptor_state.index].arrive();
  }

  const KernelParams& params_;
  SharedStorage<Traits>& storage_;
  unsigned n_tile_;         ///< the N tile whose scores this lane processes
  unsigned fragment_lane_;  ///< the MMA warps' lane that holds those scores
  int first_token_;         ///< the first of this lane's two, within a tile
  Rope rope_;

  // This lane's addresses in shared memory.
  const std::uint8_t* rope_codes_ = nullptr;
  const arch::Packed16x2* rope_multiplier_ = nullptr;
  float4* rope_scores_;
  const float4* scores_;
  uint2* probs_;
  float2* rescale_factors_;

  arch::PipelineState<Traits::kStages> stage_state_;
  int rope_buffer_offset_ = 0;  ///< 0 or kScoresStride
  float logit_scale_ = 0;
  std::uint32_t out_of_range_ = 0;
  OnlineSoftmax softmax_rows_[kLaneRows];
  /// Visible tokens, counted from this lane's first token in the next tile.
  int remaining_visible_[kLaneRows];
};

}  // namespace mixmla::released::cuda::decode_mma
