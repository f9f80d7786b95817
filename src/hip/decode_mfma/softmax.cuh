// The query and the online softmax. Wave w owns the rows w and w + kWaves from the query's load to
// the result's store, so no row's state is shared between waves.
#pragma once

#include <cstdint>

#include "gpu/online_softmax.cuh"
#include "gpu/query.cuh"
#include "gpu/query_row.cuh"
#include "hip/decode_mfma/shared_storage.cuh"

namespace mixmla::hip::decode_mfma {

inline constexpr int kWaveRows = kRows / kWaves;
inline constexpr int kRowLanes = arch::kWarpSize / kWaveRows;
inline constexpr int kLaneTokens = kTileTokens / kRowLanes;
static_assert(kWaveRows == 2 && kLaneTokens == 4);

/// Called by one wave. Converts `row`'s query, or with `is_lo_part` its rounding error, to MFMA
/// operands. Returns the factor by which their scores must be multiplied.
template <class Traits>
__device__ __forceinline__ float store_query_row(const KernelParams& params,
                                                 const QueryRowInfo& row, bool is_lo_part,
                                                 uint4* operands) {
  using Operand = typename Traits::Operand;
  constexpr int kChunks = Traits::kWidth / kChunkColumns;
  constexpr int kLaneChunks = core::ceil_div(kChunks, arch::kWarpSize);
  const DType dtype = params.call.q.dtype;

  Chunk chunks[kLaneChunks];
  std::uint32_t amax_bits = 0;
#pragma unroll
  for (int i = 0; i < kLaneChunks; ++i) {
    const int column =
        min(i * arch::kWarpSize + arch::get_lane_index(), kChunks - 1) * kChunkColumns;
    const bool is_rope = column >= Traits::kLatentDim;
    const std::uint8_t* const part = is_rope ? row.q_rope : row.q_latent;
    const int part_column = is_rope ? column - Traits::kLatentDim : column;
    const QueryChunk codes = params.aligned_query
                                 ? QueryChunk::load(dtype, part, part_column)
                                 : QueryChunk::load_unaligned(dtype, part, part_column);
    codes.convert(dtype, chunks[i].values);
#pragma unroll
    for (const float value : chunks[i].values) {
      amax_bits = max(amax_bits, core::get_magnitude_bits(value));
    }
  }

  // Only a per-tensor format has fp16 operands and accepts a bf16 query.
  constexpr bool kNeedsPrescale = Traits::Operands::kScaling == Scaling::tensor;
  const Fp16Scale prescale(kNeedsPrescale ? core::uint_as_float(arch::reduce_max(amax_bits)) : 0);
#pragma unroll
  for (int i = 0; i < kLaneChunks; ++i) {
    arch::Packed16x2 pairs[kChunkPairs];
#pragma unroll
    for (int pair = 0; pair < kChunkPairs; ++pair) {
      const float factor = kNeedsPrescale ? prescale.factor : 1;
      const float low = chunks[i].values[Traits::get_column(2 * pair)] * factor;
      const float high = chunks[i].values[Traits::get_column(2 * pair + 1)] * factor;
      pairs[pair] = Operand::pack_operand(low, high);
      const float2 rounded = Operand::unpack(pairs[pair]);
      if (is_lo_part) pairs[pair] = Operand::pack_operand(low - rounded.x, high - rounded.y);
    }
    const int chunk_index = i * arch::kWarpSize + arch::get_lane_index();
    if (chunk_index < kChunks) operands[chunk_index] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
  return kNeedsPrescale ? prescale.inverse : 1;
}

/// One wave's rows. Each has kRowLanes lanes, and a lane has kLaneTokens adjacent tokens of a tile.
template <class Traits>
class OnlineSoftmax {
  using Operand = typename Traits::Operand;
  using Rescale = RescalePolicy<Operand>;

  /// The dequantizer's factor could overflow `logit_scale_`, so it is applied to the scores.
  static constexpr bool kDescalesScores = Traits::Operands::kScaling == Scaling::block_e8m0;

 public:
  /// Also stores the wave's rows of `storage.query`.
  __device__ __forceinline__ OnlineSoftmax(const KernelParams& params, const TileConfig& config,
                                           const WorkInfo& work, MainloopStorage<Traits>& storage,
                                           int wave)
      : wave_(wave), is_hi_lo_(is_hi_lo_query<typename Traits::Format>(params.call)) {
    const float logit_scale = get_logit_scale(
        params.call, kDescalesScores ? 1 : Traits::get_descale(params.call.segments[0].cache));
#pragma unroll 1
    for (int row_index = wave; row_index < kRows; row_index += kWaves) {
      const QueryRowInfo row = get_query_row(params, config, work, is_hi_lo_ ? wave : row_index);
      const float query_descale = store_query_row<Traits>(
          params, row, is_hi_lo_ && row_index != wave, storage.query[row_index]);
      if (row_index == get_row()) {
        mask_ = row.mask;
        logit_scale_ = logit_scale * query_descale;
      }
    }
  }

  /// Replaces the wave's rows of `storage.scores` by probabilities, and stores the rescale factors.
  __device__ __forceinline__ void compute_probs(MainloopStorage<Traits>& storage, int tile) {
    const int first_token = arch::get_lane_index() % kRowLanes * kLaneTokens;
    const auto read_scores = [&](int row) {
      return reinterpret_cast<const arch::Fp32x4&>(storage.scores[row][first_token]);
    };
    arch::Fp32x4 logits = read_scores(get_row());
    if (is_hi_lo_) logits += read_scores(get_row() ^ kWaves);
    if constexpr (kDescalesScores) logits *= Traits::Head::Dequantizer::kDescale;
    arch::sync_warp();  // `probs` overwrites the scores that the other row's lanes read

    const std::uint32_t visible_bits =
        mask_.get_tile_bits<std::uint32_t>(tile * kTileTokens + first_token) &
        storage.valid_masks[first_token / kMmaSize] >> first_token % kMmaSize;
    float lane_max = -INFINITY;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      logits[i] = (visible_bits >> i & 1) != 0 ? __fmul_rn(logits[i], logit_scale_) : -INFINITY;
      lane_max = fmaxf(lane_max, logits[i]);
    }

    float rescale_factor = 1;
    if (arch::vote_any(lane_max - row_max_ > Rescale::kRescaleThreshold)) [[unlikely]] {
      const float tile_max =
          arch::reduce_in_group<kRowLanes>(lane_max, [](float a, float b) { return fmaxf(a, b); });
      rescale_factor = Rescale::update_row_max(row_max_, tile_max);
    }
    if (first_token == 0) storage.rescale_factors[get_row()] = rescale_factor;

    arch::Fp32x4 probs{};
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) probs[i] = core::fast_exp2(logits[i] - row_max_);
    row_sum_ = fmaf(row_sum_, rescale_factor, (probs[0] + probs[1]) + (probs[2] + probs[3]));
#pragma unroll
    for (int part = 0; part < Traits::kProbParts; ++part) {
      const uint2 pairs{Operand::pack_operand(probs[0], probs[1]),
                        Operand::pack_operand(probs[2], probs[3])};
      storage.probs[get_row()][first_token / kLaneTokens][part] = pairs;
      const float2 first = Operand::unpack(pairs.x);
      const float2 second = Operand::unpack(pairs.y);
      probs -= arch::Fp32x4{first.x, first.y, second.x, second.y};
    }
  }

  /// Returns to all lanes the state of `row`, which must be one of the wave's.
  __device__ __forceinline__ core::SoftmaxState reduce_state(int row) const {
    const float row_sum =
        arch::reduce_in_group<kRowLanes>(row_sum_, [](float a, float b) { return a + b; });
    const int source_lane = row / kWaves * kRowLanes;
    return {arch::shuffle(row_max_, source_lane), arch::shuffle(row_sum, source_lane)};
  }

 private:
  __device__ __forceinline__ int get_row() const {
    return wave_ + arch::get_lane_index() / kRowLanes * kWaves;
  }

  int wave_;
  bool is_hi_lo_;
  core::RowMask mask_;
  float logit_scale_ = 0;
  float row_max_ = Rescale::kInitialRowMax;
  float row_sum_ = 0;  ///< this lane's partial sum
};

}  // namespace mixmla::hip::decode_mfma
