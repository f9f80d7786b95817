// The validated arguments of decode, as the back ends receive them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/macros.hpp"
#include "cuda_released/core/cache.hpp"
#include "cuda_released/core/index.hpp"
#include "cuda_released/core/math.hpp"
#include "mixmla/types.hpp"

namespace mixmla::released::core {

/// A [tokens, heads, columns] array with contiguous columns. Strides are in bytes.
struct HeadRows {
  std::uint8_t* data;
  std::int64_t token_stride;
  std::int64_t head_stride;

  MIXMLA_INLINE std::uint8_t* row(int token, int head) const {
    return data + multiply_stride(token_stride, token) + multiply_stride(head_stride, head);
  }

  bool is_aligned() const {
    return (reinterpret_cast<std::intptr_t>(data) | token_stride | head_stride) % 16 == 0;
  }
};

struct Query {
  DType dtype;  ///< bf16, fp16 or e4m3
  int tokens;
  int heads;
  HeadRows latent;             ///< aligned only to its element
  HeadRows rope;               ///< aligned only to its element
  const float* scale;          ///< e4m3 only
  const std::int32_t* indptr;  ///< [batch + 1], or null when every request has `per_request` tokens
  int per_request;             ///< with `indptr` only a hint, at least 1, for choosing a kernel

  /// Whether every row of both parts starts at a multiple of 16 bytes.
  bool is_aligned() const { return latent.is_aligned() && rope.is_aligned(); }
};

struct Output {
  DType dtype;         ///< bf16 or fp16
  HeadRows rows;       ///< aligned to 16 bytes
  float* lse;          ///< contiguous [tokens, heads], or null
  const float* sinks;  ///< [heads], or null
};

/// Which tokens a query sees. With `ranks` > 1 the cache holds one shard of each request: its
/// token i stands at global position i * ranks + rank.
struct Mask {
  bool causal;                         ///< false for top_k
  int ranks;                           ///< at least 1
  int rank;                            ///< in [0, ranks)
  const std::int32_t* global_lengths;  ///< [batch], or null when the cache holds whole requests
};

/// A request's query tokens and cache tokens. Its query rows are numbered token * heads + head.
struct Request {
  int first_token = 0;
  int tokens = 0;
  KvRange kv_range;
  int global_length = 0;
};

struct DecodeParams {
  Query q;
  Cache cache;
  Index index;
  Lookup lookup;  ///< of `index` in `cache`
  Mask mask;
  Output out;
  float softmax_scale;
  bool batch_invariant;

  /// Query tokens past the end of q.indptr (the padding of a captured graph) form one more request,
  /// of KV length 0.
  MIXMLA_INLINE int num_requests() const { return index.batch + (q.indptr != nullptr ? 1 : 0); }

  MIXMLA_INLINE Request get_request(int number) const {
    Request result;
    if (q.indptr == nullptr) {
      result.first_token = number * q.per_request;
      result.tokens = q.per_request;
    } else {
      const int end = number < index.batch ? q.indptr[number + 1] : q.tokens;
      result.first_token = clamp(q.indptr[number], 0, q.tokens);
      result.tokens = clamp(end, result.first_token, q.tokens) - result.first_token;
      if (number == index.batch) return result;
    }
    result.kv_range = lookup.get_kv_range(number);
    result.global_length =
        mask.global_lengths != nullptr ? mask.global_lengths[number] : result.kv_range.length;
    return result;
  }

  /// How many of the request's cache tokens its query token number `token` sees.
  MIXMLA_INLINE int get_kv_end(const Request& request, int token) const {
    if (!mask.causal) return request.kv_range.length;
    const int hidden = request.tokens - 1 - token + mask.rank;
    if (request.global_length <= hidden) return 0;
    const int global = request.global_length - hidden;
    return std::min(mask.ranks == 1 ? global : ceil_div(global, mask.ranks),
                    request.kv_range.length);
  }
};

}  // namespace mixmla::released::core
