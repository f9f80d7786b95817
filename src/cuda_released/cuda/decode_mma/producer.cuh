// Producer warps fill the pipeline stages round-robin, one tile each. They translate token
// positions to cache rows, so the other roles never see the index.
#pragma once

#include <cstdint>

#include "cuda_released/cuda/arch/copy.cuh"
#include "cuda_released/cuda/decode_mma/shared_storage.cuh"

namespace mixmla::released::cuda::decode_mma {

template <class Traits>
class Producer {
 public:
  __device__ __forceinline__ Producer(const KernelParams& params, SharedStorage<Traits>& storage,
                                      int producer_index)
      : params_(params),
        storage_(storage),
        tiles_to_skip_(producer_index),
        iteration_(producer_index) {
    stage_state_.advance(producer_index);
  }

  __device__ __forceinline__ void run() {
    const core::DecodeParams& call = params_.call;
    for (arch::PipelineState<Traits::kDescriptors> descriptor_state;; descriptor_state.advance()) {
      storage_.kv_range_ready[descriptor_state.index].wait(descriptor_state.phase);
      const WorkDescriptor<Traits>& descriptor = storage_.descriptors[descriptor_state.index];
      if (descriptor.num_tiles == WorkDescriptor<Traits>::kEndOfWork) return;
      const core::KvRange kv_range = descriptor.kv_range;
      const int end_tile = descriptor.begin_tile + descriptor.num_tiles;
      int tile = descriptor.begin_tile + tiles_to_skip_;
#pragma unroll 1
      for (; tile < end_tile; tile += Traits::kProducers) {
        const int position = tile * kTileTokens + lane_;
        load_tile(call.lookup.locate(kv_range, position));
        stage_state_.advance(Traits::kProducers);
      }
      tiles_to_skip_ = tile - end_tile;
      storage_.descriptor_empty[descriptor_state.index].arrive();
    }
  }

 private:
  /// Each lane passes the location of one token.
  __device__ __forceinline__ void load_tile(core::RowLocation location) {
    const core::Cache& cache = params_.call.cache;
    const bool is_valid = location.kind == core::RowLocation::Kind::row;
    const std::uint32_t valid_mask = __ballot_sync(arch::kFullMask, is_valid);
    const bool out_of_range =
        __any_sync(arch::kFullMask, location.kind == core::RowLocation::Kind::out_of_range);

    throttle_startup();

    // Scales are loaded through registers: their rows are too short and unaligned for an
    // asynchronous copy, and they must be converted and transposed anyway.
    std::uint32_t scales[Traits::kScaleBlockPairs] = {};
    if (Traits::kE8m0BlockScales && is_valid) load_scales(cache.row_scales(location), scales);

    if constexpr (Traits::kOneTilePerProducer) wait_previous_tile();
    Stage<Traits>& stage = storage_.stages[stage_state_.index];
    arch::Mbarrier& full_barrier = storage_.stage_full[stage_state_.index];
    storage_.stage_empty[stage_state_.index].wait(stage_state_.phase ^ 1);
    copy_rows(stage, full_barrier, cache.row(location), valid_mask);
    if (valid_mask != arch::kFullMask) clear_rows(stage, ~valid_mask);

    if constexpr (Traits::kE8m0BlockScales) {
#pragma unroll
      for (int pair = 0; pair < Traits::kScaleBlockPairs; ++pair) {
        auto* n_tile_multipliers =
            reinterpret_cast<arch::Packed16x2*>(&stage.multipliers[pair][lane_ % kNTileTokens]);
        n_tile_multipliers[lane_ / kNTileTokens] =
            E2m1Dequantizer::make_multiplier_pair(scales[pair]);
      }
    }
    if (lane_ == 0) {
      stage.valid_mask = valid_mask;
      stage.out_of_range = out_of_range;
    }
    full_barrier.arrive();
  }

  /// Waits for this producer's previous tile. The producer also arrives on that tile's
  /// `stage_empty`, or `stage_full` could advance two phases before it is polled.
  __device__ __forceinline__ void wait_previous_tile() {
    if (in_flight_state_.index >= 0) {
      storage_.stage_full[in_flight_state_.index].wait(in_flight_state_.phase);
      storage_.stage_empty[in_flight_state_.index].arrive();
    }
    in_flight_state_ = stage_state_;
  }

  /// Staggers the first kStages tiles. Memory serves requests roughly in order: if all blocks
  /// requested every stage at once, some would get their first tile last and could not catch up.
  __device__ __forceinline__ void throttle_startup() {
    // A little over twice the rate at which a block can load or process tiles.
    constexpr unsigned kCyclesPerTile = std::max(Traits::kTileBytes / 32, 480);
    if (iteration_ >= Traits::kStages) return;
    if (iteration_ < Traits::kProducers) start_cycle_ = clock();
    arch::spin_for_cycles(start_cycle_, min(iteration_, Traits::kProducers) * kCyclesPerTile);
    iteration_ += Traits::kProducers;
  }

  /// Loads a row's e8m0 scales, two per word of `scales`.
  __device__ __forceinline__ void load_scales(
      const std::uint8_t* row, std::uint32_t (&scales)[Traits::kScaleBlockPairs]) const {
    const std::int64_t stride = params_.call.cache.scale_block_stride;
    if (Traits::kScaleBlocks % 2 == 0 && stride == 1 &&
        reinterpret_cast<std::uintptr_t>(row) % 2 == 0) {
#pragma unroll
      for (int pair = 0; pair < Traits::kScaleBlockPairs; ++pair) {
        scales[pair] = reinterpret_cast<const std::uint16_t*>(row)[pair];
      }
    } else {
#pragma unroll
      for (int block = 0; block < Traits::kScaleBlocks; ++block, row += stride) {
        scales[block / 2] |= *row << block % 2 * 8;
      }
    }
  }

#if __CUDA_ARCH__ >= 900
  /// Issues one TMA bulk copy for each run of rows that are contiguous in memory.
  __device__ __forceinline__ void copy_rows(Stage<Traits>& stage, arch::Mbarrier& full_barrier,
                                            const std::uint8_t* row,
                                            std::uint32_t valid_mask) const {
    const int lane = lane_;
    const auto address = reinterpret_cast<std::uintptr_t>(row);
    const bool is_adjacent =
        address == __shfl_up_sync(arch::kFullMask, address, 1) + Traits::kRowBytes;
    const std::uint32_t continuation_mask =
        __ballot_sync(arch::kFullMask, is_adjacent) & valid_mask & valid_mask << 1;
    if (lane == 0) arch::expect_tx(full_barrier, __popc(valid_mask) * Traits::kRowBytes);
    if ((valid_mask & ~continuation_mask) >> lane & 1) {
      const int run_rows = __ffs(~(continuation_mask >> lane >> 1));
      arch::cp_async_bulk(stage.rows[lane], row, run_rows * Traits::kRowBytes, full_barrier,
                          arch::make_l2_policy(gridDim.y == 1));
    }
  }
#else
  /// All lanes copy each row together, with cp.async.
  __device__ __forceinline__ void copy_rows(Stage<Traits>& stage, arch::Mbarrier& full_barrier,
                                            const std::uint8_t* row,
                                            std::uint32_t valid_mask) const {
#pragma unroll 4
    for (int token = 0; token < kTileTokens; ++token) {
      const auto* source = reinterpret_cast<const std::uint8_t*>(
          __shfl_sync(arch::kFullMask, reinterpret_cast<std::uintptr_t>(row), token));
      if ((valid_mask >> token & 1) == 0) continue;
      for_each_vector([&](int byte_offset) {
        arch::cp_async_16(&stage.rows[token][byte_offset], source + byte_offset);
      });
    }
    arch::cp_async_arrive(full_barrier);
  }
#endif

  /// Zeroes the rows in `invalid_mask`. A probability of zero would not mask stale data: 0 * NaN is
  /// NaN.
  __device__ __forceinline__ static void clear_rows(Stage<Traits>& stage,
                                                    std::uint32_t invalid_mask) {
    for (; invalid_mask != 0; invalid_mask &= invalid_mask - 1) {
      std::uint8_t* row = stage.rows[__ffs(invalid_mask) - 1];
      for_each_vector([&](int byte_offset) { *reinterpret_cast<uint4*>(row + byte_offset) = {}; });
    }
    arch::fence_proxy_async();
  }

  /// Calls `visit` with the byte offset of each of this lane's 16-byte vectors in a row.
  template <class Visitor>
  __device__ __forceinline__ static void for_each_vector(Visitor visit) {
#pragma unroll
    for (int base_offset = 0; base_offset < Traits::kRowBytes;
         base_offset += 16 * arch::kWarpSize) {
      const int byte_offset = base_offset + 16 * arch::get_lane_index();
      if (byte_offset < Traits::kRowBytes) visit(byte_offset);
    }
  }

  const KernelParams& params_;
  SharedStorage<Traits>& storage_;
  unsigned lane_ = arch::keep_in_register(arch::get_lane_index());
  int tiles_to_skip_;  ///< other producers' tiles before this one's next tile
  int iteration_;      ///< that tile's index in the block, while below kStages
  unsigned start_cycle_ = 0;
  arch::PipelineState<Traits::kStages> stage_state_;
  arch::PipelineState<Traits::kStages> in_flight_state_{-1};  ///< this producer's last tile
};

}  // namespace mixmla::released::cuda::decode_mma
