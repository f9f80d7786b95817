// The main loop of a Task. For each KV tile it runs the QK GEMM, the online softmax and the PV
// GEMM. The GEMMs use AMX if the instruction set has it and bf16 holds the operands, and otherwise
// fp32.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/kernels.hpp"
#include "cpu/simd/context.hpp"
#include "cpu/simd/fp32_gemms.hpp"
#include "cpu/simd/kv_tile.hpp"
#include "cpu/simd/online_softmax.hpp"

#ifdef MIXMLA_AMX_GEMMS
#include "cpu/simd/amx_gemms.hpp"
#endif

namespace mixmla::cpu::MIXMLA_ISA {

class Mainloop {
 public:
  Mainloop(const DecodeParams& call, const Task& task, const Scratch& scratch, Partial result)
      : context_(call, task, scratch, result), result_(result) {}

  /// Leaves `result.acc_o` divided by get_descale of the segment's cache.
  void run() {
    const int num_rows = context_.task.num_rows;
    std::fill(context_.acc_o.at(0, 0), context_.acc_o.at(num_rows, 0), 0.0F);
    if (context_.kv_range.begin < context_.kv_range.end) run_tiles();
    for (int row = 0; row < num_rows; ++row) result_.states[row] = softmax_.get_state(row);
  }

 private:
  void run_tiles() {
#ifdef MIXMLA_AMX_GEMMS
    if (try_run_tiles_on_amx()) return;
#endif
    for_each_tile([&](const KvTile& tile, int position, Prefetcher& prefetcher) {
      run_tile_in_fp32(tile, position, prefetcher);
    });
  }

#ifdef MIXMLA_AMX_GEMMS
  /// Returns false, before any tile is processed, if the task should use fp32.
  bool try_run_tiles_on_amx() {
    // A sequence of one tile would gain little, and fp32 returns a single token's value exactly.
    if (context_.sequence.length <= kTileTokens) return false;
    AmxGemms gemms(context_);
    if (!gemms.try_stage_query()) return false;
    bool is_exact = true;  // after one tile that bf16 cannot hold, all later tiles use fp32
    for_each_tile([&](const KvTile& tile, int position, Prefetcher& prefetcher) {
      is_exact = is_exact && gemms.try_compute_qk(tile, position, prefetcher);
      if (!is_exact) return run_tile_in_fp32(tile, position, prefetcher);
      softmax_.compute_probs(position, tile.num_tokens);
      gemms.accumulate_pv(tile.num_tokens, prefetcher);
    });
    return true;
  }
#endif

  void run_tile_in_fp32(const KvTile& tile, int position, Prefetcher& prefetcher) {
    fp32_gemms_.compute_qk(tile, prefetcher);
    softmax_.compute_probs(position, tile.num_tokens);
    fp32_gemms_.accumulate_pv(tile.num_tokens, prefetcher);
  }

  /// Calls `body(tile, position, prefetcher)`, where `prefetcher` is for the next tile.
  template <class Body>
  void for_each_tile(const Body& body) const {
    const int end = context_.kv_range.end;
    std::array<KvTile, 2> tiles;
    int position = context_.kv_range.begin;
    tiles[0].locate_rows(context_.segment, context_.sequence, position, end);
    for (int stage = 0; position < end; position += kTileTokens, stage ^= 1) {
      KvTile& next = tiles[stage ^ 1];
      next.locate_rows(context_.segment, context_.sequence, position + kTileTokens, end);
      Prefetcher prefetcher(next, context_.row_bytes);
      if (tiles[stage].num_tokens > 0) body(tiles[stage], position, prefetcher);
    }
  }

  TaskContext context_;
  Partial result_;
  OnlineSoftmax softmax_{context_};
  Fp32Gemms fp32_gemms_{context_};
};

}  // namespace mixmla::cpu::MIXMLA_ISA
