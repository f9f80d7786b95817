// Validation shared by decode and merge: the query row count, `out`, `lse` and `sinks`.
#pragma once

#include <optional>

#include "api/tensor_arg.hpp"
#include "core/decode.hpp"
#include "mixmla/mixmla.hpp"

namespace mixmla::api {

struct QueryRows {
  int tokens;
  int heads;
};

inline QueryRows validate_query_rows(const TensorArg& arg, int token_dim) {
  const int tokens = check_range(arg.name(), arg.size(token_dim), " tokens", 0, kMaxBatch);
  const int heads = check_range(arg.name(), arg.size(token_dim + 1), " heads", 1, kMaxHeads);
  check_range(arg.name(), std::int64_t{tokens} * heads, " tokens x heads", 0, kMaxQueryRows);
  return {tokens, heads};
}

inline const float* validate_sinks(TensorArgList& args, const std::optional<Tensor>& sinks,
                                   int heads) {
  if (!sinks) return nullptr;
  const TensorArg arg = args.add_input("sinks", *sinks);
  return arg.check_dtype({DType::fp32})
      .check_shape({heads}, ": one per head")
      .check_contiguous()
      .data<float>();
}

inline core::HeadRows validate_out(TensorArgList& args, const Tensor& out, DType dtype,
                                   QueryRows rows, int columns) {
  return args.add_output("out", out)
      .check_dtype({dtype})
      .check_shape({rows.tokens, rows.heads, columns}, ": [tokens, heads, latent_dim]")
      .check_contiguous_rows()
      .check_aligned(kRowAlignment)
      .get_head_rows();
}

inline float* validate_lse(TensorArgList& args, const std::optional<Tensor>& lse, QueryRows rows) {
  if (!lse) return nullptr;
  return args.add_output("lse", *lse)
      .check_dtype({DType::fp32})
      .check_shape({rows.tokens, rows.heads}, ": [tokens, heads]")
      .check_contiguous()
      .data<float>();
}

}  // namespace mixmla::api
