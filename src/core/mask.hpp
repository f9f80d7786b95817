// The attention mask: a range of positions for the scheduler, and a tile's bits for the kernels.
//
// It applies to a call's first KV segment. Every query row attends to all of each later segment.
#pragma once

#include <algorithm>
#include <climits>
#include <cstdint>

#include "core/macros.hpp"
#include "core/math.hpp"
#include "core/request.hpp"

namespace mixmla::core {

/// The positions [begin, end) of one segment.
struct KvRange {
  int begin = 0;
  int end = 0;
};

/// The mask of one query row, built once per work tile. The default masks nothing. Positions are
/// non-negative.
class RowMask {
 public:
  RowMask() = default;
  MIXMLA_INLINE explicit RowMask(int kv_end) : kv_end_(kv_end) {}

  MIXMLA_INLINE bool is_visible(int position) const { return position < kv_end_; }

  /// Returns whether all `tile_tokens` positions from `first_position` are visible.
  MIXMLA_INLINE bool is_tile_visible(int first_position, int tile_tokens) const {
    return first_position + tile_tokens <= kv_end_;
  }

  /// Bit i of the result is is_visible(first_position + i). `Bits` is unsigned, of 32 or 64 bits.
  template <class Bits = std::uint64_t>
  MIXMLA_INLINE Bits get_tile_bits(int first_position) const {
    const int num_visible = std::max(kv_end_ - first_position, 0);
    return num_visible < int{sizeof(Bits)} * CHAR_BIT ? (Bits{1} << num_visible) - 1 : ~Bits{0};
  }

  /// Returns the mask whose position 0 is this one's `origin`. A main loop that shifts its mask by
  /// a tile in each iteration needs no register for the position.
  MIXMLA_INLINE RowMask shift_origin(int origin) const { return RowMask(kv_end_ - origin); }

  /// Returns the mask of the positions that are visible in both.
  MIXMLA_INLINE RowMask intersect(RowMask other) const {
    return RowMask(std::min(kv_end_, other.kv_end_));
  }

 private:
  int kv_end_ = INT_MAX;
};

/// A causal or full mask. With `ranks` > 1 the cache holds one shard of each request, whose
/// position i is the global position i * ranks + rank.
///
/// `token`, `first_token` and `last_token` index the request's own query tokens.
struct Mask {
  bool causal;                         ///< false for top_k
  int ranks;                           ///< at least 1
  int rank;                            ///< in [0, ranks)
  const std::int32_t* global_lengths;  ///< [batch], or null if the cache holds whole requests

  /// Returns a range that covers the visible positions of all the request's query tokens. The
  /// scheduler assigns only its tiles. This is on the critical path to a GPU's first load.
  template <int kSegments>
  MIXMLA_INLINE KvRange get_kv_range(const BasicRequest<kSegments>& request) const {
    return {0, request.sequences[0].length};
  }

  /// Returns the smallest range that covers the visible positions of the query tokens
  /// [first_token, last_token].
  template <int kSegments>
  MIXMLA_INLINE KvRange get_kv_range(const BasicRequest<kSegments>& request,
                                     [[maybe_unused]] int first_token, int last_token) const {
    return {0, get_kv_end(request, last_token)};
  }

  template <int kSegments>
  MIXMLA_INLINE RowMask get_row_mask(const BasicRequest<kSegments>& request, int token) const {
    return RowMask(get_kv_end(request, token));
  }

  /// Returns the intersection of the row masks of the query tokens [first_token, last_token].
  template <int kSegments>
  MIXMLA_INLINE RowMask get_common_mask(const BasicRequest<kSegments>& request, int first_token,
                                        [[maybe_unused]] int last_token) const {
    return get_row_mask(request, first_token);
  }

 private:
  /// Returns one past the last visible position of `token`.
  template <int kSegments>
  MIXMLA_INLINE int get_kv_end(const BasicRequest<kSegments>& request, int token) const {
    const int length = request.sequences[0].length;
    if (!causal) return length;
    const int num_masked = request.tokens - 1 - token + rank;
    if (request.global_length <= num_masked) return 0;
    const int global_end = request.global_length - num_masked;
    return std::min(ranks == 1 ? global_end : ceil_div(global_end, ranks), length);
  }
};

}  // namespace mixmla::core
