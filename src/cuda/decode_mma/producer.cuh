// Loader warps take turns at filling the ring, one tile each. They alone turn positions into rows.
#pragma once

#include <cstdint>

#include "cuda/arch/copy.cuh"
#include "cuda/decode_mma/shared_storage.cuh"

namespace mixmla::cuda::decode_mma {

template <class Traits>
class Producer {
 public:
  __device__ __forceinline__ Producer(const KernelParams& params, SharedStorage<Traits>& storage,
                                      int number)
      : params_(params), storage_(storage), tiles_to_skip_(number), iteration_(number) {
    stage_.advance(number);
  }

  __device__ __forceinline__ void run() {
    const core::DecodeParams& call = params_.call;
    for (arch::PipelineState<Traits::kDescriptors> cursor;; cursor.advance()) {
      storage_.descriptor_opened[cursor.index].wait(cursor.phase);
      const WorkDescriptor<Traits>& descriptor = storage_.descriptors[cursor.index];
      if (descriptor.tiles == WorkDescriptor<Traits>::kNoMoreWorks) return;
      const core::KvRange kv_range = descriptor.kv_range;
      const int end_tile = descriptor.begin_tile + descriptor.tiles;
      int tile = descriptor.begin_tile + tiles_to_skip_;
#pragma unroll 1
      for (; tile < end_tile; tile += Traits::kProducers) {
        const int position = tile * kTileTokens + lane_;
        load_tile(call.lookup.locate(kv_range, position));
        stage_.advance(Traits::kProducers);
      }
      tiles_to_skip_ = tile - end_tile;
      storage_.descriptor_empty[cursor.index].arrive();
    }
  }

 private:
  /// Each lane brings the place of one token.
  __device__ __forceinline__ void load_tile(core::RowLocation location) {
    const core::Cache& cache = params_.call.cache;
    const bool valid = location.kind == core::RowLocation::Kind::row;
    const std::uint32_t present_mask = __ballot_sync(arch::kFullMask, valid);
    const bool out_of_range =
        __any_sync(arch::kFullMask, location.kind == core::RowLocation::Kind::out_of_range);

    pace();

    // Scales come through registers: their rows are too short and unaligned for a copy, and they
    // must be widened and transposed anyway.
    std::uint32_t scales[Traits::kBlockPairs] = {};
    if (Traits::kE8m0BlockScales && valid) fetch_scales(cache.row_scales(location), scales);

    if constexpr (Traits::kTileEach) wait_own_tile();
    Stage<Traits>& stage = storage_.stages[stage_.index];
    arch::Mbarrier& full = storage_.stage_full[stage_.index];
    storage_.stage_empty[stage_.index].wait(stage_.phase ^ 1);
    copy_rows(stage, full, cache.row(location), present_mask);
    if (present_mask != arch::kFullMask) clear_rows(stage, ~present_mask);

    if constexpr (Traits::kE8m0BlockScales) {
#pragma unroll
      for (int pair = 0; pair < Traits::kBlockPairs; ++pair) {
        auto* by_n_tile =
            reinterpret_cast<arch::Packed16x2*>(&stage.multipliers[pair][lane_ % kNTileTokens]);
        by_n_tile[lane_ / kNTileTokens] = E2m1Dequantizer::multipliers(scales[pair]);
      }
    }
    if (lane_ == 0) {
      stage.valid = present_mask;
      stage.out_of_range = out_of_range;
    }
    full.arrive();
  }

  /// The loader frees that tile's stage too, or the barrier could be two phases on before it looks.
  __device__ __forceinline__ void wait_own_tile() {
    if (in_flight_.index >= 0) {
      storage_.stage_full[in_flight_.index].wait(in_flight_.phase);
      storage_.stage_empty[in_flight_.index].arrive();
    }
    in_flight_ = stage_;
  }

  /// Memory serves requests roughly in order. If all blocks asked for a whole ring at once, some
  /// would get their first tile last, and could not catch up. So the first round is spread out.
  __device__ __forceinline__ void pace() {
    // A little over twice the rate at which a block gets its bytes, or can work through a tile.
    constexpr unsigned kCyclesPerTile = std::max(Traits::kTileBytes / 32, 480);
    if (iteration_ >= Traits::kStages) return;
    if (iteration_ < Traits::kProducers) first_cycle_ = clock();
    arch::spin_for_cycles(first_cycle_, min(iteration_, Traits::kProducers) * kCyclesPerTile);
    iteration_ += Traits::kProducers;
  }

  /// Two to a word.
  __device__ __forceinline__ void fetch_scales(const std::uint8_t* row,
                                               std::uint32_t (&scales)[Traits::kBlockPairs]) const {
    const std::int64_t stride = params_.call.cache.scale_block_stride;
    if (Traits::kBlocks % 2 == 0 && stride == 1 && reinterpret_cast<std::uintptr_t>(row) % 2 == 0) {
#pragma unroll
      for (int pair = 0; pair < Traits::kBlockPairs; ++pair) {
        scales[pair] = reinterpret_cast<const std::uint16_t*>(row)[pair];
      }
    } else {
#pragma unroll
      for (int block = 0; block < Traits::kBlocks; ++block, row += stride) {
        scales[block / 2] |= *row << block % 2 * 8;
      }
    }
  }

#if __CUDA_ARCH__ >= 900
  /// One bulk copy for each run of rows that are neighbours in memory.
  __device__ __forceinline__ void copy_rows(Stage<Traits>& stage, arch::Mbarrier& full,
                                            const std::uint8_t* row, std::uint32_t valid) const {
    const int lane = lane_;
    const auto address = reinterpret_cast<std::uintptr_t>(row);
    const bool adjacent =
        address == __shfl_up_sync(arch::kFullMask, address, 1) + Traits::kRowBytes;
    const std::uint32_t followers = __ballot_sync(arch::kFullMask, adjacent) & valid & valid << 1;
    if (lane == 0) arch::expect_tx(full, __popc(valid) * Traits::kRowBytes);
    if ((valid & ~followers) >> lane & 1) {
      const int run_rows = __ffs(~(followers >> lane >> 1));
      arch::cp_async_bulk(stage.rows[lane], row, run_rows * Traits::kRowBytes, full,
                          arch::make_l2_policy(gridDim.y == 1));
    }
  }
#else
  /// The whole warp copies each row.
  __device__ __forceinline__ void copy_rows(Stage<Traits>& stage, arch::Mbarrier& full,
                                            const std::uint8_t* row, std::uint32_t valid) const {
#pragma unroll 4
    for (int token = 0; token < kTileTokens; ++token) {
      const auto* source = reinterpret_cast<const std::uint8_t*>(
          __shfl_sync(arch::kFullMask, reinterpret_cast<std::uintptr_t>(row), token));
      if ((valid >> token & 1) == 0) continue;
      for_each_vector(
          [&](int byte) { arch::cp_async_16(&stage.rows[token][byte], source + byte); });
    }
    arch::cp_async_arrive(full);
  }
#endif

  /// A weight of zero would not silence whatever an absent token's row held before: 0 * NaN is NaN.
  __device__ __forceinline__ static void clear_rows(Stage<Traits>& stage, std::uint32_t absent) {
    for (; absent != 0; absent &= absent - 1) {
      std::uint8_t* row = stage.rows[__ffs(absent) - 1];
      for_each_vector([&](int byte) { *reinterpret_cast<uint4*>(row + byte) = {}; });
    }
    arch::fence_proxy_async();
  }

  /// Calls `visit` with the offset of each of this lane's 16-byte parts of a row.
  template <class Visit>
  __device__ __forceinline__ static void for_each_vector(Visit visit) {
#pragma unroll
    for (int first = 0; first < Traits::kRowBytes; first += 16 * arch::kWarpSize) {
      const int byte = first + 16 * arch::get_lane_index();
      if (byte < Traits::kRowBytes) visit(byte);
    }
  }

  const KernelParams& params_;
  SharedStorage<Traits>& storage_;
  unsigned lane_ = arch::keep_in_register(arch::get_lane_index());
  int tiles_to_skip_;  ///< other loaders' tiles before this one's next
  int iteration_;      ///< the number of that tile in the block, during the first round
  unsigned first_cycle_ = 0;
  arch::PipelineState<Traits::kStages> stage_;
  arch::PipelineState<Traits::kStages> in_flight_{-1};  ///< this loader's last tile
};

}  // namespace mixmla::cuda::decode_mma
