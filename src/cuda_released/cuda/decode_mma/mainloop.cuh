// MMA warps run the QK and PV GEMMs. Each owns an eighth of the latent columns in both, so a cached
// value is dequantized once, used as a key, transposed in registers, and used as a value.
#pragma once

#include <cstdint>

#include "cuda_released/cuda/decode_mma/fragment.cuh"
#include "cuda_released/cuda/decode_mma/shared_storage.cuh"

namespace mixmla::released::cuda::decode_mma {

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

  struct OutputPointers {
    uint4* rows[Traits::kMTiles][2];
  };

 public:
  __device__ __forceinline__ MmaWarp(const KernelParams& params, SharedStorage<Traits>& storage,
                                     int warp_index)
      : params_(params),
        storage_(storage),
        fragment_(warp_index * Traits::kWarpColumns),
        codes_(pin_address(fragment_.get_codes_pointer(storage.stages[0], 0))),
        multipliers_(pin_address(fragment_.get_multipliers_pointer(storage.stages[0]))),
        scores_(pin_address(&storage.latent_scores[warp_index][0][0][arch::get_lane_index()])),
        probs_(pin_address(&storage.probs[unsigned(warp_index) * Traits::kScaleGroups / kMmaWarps]
                                         [0][0][0][arch::get_lane_index()])),
        rescale_factors_(
            pin_address(&storage.rescale_factors[0][arch::get_lane_index() / kQuadLanes])) {}

  __device__ __forceinline__ void run() {
    // Each iteration finishes the previous split and runs the next. The previous split's epilogue
    // hides the latency of the next query load.
    arch::PipelineState<Traits::kDescriptors> previous_state{-1};
    Tile last_keys{};
    int num_tiles = 0;
#pragma unroll 1
    for (arch::PipelineState<Traits::kDescriptors> descriptor_state;;
         previous_state = descriptor_state, descriptor_state.advance()) {
      const bool has_pending_tile = Traits::kOverlap && num_tiles > 0;
      const WorkDescriptor<Traits>& descriptor = storage_.wait_descriptor(descriptor_state);
      num_tiles = descriptor.num_tiles;
      const bool has_work = num_tiles != WorkDescriptor<Traits>::kEndOfWork;
      const auto query =
          has_work ? fragment_.load_query(params_, descriptor) : typename Latent::RawQuery{};
      if (has_pending_tile) wait_and_accumulate(transpose_tile(last_keys));
      if (previous_state.index >= 0) store_output(previous_state);
      if (!has_work) return;

      fragment_.set_query(params_, query);
      clear_acc_o();
      last_keys = run_mainloop(num_tiles);
    }
  }

 private:
  /// Keeps `address` in a register, unless a query with hi and lo parts leaves none free.
  template <class T>
  __device__ __forceinline__ static T* pin_address(T* address) {
    return Traits::kQueryParts == 1 ? arch::keep_in_register(address) : address;
  }

  /// With kOverlap, a tile's PV GEMM runs one iteration after its QK GEMM, when its `probs` are
  /// ready, and the caller accumulates the last tile, which is returned. Otherwise only one tile is
  /// in registers at a time.
  __device__ __forceinline__ Tile run_mainloop(int num_tiles) {
    // The transpose fills the stalls of a slow dequantization, or else the wait for the next tile.
    constexpr bool kSlowDequantize = Traits::kE8m0BlockScales || Traits::kFp32BlockScales;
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
        ProbsPart parts[Traits::kProbParts];
#pragma unroll
        for (int part = 0; part < Traits::kProbParts; ++part) parts[part] = read_probs_part(part);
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
    storage_.stage_full[stage_state_.index].wait(stage_state_.phase);
  }

  __device__ __forceinline__ TileCodes read_codes() const {
    TileCodes codes{};
#pragma unroll
    for (int n_tile = 0; n_tile < kNTiles; ++n_tile) {
      codes.n_tiles[n_tile] = read_stage<Traits, typename Latent::Codes>(
          codes_, stage_state_.index, n_tile * kNTileTokens * Traits::kRowBytes);
    }
    if constexpr (Traits::kE8m0BlockScales) {
      codes.multipliers = read_stage<Traits, uint4>(multipliers_, stage_state_.index);
    }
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
    storage_.stage_empty[stage_state_.index].arrive();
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
    if constexpr (Traits::kProbParts == 2) accumulate(values, read_probs_part(1));
  }

  __device__ __forceinline__ void rescale_acc_o(const RescaleFactors& scale) {
    float min_factor = fminf(scale.m_tiles[0].x, scale.m_tiles[0].y);
    if constexpr (Traits::kMTiles == 2)
      min_factor = fminf(min_factor, fminf(scale.m_tiles[1].x, scale.m_tiles[1].y));
    if (__any_sync(arch::kFullMask, min_factor < 1)) {
#pragma unroll
      for (int m_tile = 0; m_tile < Traits::kMTiles; ++m_tile)
        scale_acc_o(m_tile, scale.m_tiles[m_tile]);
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
          Traits::Operand::mma(acc_o_[m_tile][i], part.halves[m_tile][half],
                               values.n_tiles[2 * half].pairs[i],
                               values.n_tiles[2 * half + 1].pairs[i]);
        }
      }
    }
  }

  __device__ __forceinline__ void store_output(
      arch::PipelineState<Traits::kDescriptors> descriptor_state) {
    WorkDescriptor<Traits>& descriptor = storage_.descriptors[descriptor_state.index];
    const int quad = arch::get_lane_index() / kQuadLanes;
    const bool is_unsplit = descriptor.is_unsplit;
    if constexpr (Traits::kComputesAccBound) {
      if (!is_unsplit) compute_acc_bound(descriptor);
      storage_.acc_bounds_ready[descriptor_state.index].arrive();
    }
    storage_.epilogue_ready[descriptor_state.index].wait(descriptor_state.phase);
    OutputPointers outputs;
    float2 output_scales[Traits::kMTiles];
#pragma unroll
    for (int i = 0; i < 2 * Traits::kMTiles; ++i) {
      outputs.rows[i / 2][i % 2] = descriptor.rows[i * kQuads + quad].values;
      output_scales[i / 2] = descriptor.output_scales[i / 2][quad];
    }
    if (Traits::kComputesAccBound && !is_unsplit) {
      storage_.acc_bounds_ready[descriptor_state.index].wait(descriptor_state.phase);
      prescale_to_fp16(descriptor, output_scales);
    }
#pragma unroll
    for (int m_tile = 0; m_tile < Traits::kMTiles; ++m_tile)
      scale_acc_o(m_tile, output_scales[m_tile]);
    const bool is_fp16 = !is_unsplit || params_.call.out.dtype == DType::fp16;
    is_fp16 ? store_as<arch::Fp16>(outputs) : store_as<arch::Bf16>(outputs);
    storage_.descriptor_empty[descriptor_state.index].arrive();
  }

  /// Bounds each row by its sum of magnitudes: addition is twice as fast as max, and fp16 has
  /// enough range for the looser bound.
  __device__ __forceinline__ void compute_acc_bound(WorkDescriptor<Traits>& descriptor) const {
#pragma unroll
    for (int m_tile = 0; m_tile < Traits::kMTiles; ++m_tile) {
      const auto [a, b, c, d] = acc_o_[m_tile][0];
      float4 abs_sum{fabsf(a), fabsf(b), fabsf(c), fabsf(d)};
#pragma unroll
      for (int i = 1; i < Latent::kPairs; ++i) {
        const auto [x, y, z, w] = acc_o_[m_tile][i];
        abs_sum = {abs_sum.x + fabsf(x), abs_sum.y + fabsf(y), abs_sum.z + fabsf(z),
                   abs_sum.w + fabsf(w)};
      }
      const int upper_row = m_tile * kMTileRows + arch::get_lane_index() / kQuadLanes;
      descriptor.acc_bounds[upper_row].update(abs_sum.x + abs_sum.y);
      descriptor.acc_bounds[upper_row + kQuads].update(abs_sum.z + abs_sum.w);
    }
  }

  /// Replaces `output_scales` with the factors that bring a split's `acc_o_` into fp16's range, and
  /// stores the remaining factor as the row's descale.
  __device__ __forceinline__ void prescale_to_fp16(const WorkDescriptor<Traits>& descriptor,
                                                   float2 (&output_scales)[Traits::kMTiles]) const {
    const int quad = arch::get_lane_index() / kQuadLanes;
#pragma unroll
    for (int i = 0; i < 2 * Traits::kMTiles; ++i) {
      float& output_scale = i % 2 == 0 ? output_scales[i / 2].x : output_scales[i / 2].y;
      const Fp16Scale scale = descriptor.acc_bounds[i * kQuads + quad].get_fp16_scale();
      if (fragment_.get_first_column() == 0)
        descriptor.rows[i * kQuads + quad].store_descale(output_scale * scale.inverse);
      output_scale = scale.factor;
    }
  }

  template <class Type>
  __device__ __forceinline__ void store_as(const OutputPointers& outputs) const {
#pragma unroll
    for (int i = 0; i < 2 * Traits::kMTiles; ++i) {
      float chunks[Latent::kChunks][kChunkColumns];
#pragma unroll
      for (int j = 0; j < Latent::kLaneColumns; ++j) {
        const float4& acc = acc_o_[i / 2][j / 2];
        const float2 row_acc = i % 2 == 0 ? float2{acc.x, acc.y} : float2{acc.z, acc.w};
        const int column = Latent::get_lane_column(j / 2, j % 2);
        chunks[column / kChunkColumns][column % kChunkColumns] = j % 2 == 0 ? row_acc.x : row_acc.y;
      }
      uint4* row = outputs.rows[i / 2][i % 2];
      __builtin_assume(__isGlobal(row));
      uint4* vectors = row + fragment_.get_first_column() / kVectorColumns;
      uint4 first = pack_vector<Type>(chunks[0]);
      if constexpr (Latent::kChunks == 1) {
        if (row != nullptr) *vectors = first;
      } else {
        // Adjacent lanes exchange a vector, so that each store fills entire 32-byte sectors.
        uint4 second = pack_vector<Type>(chunks[1]);
        const bool is_odd_lane = arch::get_lane_index() % 2 != 0;
        const auto exchange = [is_odd_lane](std::uint32_t& a, std::uint32_t& b) {
          const std::uint32_t received = __shfl_xor_sync(arch::kFullMask, is_odd_lane ? a : b, 1);
          a = is_odd_lane ? received : a;
          b = is_odd_lane ? b : received;
        };
        exchange(first.x, second.x);
        exchange(first.y, second.y);
        exchange(first.z, second.z);
        exchange(first.w, second.w);
        vectors -= arch::get_lane_index() % 2;
        if (row != nullptr) {
          vectors[0] = first;
          vectors[2] = second;
        }
      }
    }
  }

  __device__ __forceinline__ void clear_acc_o() {
#pragma unroll
    for (auto& m_tile : acc_o_) {
#pragma unroll
      for (float4& acc : m_tile) acc = {};
    }
  }

  __device__ __forceinline__ void scale_acc_o(int m_tile, float2 scale) {
#pragma unroll
    for (float4& acc : acc_o_[m_tile])
      acc = {acc.x * scale.x, acc.y * scale.x, acc.z * scale.y, acc.w * scale.y};
  }

  const KernelParams& params_;
  SharedStorage<Traits>& storage_;
  Latent fragment_;

  // This lane's addresses in shared memory.
  const std::uint8_t* codes_;
  const arch::Packed16x2* multipliers_;
  float4* scores_;
  const uint4* probs_;
  const float2* rescale_factors_;

  arch::PipelineState<Traits::kStages> stage_state_;
  std::uint32_t probs_phase_ = 1;
  float4 acc_o_[Traits::kMTiles][Latent::kPairs];
};

}  // namespace mixmla::released::cuda::decode_mma
