// The scale policy: how a format's block scales get from the cache into the MMA kernel's GEMMs.
//
// A policy has a part for each role:
//   RowScales     a producer lane loads its token's scales, checks their range, and stores what the
//                 consumers need in the stage's `StageStorage`
//   Multipliers   a lane reads the multipliers that its dequantizer applies, a word per N tile
//   GroupScales   a softmax lane reads the fp32 scales of its two tokens, which it applies to the
//                 partial scores and the probabilities of kGroups column groups
#pragma once

#include <cstdint>

#include "cuda/decode_mma/tile_shape.cuh"
#include "gpu/dequantize.cuh"
#include "gpu/fp32_fallback.cuh"

namespace mixmla::cuda::decode_mma {

/// For formats without block scales. The other policies override parts of it.
struct NoBlockScales {
  static constexpr bool kHasBlockScales = false;
  static constexpr int kGroups = 1;

  /// Whether dequantization, not memory, limits the mainloop.
  static constexpr bool kIsComputeBound = false;

  struct StageStorage {};

  struct RowScales {
    __device__ __forceinline__ void load(const core::Cache& /*cache*/,
                                         core::RowLocation /*location*/) {}
    __device__ __forceinline__ void store(StageStorage& /*stage*/, unsigned /*token*/) const {}
  };

  struct Multipliers {
    __device__ __forceinline__ Multipliers(const StageStorage& /*stage0*/, int /*column*/,
                                           int /*first_n_tile*/) {}
    template <class Words>
    __device__ __forceinline__ Words read(int /*stage_offset*/) const {
      return {};
    }
    template <class Dequantizer>
    __device__ __forceinline__ void dequantize(const std::uint32_t* words,
                                               arch::Packed16x2 /*multiplier_word*/,
                                               arch::Packed16x2* pairs) const {
      Dequantizer::dequantize(words, pairs);
    }
  };

  struct GroupScales {
    __device__ __forceinline__ void read(const std::uint8_t* /*even_row*/,
                                         const std::uint8_t* /*odd_row*/) {}
    /// Scales a value of the even and the odd token.
    __device__ __forceinline__ float2 apply(int /*group*/, float2 values) const { return values; }
  };

  __device__ __forceinline__ static void prefetch(const core::Cache& /*cache*/,
                                                  core::RowLocation /*location*/) {}
};

/// Powers of two in a separate tensor. The dequantizer applies them, exactly.
template <class Format, int kNumBlocks>
struct E8m0BlockScales : NoBlockScales {
  static_assert(Format::kScaleLocation == core::ScaleLocation::separate);
  static constexpr bool kHasBlockScales = true;
  static constexpr bool kIsComputeBound = true;
  static constexpr int kBlockPairs = (kNumBlocks + 1) / 2;

  struct StageStorage {
    /// [pair of blocks][token of an N tile]: a bf16 pair for each N tile.
    uint4 multipliers[kBlockPairs][kNTileTokens];
  };

  /// The scales are loaded through registers: their rows are too short and unaligned for an
  /// asynchronous copy, and they must be converted and transposed anyway.
  class RowScales {
   public:
    __device__ __forceinline__ void load(const core::Cache& cache, core::RowLocation location) {
      const std::uint8_t* code = cache.row_scales(location);
      const std::int64_t stride = cache.scale_block_stride;
      if (kNumBlocks % 2 == 0 && stride == 1 && reinterpret_cast<std::uintptr_t>(code) % 2 == 0) {
#pragma unroll
        for (int pair = 0; pair < kBlockPairs; ++pair)
          codes_[pair] = reinterpret_cast<const std::uint16_t*>(code)[pair];
      } else {
#pragma unroll
        for (int block = 0; block < kNumBlocks; ++block, code += stride)
          codes_[block / 2] |= *code << block % 2 * 8;
      }
    }

    __device__ __forceinline__ bool is_in_range() const {
      constexpr std::uint32_t kMinusMinCodes = (0x10000 - kMinE8m0Code) * 0x10001;
      std::uint32_t max_offsets = kMaxE8m0Offset * 0x10001;
#pragma unroll
      for (int pair = 0; pair < kBlockPairs; ++pair)
        max_offsets = arch::add_max_u16x2(get_pair(pair), kMinusMinCodes, max_offsets);
      return max_offsets == kMaxE8m0Offset * 0x10001;
    }

    __device__ __forceinline__ void store(StageStorage& stage, unsigned token) const {
#pragma unroll
      for (int pair = 0; pair < kBlockPairs; ++pair) {
        auto* const n_tiles =
            reinterpret_cast<arch::Packed16x2*>(&stage.multipliers[pair][token % kNTileTokens]);
        n_tiles[token / kNTileTokens] = E2m1Dequantizer::make_multiplier_pair(get_pair(pair));
      }
    }

   private:
    /// Returns two codes in 16 bits each. A last, single code is repeated.
    __device__ __forceinline__ std::uint32_t get_pair(int pair) const {
      return __byte_perm(codes_[pair], 0, 2 * pair + 1 < kNumBlocks ? 0x4140 : 0x4040);
    }

    std::uint32_t codes_[kBlockPairs] = {};  ///< two in the low bytes of each
  };

  class Multipliers {
   public:
    /// For the block of `column`, from N tile `first_n_tile` on.
    __device__ __forceinline__ Multipliers(const StageStorage& stage0, int column, int first_n_tile)
        : address_(arch::keep_in_register(&stage0
                                               .multipliers[column / Format::kBlockColumns / 2]
                                                           [arch::get_lane_index() / kQuadLanes]
                                               .x +
                                          first_n_tile)),
          selector_(
              arch::keep_in_register(column / Format::kBlockColumns % 2 == 0 ? 0x1010 : 0x3232)) {}

    template <class Words>
    __device__ __forceinline__ Words read(int stage_offset) const {
      return *reinterpret_cast<const Words*>(reinterpret_cast<const std::uint8_t*>(address_) +
                                             stage_offset);
    }

    template <class Dequantizer>
    __device__ __forceinline__ void dequantize(const std::uint32_t* words,
                                               arch::Packed16x2 multiplier_word,
                                               arch::Packed16x2* pairs) const {
      Dequantizer::dequantize(*words, arch::permute_bytes(multiplier_word, 0, selector_), pairs);
    }

   private:
    const arch::Packed16x2* address_;
    int selector_;  ///< broadcasts this lane's block out of a pair
  };

  __device__ __forceinline__ static void prefetch(const core::Cache& cache,
                                                  core::RowLocation location) {
    arch::prefetch_to_l2(cache.row_scales(location));
  }
};

/// Arbitrary values in the row. They are applied in fp32, since the softmax amplifies any rounding
/// of a key.
template <class Format, int kNumBlocks>
struct Fp32BlockScales : NoBlockScales {
  static_assert(Format::kScaleLocation == core::ScaleLocation::row && kNumBlocks == 4,
                "a row's scales are one float4");
  static constexpr bool kHasBlockScales = true;
  static constexpr int kGroups = kNumBlocks;

  __device__ __forceinline__ static float4 read_row(const std::uint8_t* row) {
    return *reinterpret_cast<const float4*>(row + Format::kScalesOffset);
  }

  /// The scales reach the stage with their row; this copy is only for the range check.
  struct RowScales : NoBlockScales::RowScales {
    float4 scales{};

    __device__ __forceinline__ void load(const core::Cache& cache, core::RowLocation location) {
      scales = read_row(cache.row(location));
    }
    __device__ __forceinline__ bool is_in_range() const {
      return is_scale_in_range(scales.x) & is_scale_in_range(scales.y) &
             is_scale_in_range(scales.z) & is_scale_in_range(scales.w);
    }
  };

  class GroupScales {
   public:
    __device__ __forceinline__ void read(const std::uint8_t* even_row,
                                         const std::uint8_t* odd_row) {
      const float4 even = read_row(even_row);
      const float4 odd = read_row(odd_row);
      scales_[0] = {even.x, odd.x};
      scales_[1] = {even.y, odd.y};
      scales_[2] = {even.z, odd.z};
      scales_[3] = {even.w, odd.w};
    }

    __device__ __forceinline__ float2 apply(int group, float2 values) const {
      return {values.x * scales_[group].x, values.y * scales_[group].y};
    }

   private:
    float2 scales_[kGroups];
  };
};

template <class Format, int kNumBlocks, Scaling kScaling = OperandTraits<Format>::kScaling>
using BlockScales =
    std::conditional_t<kScaling == Scaling::block_e8m0, E8m0BlockScales<Format, kNumBlocks>,
                       std::conditional_t<kScaling == Scaling::block_fp32,
                                          Fp32BlockScales<Format, kNumBlocks>, NoBlockScales>>;

}  // namespace mixmla::cuda::decode_mma
