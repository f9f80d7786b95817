// The validated arguments of decode, as the back ends receive them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/cache.hpp"
#include "core/index.hpp"
#include "core/macros.hpp"
#include "core/mask.hpp"
#include "core/math.hpp"
#include "core/request.hpp"
#include "mixmla/types.hpp"

namespace mixmla::core {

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

/// A cache and the index that selects each request's rows in it.
struct KvSegment {
  Cache cache;
  Index index;
  Lookup lookup;  ///< of `index` in `cache`
};

/// A request attends to its tokens in all segments under one softmax. The segments have the same
/// dimensions and batch size. With kSegments == 1, loops over segments compile to nothing.
template <int kSegments>
struct BasicDecodeParams {
  Query q;
  std::array<KvSegment, kSegments> segments;
  Mask mask;
  Output out;
  float softmax_scale;
  bool batch_invariant;
  std::uint8_t num_segments = 1;  ///< in [1, kSegments]

  /// Copies the call into a type with another bound, which must be at least `num_segments`.
  template <int kNewSegments>
  BasicDecodeParams<kNewSegments> rebind() const {
    BasicDecodeParams<kNewSegments> result{
        q, {}, mask, out, softmax_scale, batch_invariant, num_segments};
    std::copy_n(segments.begin(), std::min(kSegments, kNewSegments), result.segments.begin());
    return result;
  }

  MIXMLA_INLINE int get_latent_dim() const { return segments[0].cache.latent_dim; }
  MIXMLA_INLINE int get_batch_size() const { return segments[0].index.batch; }

  /// Query tokens past the end of q.indptr (the padding of a captured graph) form one more
  /// request, of KV length 0.
  MIXMLA_INLINE int num_requests() const {
    return get_batch_size() + (q.indptr != nullptr ? 1 : 0);
  }

  MIXMLA_INLINE BasicRequest<kSegments> get_request(int request_index) const {
    BasicRequest<kSegments> request;
    if (q.indptr == nullptr) {
      request.first_token = request_index * q.per_request;
      request.tokens = q.per_request;
    } else {
      const int end = request_index < get_batch_size() ? q.indptr[request_index + 1] : q.tokens;
      request.first_token = clamp(q.indptr[request_index], 0, q.tokens);
      request.tokens = clamp(end, request.first_token, q.tokens) - request.first_token;
      if (request_index == get_batch_size()) return request;
    }
    request.sequences[0] = segments[0].lookup.get_sequence(request_index);
    for (int i = 1; i < kSegments; ++i) {
      if (i < num_segments) request.sequences[i] = segments[i].lookup.get_sequence(request_index);
    }
    request.global_length = mask.global_lengths != nullptr ? mask.global_lengths[request_index]
                                                           : request.sequences[0].length;
    return request;
  }
};

/// The most segments that the API passes to a back end.
inline constexpr int kMaxSegments = 1;

using DecodeParams = BasicDecodeParams<kMaxSegments>;
using Request = BasicRequest<kMaxSegments>;

}  // namespace mixmla::core
