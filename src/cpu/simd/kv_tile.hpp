// Locates the rows of a KV tile and prefetches them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/decode.hpp"
#include "core/macros.hpp"
#include "cpu/kernels.hpp"
#include "cpu/simd/cache_row.hpp"
#include "cpu/simd/vector.hpp"

namespace mixmla::cpu::MIXMLA_ISA {

/// The rows of up to kTileTokens positions. Skipped slots are omitted, so no unused row is read.
struct KvTile {
  std::array<RowPointers, kTileTokens> rows;
  int num_tokens = 0;

  void locate_rows(const core::KvSegment& segment, const core::KvSequence& sequence, int begin,
                   int end) {
    end = std::min(begin + kTileTokens, end);
    const core::Cache cache = segment.cache;
    int count = 0;
    for (int position = begin; position < end;) {
      core::RowLocation location = segment.lookup.locate(sequence, position);
      // Except with top_k, the next positions are the remaining rows of the page.
      const bool is_top_k = segment.index.kind == core::Index::Kind::top_k;
      const int run_length =
          is_top_k ? 1 : std::min(cache.page_size - location.offset, end - position);
      position += run_length;
      if (location.kind != core::RowLocation::Kind::row) continue;
      for (int i = 0; i < run_length; ++i, ++location.offset) {
        const RowPointers row = get_row_pointers(cache, location);
        if (row.scales != nullptr) __builtin_prefetch(row.scales);
        rows[count++] = row;
      }
    }
    num_tokens = count;
  }
};

// Cache lines that the fp32 GEMMs prefetch per step. At 16 query rows they total a 16-bit tile.
inline constexpr int kLinesPerPanel = kLanes == 16 ? 9 : 3;
inline constexpr int kLinesPerValueBlock = kLanes == 16 ? 18 : 9;

/// Prefetches a tile into L2, a few cache lines per call. The GEMMs call it between steps to
/// overlap the loads with arithmetic; a single burst would stall them.
class Prefetcher {
 public:
  Prefetcher(const KvTile& tile, int row_bytes)
      : row_(tile.rows.data()), end_(row_ + tile.num_tokens), row_bytes_(row_bytes) {}

  /// May prefetch a few cache lines past the end of a row, which cannot fault.
  template <int kLines>
  MIXMLA_INLINE void advance() {
    if (row_ == end_) return;
    const std::uint8_t* const first = row_->data + offset_;
#pragma GCC unroll 18
    for (int line = 0; line < kLines; ++line)
      __builtin_prefetch(first + line * kLineBytes, 0, kL2Locality);
    offset_ += kLines * kLineBytes;
    const bool is_row_end = offset_ >= row_bytes_;
    offset_ = is_row_end ? 0 : offset_;
    row_ += is_row_end ? 1 : 0;
  }

  void prefetch_all() {
    while (row_ != end_) advance<1>();
  }

 private:
  static constexpr int kLineBytes = 64;
  static constexpr int kL2Locality = 2;

  const RowPointers* row_;
  const RowPointers* end_;
  int row_bytes_;
  int offset_ = 0;
};

}  // namespace mixmla::cpu::MIXMLA_ISA
