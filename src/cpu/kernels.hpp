// The interface between threading, which is compiled once, and arithmetic, which is compiled once
// per instruction set. Every kernel here runs on one thread.
#pragma once

#include <cstdint>
#include <utility>

#include "core/cache_ops.hpp"
#include "core/dims.hpp"
#include "core/macros.hpp"
#include "core/mask.hpp"
#include "core/merge.hpp"
#include "core/request.hpp"
#include "core/softmax_state.hpp"
#include "cpu/backend.hpp"

namespace mixmla::cpu {

/// Tokens in a KV tile: a whole number of register blocks in every instruction set.
inline constexpr int kTileTokens = 96;

/// Scratch pads the query rows to a multiple of this, the lanes of the widest vector.
inline constexpr int kRowGroup = 16;

inline constexpr int kMaxWorkTileRows = 64;

/// Floats from one dequantized row to the next. It is a constant, so that one register addresses a
/// register block, and an odd number of cache lines, so that a column maps to every cache set.
inline constexpr int kTileStride = core::kMaxWidth + 16;
static_assert(kTileStride % 32 == 16);

/// Two bf16, the unit that AMX multiplies.
using Bf16x2 = std::uint32_t;

/// Keys and values are packed for AMX in double-buffered strips of this many columns.
inline constexpr int kStripColumns = 64;

/// The query rows of a work tile.
struct QueryRows {
  core::BasicRequest<kMaxSegments> request;
  int first_row;  ///< among the request's query rows
  int num_rows;

  /// Returns the indices of `row`, in [0, num_rows), in the call's query and output.
  MIXMLA_INLINE std::pair<int, int> get_token_and_head(int row, int heads) const {
    return {request.first_token + (first_row + row) / heads, (first_row + row) % heads};
  }
};

/// A work tile's query rows against a range of positions in one segment.
struct Task : QueryRows {
  int segment;
  core::KvRange kv_range;  ///< may extend past the end of the sequence
};

/// The unnormalized attention of some query rows over some tokens.
struct Partial {
  core::SoftmaxState* states;  ///< [rows]
  float* acc_o;                ///< [rows, latent_dim]; may hold anything where a state is empty
};

/// One thread's working memory. `rows` is rounded up to kRowGroup.
struct Scratch {
  float* query;   ///< rows * kMaxWidth
  float* tile;    ///< kTileTokens * kTileStride
  float* scores;  ///< kTileTokens * rows

  // For AMX.
  float* query_rows;      ///< kRowGroup * kMaxWidth
  Bf16x2* packed_query;   ///< rows * kMaxWidth / 2
  Bf16x2* packed_keys;    ///< 2 * kRowGroup * kStripColumns
  Bf16x2* packed_values;  ///< kTileTokens * kStripColumns
  Bf16x2* packed_probs;   ///< kTileTokens * rows
};

struct Kernels {
  /// Overwrites `result`.
  void (*compute_attention)(const DecodeParams& call, const Task& task, Scratch scratch,
                            Partial result);

  /// Combines `row` of `other` into `row` of `total`.
  void (*combine_row)(const DecodeParams& call, Partial total, Partial other, int row);

  /// Normalizes `row` of `total` and writes it to the call's output.
  void (*finalize_row)(const DecodeParams& call, const QueryRows& rows, Partial total, int row);

  void (*merge_row)(const core::MergeParams& call, int token, int head);
  void (*append_row)(const core::CacheOpParams& call, std::int64_t row);
  void (*gather_row)(const core::CacheOpParams& call, std::int64_t row);

  /// Returns the amax bits of one of `call.rows`, for a format with a per-tensor scale.
  std::uint32_t (*compute_row_amax)(const core::CacheOpParams& call, std::int64_t row);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace amx {
extern const Kernels kKernels;
}

}  // namespace mixmla::cpu
