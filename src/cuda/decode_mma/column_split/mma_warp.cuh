// MMA warps run the QK and PV GEMMs. Each owns an eighth of the latent columns in both, so a cached
// value is dequantized once, used as a key, transposed in registers, and used as a value.
#pragma once

#include <cstdint>

#include "cuda/decode_mma/column_split/accumulator.cuh"
#include "cuda/decode_mma/column_split/fragment.cuh"
#include "cuda/decode_mma/column_split/storage.cuh"
#include "cuda/decode_mma/epilogue.cuh"

namespace mixmla::cuda::decode_mma::column_split {

template <class Traits>
class MmaWarp {
  using Latent = Fragment<Traits, RowPart::latent>;
  using Keys = typename Latent::Keys;

  struct Tile {
    Keys n_tiles[kNTiles];
  };

  struct TileCodes {
    typename Latent::Codes n_tiles[kNTiles];
    uint4 multipliers;
  };

  /// The hi or lo part of a tile's `probs`, as MMA operands.
  struct ProbsPart {
    uint4 halves[Traits::kMTiles][kNTiles / 2];
  };

  struct RescaleFactors {
    float2 m_tiles[Traits::kMTiles];
  };

  using DescriptorState = PipelineState<Traits::kDescriptors>;

 public:
  __device__ __forceinline__ MmaWarp(const KernelParams& params, BlockStorage<Traits>& block,
                                     Storage<Traits>& storage, int warp_index)
      : params_(params),
        block_(block),
        storage_(storage),
        fragment_(block.stages[0], warp_index * Traits::kLatentDim / kMmaWarps, 0),
        scores_(arch::keep_in_register(
            &storage.latent_scores[warp_index][0][0][arch::get_lane_index()])),
        probs_(
            arch::keep_in_register(&storage.probs[unsigned(warp_index) * Traits::Scales::kGroups /
                                                  kMmaWarps][0][0][0][arch::get_lane_index()])),
        rescale_factors_(arch::keep_in_register(
            &storage.rescale_factors[0][arch::get_lane_index() / kQuadLanes])) {}

  __device__ __forceinline__ void run() {
    // Each iteration finishes the previous work item and runs the next. The previous epilogue
    // hides the latency of the next query load.

    Tile last_keys{};
    int num_tiles = 0;
#pragma unroll 1
    for (unsigned work_index = 0;; ++work_index) {
      const bool has_pending_tile = Traits::kOverlap && num_tiles > 0;
      const WorkDescriptor<Traits>& descriptor = block_.wait_descriptor(work_index);
      num_tiles = descriptor.num_tiles;
      const bool has_work = num_tiles != WorkDescriptor<Traits>::kEndOfWork;
      const auto query =
          has_work ? fragment_.load_query(params_, descriptor) : typename Latent::RawQuery{};
      if (has_pending_tile) wait_and_accumulate(transpose_tile(last_keys));
      if (work_index > 0) store_output(work_index - 1);
      if (!has_work) return;

      fragment_.set_query(params_, query);
      acc_o_.clear();
      last_keys = run_mainloop(num_tiles);
    }
  }

 private:
  /// With kOverlap, a tile's PV GEMM runs one iteration after its QK GEMM, when its `probs` are
  /// ready, and the caller accumulates the last tile, which is returned. Otherwise only one tile is
  /// in registers at a time.
  __device__ __forceinline__ Tile run_mainloop(int num_tiles) {
    // The transpose fills the stalls of a slow dequantization, or else the wait for the next tile.
    constexpr bool kSlowDequantize = Traits::Scales::kHasBlockScales;
    Tile keys{};
#pragma unroll 1
    for (int i = 0; i < num_tiles; ++i) {
      Tile values;
      if constexpr (Traits::kOverlap && !kSlowDequantize) values = transpose_tile(keys);
      wait_tile();
      const TileCodes codes = read_codes();
      if constexpr (Traits::kOverlap && kSlowDequantize) values = transpose_tile(keys);
      keys = dequantize(codes);
      if constexpr (Traits::kOverlap) {
        arch::scheduling_fence();  // or wait_probs() could be hoisted, preventing overlap
        float4 scores[kNTiles];
#pragma unroll
        for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
          scores[n_tile] = fragment_.compute_scores(0, keys.n_tiles[n_tile]);
        }
        const RescaleFactors rescale_factors = wait_probs();
        ProbsPart parts[kProbParts<Traits>];
#pragma unroll
        for (int part = 0; part < kProbParts<Traits>; ++part) parts[part] = read_probs_part(part);
        store_partial_scores([&](int /*m_tile*/, int n_tile) { return scores[n_tile]; });
        if (i == 0) continue;
        rescale_acc_o(rescale_factors);
#pragma unroll
        for (const ProbsPart& part : parts) accumulate(values, part);
      } else {
        store_partial_scores([&](int m_tile, int n_tile) {
          return fragment_.compute_scores(m_tile, keys.n_tiles[n_tile]);
        });
        wait_and_accumulate(transpose_tile(keys));
      }
    }
    return keys;
  }

  __device__ __forceinline__ void wait_tile() const {
    block_.kv_pipeline.consumer_wait(stage_state_);
  }

  __device__ __forceinline__ TileCodes read_codes() const {
    TileCodes codes{};
#pragma unroll
    for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
      codes.n_tiles[n_tile] = fragment_.read_codes(stage_state_.index, n_tile);
    }
    codes.multipliers = fragment_.template read_multipliers<uint4>(stage_state_.index);
    return codes;
  }

  __device__ __forceinline__ Tile dequantize(const TileCodes& codes) const {
    const auto [x, y, z, w] = codes.multipliers;
    return {{fragment_.dequantize(codes.n_tiles[0], x), fragment_.dequantize(codes.n_tiles[1], y),
             fragment_.dequantize(codes.n_tiles[2], z), fragment_.dequantize(codes.n_tiles[3], w)}};
  }

  /// Stores this warp's partial scores for the softmax warps, and releases the tile's stage.
  template <class ComputeScores>
  __device__ __forceinline__ void store_partial_scores(ComputeScores compute_scores) {
#pragma unroll
    for (int i = 0; i < Traits::kMTiles * kNTiles; ++i) {
      arch::store_shared(scores_ + i * arch::kWarpSize, compute_scores(i / kNTiles, i % kNTiles));
    }
    get_scores_barrier().arrive();
    probs_phase_ ^= 1;
    block_.kv_pipeline.consumer_release(stage_state_);
    stage_state_.advance();
  }

  /// Waits for the `probs` of the tile whose scores were stored last, and returns its rescale
  /// factors.
  __device__ __forceinline__ RescaleFactors wait_probs() const {
    storage_.probs_ready.wait(probs_phase_);
    RescaleFactors rescale_factors;
#pragma unroll
    for (int m_tile = 0; m_tile < Traits::kMTiles; ++m_tile) {
      rescale_factors.m_tiles[m_tile] = rescale_factors_[m_tile * kQuads];
    }
    return rescale_factors;
  }

  __device__ __forceinline__ ProbsPart read_probs_part(int part_index) const {
    ProbsPart part;
#pragma unroll
    for (int i = 0; i < 2 * Traits::kMTiles; ++i) {
      part.halves[i / 2][i % 2] = probs_[(2 * Traits::kMTiles * part_index + i) * arch::kWarpSize];
    }
    return part;
  }

  __device__ __forceinline__ static Tile transpose_tile(Tile tile) {
#pragma unroll
    for (Keys& n_tile : tile.n_tiles) {
#pragma unroll
      for (arch::Packed16x2& pair : n_tile.pairs) pair = arch::transpose(pair);
    }
    return tile;
  }

  /// The lo part is read late: with two M tiles there are no registers for both parts.
  __device__ __forceinline__ void wait_and_accumulate(const Tile& values) {
    const RescaleFactors rescale_factors = wait_probs();
    const ProbsPart hi = read_probs_part(0);
    rescale_acc_o(rescale_factors);
    accumulate(values, hi);
    if constexpr (kProbParts<Traits> == 2) accumulate(values, read_probs_part(1));
  }

  __device__ __forceinline__ void rescale_acc_o(const RescaleFactors& scale) {
    float min_factor = fminf(scale.m_tiles[0].x, scale.m_tiles[0].y);
    if constexpr (Traits::kMTiles == 2)
      min_factor = fminf(min_factor, fminf(scale.m_tiles[1].x, scale.m_tiles[1].y));
    if (arch::vote_any(min_factor < 1)) {
#pragma unroll
      for (int m_tile = 0; m_tile < Traits::kMTiles; ++m_tile)
        acc_o_.scale(m_tile, scale.m_tiles[m_tile]);
    }
  }

  /// PV GEMM: adds `part` x `values` to `acc_o_`.
  __device__ __forceinline__ void accumulate(const Tile& values, const ProbsPart& part) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int m_tile = 0; m_tile < Traits::kMTiles; ++m_tile) {
#pragma unroll
        for (int i = 0; i < Latent::kPairs; ++i) {
          Traits::Operand::mma(acc_o_.fragments[m_tile][i], part.halves[m_tile][half],
                               values.n_tiles[2 * half].pairs[i],
                               values.n_tiles[2 * half + 1].pairs[i]);
        }
      }
    }
  }

  __device__ __forceinline__ void store_output(DescriptorState state) {
    WorkDescriptor<Traits>& descriptor = block_.descriptors[state.index];
    // Opaque, or the addresses derived from them would stay in registers during the mainloop.
    const int quad = arch::keep_in_register(arch::get_lane_index()) / kQuadLanes;
    const int first_column = arch::keep_in_register(fragment_.get_first_column());
    const Destination destination = descriptor.destination;
    const bool is_partial = destination == Destination::partial;
    if constexpr (kComputesAccBound<Traits>) {
      if (is_partial) acc_o_.update_bounds(descriptor.acc_bounds, quad);
      storage_.acc_bounds_ready[state.index].arrive();
    }
    block_.wait_epilogue_ready(state);
    const bool uses_fallback = Traits::Scales::kHasBlockScales && descriptor.uses_fallback != 0;
    typename Accumulator<Traits>::RowPointers rows;
    float2 output_scales[Traits::kMTiles];
#pragma unroll
    for (int i = 0; i < 2 * Traits::kMTiles; ++i) {
      rows[i] = uses_fallback ? nullptr : descriptor.rows[i * kQuads + quad].values;
      output_scales[i / 2] = storage_.output_scales[state.index][i / 2][quad];
    }
    if (kComputesAccBound<Traits> && is_partial) {
      storage_.acc_bounds_ready[state.index].wait(state.phase);
      prescale_to_fp16(descriptor, quad, output_scales, !uses_fallback && first_column == 0);
    }
#pragma unroll
    for (int m_tile = 0; m_tile < Traits::kMTiles; ++m_tile)
      acc_o_.scale(m_tile, output_scales[m_tile]);

    if (destination == Destination::carry) [[unlikely]] {
      acc_o_.add_to_carry(rows, first_column, quad, storage_.carry_weights);
    } else if (is_partial || params_.call.out.dtype == DType::fp16) {
      acc_o_.template store<arch::Fp16>(rows, first_column);
    } else {
      acc_o_.template store<arch::Bf16>(rows, first_column);
    }
    finish_work_item(params_, block_, state, uses_fallback);
  }

  /// Replaces `output_scales` with the factors that bring a split's `acc_o_` into fp16's range. The
  /// remaining factor is the row's descale.
  __device__ __forceinline__ static void prescale_to_fp16(const WorkDescriptor<Traits>& descriptor,
                                                          int quad,
                                                          float2 (&output_scales)[Traits::kMTiles],
                                                          bool stores_descale) {
#pragma unroll
    for (int i = 0; i < 2 * Traits::kMTiles; ++i) {
      float& output_scale = i % 2 == 0 ? output_scales[i / 2].x : output_scales[i / 2].y;
      const Fp16Scale scale = descriptor.acc_bounds[i * kQuads + quad].get_fp16_scale();
      if (stores_descale)
        descriptor.rows[i * kQuads + quad].store_descale(output_scale * scale.inverse);
      output_scale = scale.factor;
    }
  }

  const KernelParams& params_;
  BlockStorage<Traits>& block_;
  Storage<Traits>& storage_;
  Latent fragment_;

  // This lane's addresses in shared memory.

  float4* scores_;
  const uint4* probs_;
  const float2* rescale_factors_;

  PipelineState<Traits::kStages> stage_state_;
  std::uint32_t probs_phase_ = 1;
  Accumulator<Traits> acc_o_;
};

}  // namespace mixmla::cuda::decode_mma::column_split
