// The QK and PV GEMMs on AMX, which multiplies bf16 and accumulates in fp32. Each prob is split
// into a hi and a lo bf16. A query or a tile that bf16 cannot hold exactly falls back to fp32.
//
// A tile register (TMM) has 16 rows of 16 words, each a float or a Bf16x2. A block is 32 tokens, a
// group is 16 query rows, and a strip is 64 columns. The packed operands, in TMMs:
//
//   query   [groups, panels]     a TMM row is two columns of each query row
//   keys    [2, panels, 2]       a TMM row is one panel of one token of the block
//   probs   [groups, blocks, 2]  a TMM row is one query row's probs for the block
//   values  [2, blocks, 4]       a TMM row is a quarter of the strip, for two tokens
//
// Traffic between L1 and L2 costs more than dequantizing twice. Keys and values are therefore
// packed one strip ahead of their use, and stay in L1.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "core/formats/formats.hpp"
#include "core/macros.hpp"
#include "cpu/kernels.hpp"
#include "cpu/simd/amx_packing.hpp"
#include "cpu/simd/cache_row.hpp"
#include "cpu/simd/context.hpp"
#include "cpu/simd/kv_tile.hpp"
#include "cpu/simd/microkernel.hpp"
#include "cpu/simd/vector.hpp"

namespace mixmla::cpu::MIXMLA_ISA {

/// Configures the eight TMMs for the lifetime of the object. TMMs 0 to 3 are the accumulators.
class AmxRegisters {
 public:
  AmxRegisters() {
    struct Config {
      std::uint8_t palette = 1;
      std::array<std::uint8_t, 15> reserved{};
      std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
      std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Config kConfig;
    _tile_loadconfig(&kConfig);
  }
  AmxRegisters(const AmxRegisters&) = delete;
  AmxRegisters& operator=(const AmxRegisters&) = delete;
  ~AmxRegisters() { _tile_release(); }

  MIXMLA_INLINE static void zero_accumulators() {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }

  /// A compiler barrier for both sides of TMM loads: GCC does not know that they read memory.
  MIXMLA_INLINE static void fence() { std::atomic_signal_fence(std::memory_order_seq_cst); }
};

class AmxGemms {
 public:
  explicit AmxGemms(const TaskContext& context)
      : context_(context),
        cache_(context.segment.cache),
        num_groups_(context.count_padded_rows() / kTmmRows) {
    const core::FormatInfo& format = core::get_format_info(cache_.format);
    is_plain_bf16_ = format.get_storage_dtype() == DType::bf16 && !format.is_quantized();
  }

  /// Returns false if the query or the cache needs more precision than bf16.
  bool try_stage_query() const {
    if (core::get_format_info(cache_.format).element == DType::fp16) return false;
    Bf16Packer<1> packer(cache_);
    const Matrix rows{context_.scratch.query_rows, core::kMaxWidth};
    for (int group = 0; group < num_groups_; ++group) {
      for (int row = 0; row < kTmmRows; ++row)
        context_.load_query(group * kTmmRows + row, rows.at(row, 0));
      for (int column = 0; column < cache_.width(); column += kPanelColumns) {
        store_transposed(get_packed_query(group, column),
                         [&](int row) { return packer.pack_floats(rows.at(row, column)); });
      }
    }
    return packer.is_exact();
  }

  /// scores = tile x query. Returns false, with invalid scores, unless bf16 holds the tile exactly.
  bool try_compute_qk(const KvTile& tile, int position, Prefetcher& prefetcher) {
    // The first tile was not prefetched, and the hardware prefetcher does not follow strips.
    if (position == context_.kv_range.begin) Prefetcher(tile, context_.row_bytes).prefetch_all();
    // Pads the last block with copies of the last token.
    for (int token = 0; token < kTileTokens; ++token)
      rows_[token] = tile.rows[std::min(token, tile.num_tokens - 1)];
    bool is_exact = true;
    for (int first = 0; is_exact && first < tile.num_tokens; first += kBlockTokens) {
      for_each_block<2>(0, num_groups_, [&](int group, auto num_groups) {
        is_exact &= compute_qk_block<num_groups()>(first, group, prefetcher);
      });
    }
    const float scale = context_.logit_scale;
    float* const end = context_.scores.at(tile.num_tokens, 0);
    for (float* dst = context_.scores.data; is_exact && dst != end; dst += kLanes)
      store(dst, load(dst) * scale);
    return is_exact;
  }

  /// acc_o += probs x the tile of the last try_compute_qk.
  void accumulate_pv(int num_tokens, Prefetcher& prefetcher) const {
    const int num_blocks = core::ceil_div(num_tokens, kBlockTokens);
    std::fill(context_.scores.at(num_tokens, 0), context_.scores.at(num_blocks * kBlockTokens, 0),
              0.0F);
    for (int block = 0; block < num_blocks; ++block) {
      pack_values(block, 0);
      for (int group = 0; group < num_groups_; ++group) pack_probs(group, block);
    }
    for (int column = 0; column < cache_.latent_dim; column += kStripColumns) {
      for (int group = 0; group < num_groups_; ++group) {
        AmxRegisters::zero_accumulators();
        for (int block = 0; block < num_blocks; ++block) {
          accumulate_pv_block(group, block, column, prefetcher);
          if (group == 0 && column + kStripColumns < cache_.latent_dim)
            pack_values(block, column + kStripColumns);
        }
        add_accumulators(group, column, prefetcher);
      }
    }
  }

 private:
  static constexpr int kTmmRows = 16;
  static constexpr int kTmmWords = kTmmRows * kTmmRows;
  static constexpr int kTmmRowBytes = kTmmRows * sizeof(Bf16x2);
  static constexpr int kBlockTokens = 2 * kTmmRows;
  static constexpr int kBlocksPerTile = kTileTokens / kBlockTokens;
  static_assert(kTileTokens % kBlockTokens == 0);
  static_assert(kTmmRows == kRowGroup && kStripColumns == 2 * kPanelColumns);

  // A bf16 cache is nearly memory-bound, so every stage prefetches part of the next tile.
  static constexpr int kLinesPerKeyTmm = 6;
  static constexpr int kLinesPerValueTmm = 9;
  static constexpr int kLinesPerAccRow = 3;

  Bf16x2* get_packed_query(int group, int column) const {
    return context_.scratch.packed_query +
           (group * core::kMaxWidth + column) / kPanelColumns * kTmmWords;
  }
  Bf16x2* get_packed_keys(int column) const {
    return context_.scratch.packed_keys + column / kPanelColumns % 4 * 2 * kTmmWords;
  }
  Bf16x2* get_packed_probs(int group, int block) const {
    return context_.scratch.packed_probs + (group * kBlocksPerTile + block) * 2 * kTmmWords;
  }
  Bf16x2* get_packed_values(int block, int column) const {
    return context_.scratch.packed_values +
           (column / kStripColumns % 2 * kBlocksPerTile + block) * 4 * kTmmWords;
  }

  /// Returns whether a TMM can load the 16 `rows` directly from the cache.
  bool can_load_in_place(const RowPointers* rows) const {
    const auto is_gap = [&](RowPointers row, RowPointers next) {
      return next.data - row.data != cache_.row_stride;
    };
    return is_plain_bf16_ && std::adjacent_find(rows, rows + kTmmRows, is_gap) == rows + kTmmRows;
  }

  /// Computes the scores of one block for kGroups groups. Returns whether bf16 holds the block.
  template <int kGroups>
  bool compute_qk_block(int first, int group, Prefetcher& prefetcher) const {
    const RowPointers* const rows = &rows_[first];
    const bool in_place = can_load_in_place(rows) && can_load_in_place(rows + kTmmRows);
    bool is_exact = in_place || pack_keys(rows, 0);
    AmxRegisters::zero_accumulators();
    for (int column = 0; column < cache_.width(); column += kPanelColumns) {
      if (!in_place && column % kStripColumns == 0 && column + kStripColumns < cache_.width())
        is_exact &= pack_keys(rows, column + kStripColumns);
      // TMMs 4 and 5 hold keys, and 6 and 7 queries.
      AmxRegisters::fence();
      _tile_loadd(6, get_packed_query(group, column), kTmmRowBytes);
      if (in_place) {
        prefetcher.advance<kLinesPerKeyTmm>();
        _tile_stream_loadd(4, rows[0].data + 2 * column, cache_.row_stride);
        prefetcher.advance<kLinesPerKeyTmm>();
        _tile_stream_loadd(5, rows[kTmmRows].data + 2 * column, cache_.row_stride);
      } else {
        prefetcher.advance<kLinesPerKeyTmm>();
        _tile_loadd(4, get_packed_keys(column), kTmmRowBytes);
        _tile_loadd(5, get_packed_keys(column) + kTmmWords, kTmmRowBytes);
      }
      AmxRegisters::fence();
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 5, 6);
      if constexpr (kGroups == 2) {
        _tile_loadd(7, get_packed_query(group + 1, column), kTmmRowBytes);
        _tile_dpbf16ps(2, 4, 7);
        _tile_dpbf16ps(3, 5, 7);
      }
    }
    const Matrix scores{context_.scores.at(first, group * kTmmRows), context_.scores.stride};
    const std::int64_t stride_bytes = scores.stride * std::int64_t{sizeof(float)};
    _tile_stored(0, scores.at(0, 0), stride_bytes);
    _tile_stored(1, scores.at(kTmmRows, 0), stride_bytes);
    if constexpr (kGroups == 2) {
      _tile_stored(2, scores.at(0, kTmmRows), stride_bytes);
      _tile_stored(3, scores.at(kTmmRows, kTmmRows), stride_bytes);
    }
    return is_exact;
  }

  /// Packs a block's strip, or the single panel that ends a row. Returns whether bf16 holds it.
  [[gnu::noinline, gnu::flatten]] bool pack_keys(const RowPointers* rows, int column) const {
    const auto pack_with = [&]<class Traits>(auto packer, Traits) {
      Bf16x2* const dst = get_packed_keys(column);
#pragma GCC unroll 2
      for (int token = 0; token < kBlockTokens; ++token) {
        const auto panels = packer.template pack<Traits>(rows[token], column);
        static_for<panels.size()>([&](int panel) {
          store(dst + panel * 2 * kTmmWords + token * kTmmRows, panels[panel]);
        });
      }
      return packer.is_exact();
    };
    return core::visit(cache_.format, [&](auto traits) {
      return column + kStripColumns <= cache_.width() ? pack_with(Bf16Packer<2>(cache_), traits)
                                                      : pack_with(Bf16Packer<1>(cache_), traits);
    });
  }

  [[gnu::noinline, gnu::flatten]] void pack_values(int block, int column) const {
    core::visit(cache_.format, [&]<class Traits>(Traits) {
      Bf16Packer<2> packer(cache_);
      const RowPointers* rows = &rows_[block * kBlockTokens];
      Bf16x2* dst = get_packed_values(block, column);
      for (int pair = 0; pair < kTmmRows; ++pair, rows += 2, dst += kTmmRows) {
        const auto even = packer.template pack<Traits>(rows[0], column);
        const auto odd = packer.template pack<Traits>(rows[1], column);
        static_for<2>([&](int panel) {
          store(dst + 2 * panel * kTmmWords,
                Words(_mm512_unpacklo_epi16(__m512i(even[panel]), __m512i(odd[panel]))));
          store(dst + (2 * panel + 1) * kTmmWords,
                Words(_mm512_unpackhi_epi16(__m512i(even[panel]), __m512i(odd[panel]))));
        });
      }
    });
  }

  /// Splits each prob into its upper 16 bits (hi) and the remainder (lo). With one bf16 and many
  /// equal probs, their rounding error plus the output's could exceed the accuracy guarantee.
  [[gnu::noinline, gnu::flatten]] void pack_probs(int group, int block) const {
    constexpr std::uint32_t kUpperHalf = 0xFFFF0000;
    const Matrix scores{context_.scores.at(block * kBlockTokens, group * kTmmRows),
                        context_.scores.stride};
    const auto store_operand = [&](Bf16x2* dst, const auto& get_bits) {
      store_transposed(dst, [&](int pair) {
        return get_bits(load(scores.at(2 * pair, 0))) >> 16 |
               (get_bits(load(scores.at(2 * pair + 1, 0))) & kUpperHalf);
      });
    };
    store_operand(get_packed_probs(group, block), [](Floats prob) { return Words(prob); });
    store_operand(get_packed_probs(group, block) + kTmmWords, [](Floats prob) {
      return Words(prob - Floats(Words(prob) & kUpperHalf)) + 0x8000;  // rounds to nearest
    });
  }

  /// TMMs 4 and 5 hold the hi and lo parts of the probs, and 6 and 7 alternate over the values.
  void accumulate_pv_block(int group, int block, int column, Prefetcher& prefetcher) const {
    const Bf16x2* const values = get_packed_values(block, column);
    AmxRegisters::fence();
    _tile_loadd(4, get_packed_probs(group, block), kTmmRowBytes);
    _tile_loadd(5, get_packed_probs(group, block) + kTmmWords, kTmmRowBytes);
    _tile_loadd(6, values, kTmmRowBytes);
    _tile_loadd(7, values + kTmmWords, kTmmRowBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_dpbf16ps(0, 5, 6);
    prefetcher.advance<kLinesPerValueTmm>();
    _tile_dpbf16ps(1, 4, 7);
    _tile_dpbf16ps(1, 5, 7);
    prefetcher.advance<kLinesPerValueTmm>();
    _tile_loadd(6, values + 2 * kTmmWords, kTmmRowBytes);
    _tile_loadd(7, values + 3 * kTmmWords, kTmmRowBytes);
    _tile_dpbf16ps(2, 4, 6);
    _tile_dpbf16ps(2, 5, 6);
    prefetcher.advance<kLinesPerValueTmm>();
    _tile_dpbf16ps(3, 4, 7);
    _tile_dpbf16ps(3, 5, 7);
    prefetcher.advance<kLinesPerValueTmm>();
    AmxRegisters::fence();
  }

  void add_accumulators(int group, int column, Prefetcher& prefetcher) const {
    std::array<std::array<Words, 4>, kTmmRows> acc;
    _tile_stored(0, &acc[0][0], sizeof acc[0]);
    _tile_stored(1, &acc[0][1], sizeof acc[0]);
    _tile_stored(2, &acc[0][2], sizeof acc[0]);
    _tile_stored(3, &acc[0][3], sizeof acc[0]);
    // Interleaving two tokens distributed each panel's columns over two TMMs, four at a time.
    constexpr Words kFirstColumns{0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
    const Matrix acc_o{context_.acc_o.at(group * kTmmRows, column), context_.acc_o.stride};
    const int rows = std::min(context_.task.num_rows - group * kTmmRows, kTmmRows);
    for (int row = 0; row < rows; ++row) {
      prefetcher.advance<kLinesPerAccRow>();
      static_for<4>([&](unsigned vector) {
        const Words* const panel = &acc[row][vector / 2 * 2];
        float* const dst = acc_o.at(row, vector * kLanes);
        store(dst, load(dst) +
                       Floats(permute_words(panel[0], panel[1], kFirstColumns + vector % 2 * 8)));
      });
    }
  }

  const TaskContext& context_;
  const core::Cache& cache_;
  int num_groups_;
  bool is_plain_bf16_;  ///< whether a cache row is an array of unscaled bf16
  std::array<RowPointers, kTileTokens> rows_;
  AmxRegisters registers_;
};

}  // namespace mixmla::cpu::MIXMLA_ISA
