// The QK and PV GEMMs in fp32, for any input on any CPU. Their operands in Scratch:
//
//   query  [vectors, columns / 2, lanes]  scaled; a vector holds two columns of kLanes / 2 rows
//   tile   [tokens, columns]              dequantized once for both GEMMs
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/formats/formats.hpp"
#include "core/macros.hpp"
#include "cpu/kernels.hpp"
#include "cpu/simd/cache_row.hpp"
#include "cpu/simd/context.hpp"
#include "cpu/simd/kv_tile.hpp"
#include "cpu/simd/microkernel.hpp"
#include "cpu/simd/vector.hpp"

namespace mixmla::cpu::MIXMLA_ISA {

class Fp32Gemms {
 public:
  explicit Fp32Gemms(const TaskContext& context)
      : context_(context),
        num_query_vectors_(core::ceil_div(context.task.num_rows, kRowsPerVector)) {}

  /// scores = tile x query
  void compute_qk(const KvTile& tile, Prefetcher& prefetcher) {
    if (!is_query_staged_) stage_query();
    for_each_block<kQkTokens>(0, tile.num_tokens, [&](int first, auto num_tokens) {
      core::visit(context_.segment.cache.format, [&]<class Traits>(Traits) {
        for (int token = first; token < first + num_tokens; ++token) {
          load_row<Traits>(context_.segment.cache, tile.rows[token], get_kv_tile().at(token, 0));
        }
      });
      for_each_block<2>(0, num_query_vectors_, [&](int vector, auto num_vectors) {
        compute_qk_block<decltype(num_tokens)::value, num_vectors()>(first, vector, prefetcher);
      });
    });
  }

  /// acc_o += probs x the tile of the last compute_qk.
  void accumulate_pv(int num_tokens, Prefetcher& prefetcher) const {
    // SSE2 has no FMA, so it needs one more register for the product.
    constexpr int kVectors = kRegisters == 32 ? 4 : kLanes == 8 ? 3 : 2;
    constexpr int kRows = kAccumulators / kVectors;
    const int num_vectors = context_.segment.cache.latent_dim / kLanes;

    static_assert(std::ranges::all_of(
        core::kDims, [](core::Dims dims) { return dims.latent_dim % (4 * kLanes) == 0; }));
    for_each_block<kVectors, kVectors == 3 ? 1 : kVectors>(
        0, num_vectors, [&](int vector, auto width) {
          for_each_block<kRows>(0, context_.task.num_rows, [&](int row, auto height) {
            prefetcher.advance<kLinesPerValueBlock>();
            accumulate_pv_block<height(), decltype(width)::value>(num_tokens, row, vector * kLanes);
          });
        });
  }

 private:
  /// Each query row has two lanes, for an even and an odd column. With one lane, 16 heads would be
  /// a single AVX-512 vector, and every FMA would need its own load.
  static constexpr int kRowsPerVector = kLanes / 2;

  /// Tokens in one QK block, which runs directly after they are dequantized into L1.
  static constexpr int kQkTokens = kAccumulators / 2;

  Matrix get_query() const { return {context_.scratch.query, core::kMaxWidth * kRowsPerVector}; }
  Matrix get_kv_tile() const { return {context_.scratch.tile, kTileStride}; }

  void stage_query() {
    const float scale = context_.logit_scale;
    for (int row = 0; row < num_query_vectors_ * kRowsPerVector; ++row) {
      std::array<float, core::kMaxWidth> values{};
      context_.load_query(row, values.data());
      for (float& value : values) value *= scale;
      float* const lanes = get_query().at(row / kRowsPerVector, row % kRowsPerVector * 2);
      for (int column = 0; column < core::kMaxWidth; column += 2) {
        std::copy_n(&values[column], 2, lanes + column * kRowsPerVector);
      }
    }
    is_query_staged_ = true;
  }

  /// Not inlined, so that every vector register is available to the block.
  template <int kTokens, int kVectors>
  [[gnu::noinline]] void compute_qk_block(int first_token, int first_vector,
                                          Prefetcher& prefetcher) const {
    const float* keys = get_kv_tile().at(first_token, 0);
    const float* const keys_end = keys + context_.segment.cache.width();
    const float* queries = get_query().at(first_vector, 0);
    RegisterBlock<kTokens, kVectors> block;
    while (keys != keys_end) {
      prefetcher.advance<kLinesPerPanel>();
#pragma GCC unroll 1
      for (int step = 0; step < kPanelColumns / 2; ++step, keys += 2, queries += kLanes) {
        block.add_outer_product(
            [&](int token) { return splat_pair(keys + token * kTileStride); },
            [&](int vector) { return load(queries + vector * get_query().stride); });
      }
    }
    // If kVectors is 1, the second half of the stored vector falls on padding rows.
    static_for<kTokens>([&](int token) {
      store(context_.scores.at(first_token + token, first_vector * kRowsPerVector),
            add_pairs(block.acc[token].front(), block.acc[token].back()));
    });
  }

  /// Lanes are columns. Each tile accumulates from zero, so that its small probs are not rounded
  /// away against a large `acc_o`. Not inlined, because GCC would then spill an accumulator.
  template <int kRows, int kVectors>
  [[gnu::noinline]] void accumulate_pv_block(int num_tokens, int first_row, int column) const {
    const std::int64_t probs_stride = context_.scores.stride;
    const float* probs = context_.scores.at(0, first_row);
    const float* values = get_kv_tile().at(0, column);
    const float* const end = get_kv_tile().at(num_tokens, column);
    RegisterBlock<kRows, kVectors> block;
#pragma GCC unroll 1
    do {
      block.add_outer_product([&](int row) { return splat(probs[row]); },
                              [&](int vector) { return load(values + vector * kLanes); });
      probs += probs_stride;
      values += kTileStride;
    } while (values != end);

    const Matrix acc_o{context_.acc_o.at(first_row, column), context_.acc_o.stride};
    static_for<kRows>([&](int row) {
      static_for<kVectors>([&](int vector) {
        float* const dst = acc_o.at(row, vector * kLanes);
        store(dst, load(dst) + block.acc[row][vector]);
      });
    });
  }

  const TaskContext& context_;
  int num_query_vectors_;
  bool is_query_staged_ = false;  ///< stays false if every tile uses AMX
};

}  // namespace mixmla::cpu::MIXMLA_ISA
