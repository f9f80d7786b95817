// decode and its workspace.

#include "core/decode.hpp"

#include <algorithm>
#include <cmath>
#include <memory_resource>
#include <variant>

#include "api/backends.hpp"
#include "api/cache.hpp"
#include "api/index_checks.hpp"
#include "api/output.hpp"
#include "api/tensor_arg.hpp"
#include "core/formats/formats.hpp"
#include "mixmla/mixmla.hpp"

namespace mixmla {
namespace {

using api::check_range;
using api::TensorArg;
using api::TensorArgList;
using api::throw_invalid_argument;
using Kind = core::Index::Kind;

constexpr const char* kPerRequest = ": one per request";

core::Query validate_query(TensorArgList& args, const Query& q, const core::Cache& cache,
                           const std::optional<Tensor>& scale) {
  const TensorArg values = args.add_input(q.rope ? "q (latent)" : "q", q.values);
  const core::FormatInfo& format = core::get_format_info(cache.format);
  if (!format.is_quantized()) {
    values.check_dtype({format.element}, ", like the cache");
  } else {
    values.check_dtype({DType::bf16, DType::fp16, DType::e4m3});
  }
  values.check_shape({"tokens", "heads", q.rope ? cache.latent_dim : cache.width()})
      .check_contiguous_rows();
  const api::QueryRows rows = api::validate_query_rows(values, 0);

  core::Query result{};
  result.dtype = values->dtype;
  result.tokens = rows.tokens;
  result.heads = rows.heads;
  result.latent = result.rope = values.get_head_rows();
  if (q.rope) {
    const TensorArg rope = args.add_input("q (rope)", *q.rope);
    rope.check_dtype({values->dtype}, ", like q's latent part");
    rope.check_shape({rows.tokens, rows.heads, cache.rope_dim}).check_contiguous_rows();
    if (!rope.empty()) result.rope = rope.get_head_rows();
  } else if (!values.empty()) {
    result.rope.data += std::int64_t{cache.latent_dim} * api::element_bytes(values->dtype);
  }

  if (result.dtype == DType::e4m3) {
    if (!scale)
      throw_invalid_argument("q_scale",
                             "None, expected one float32 in a tensor for a float8_e4m3fn q");
    result.scale = args.add_input("q_scale", *scale).validate_fp32_scalar();
  } else if (scale) {
    throw_invalid_argument("q_scale", "a tensor, expected None for a {} q",
                           get_dtype_name(result.dtype));
  }
  return result;
}

/// A visitor of Index.
struct IndexValidator {
  TensorArgList& args;
  int page_size;
  int tokens;

  core::Index operator()(const Ragged& index) const {
    return validate_indptr(Kind::ragged, args.add_input("kv_indptr", index.kv_indptr));
  }

  core::Index operator()(const BlockTable& index) const {
    const TensorArg table = args.add_input("table", index.table);
    table.check_dtype({DType::int32}).check_shape({"batch", "pages"});
    core::Index result = validate_table(Kind::block_table, table);
    result.lengths = args.add_input("lengths", index.lengths)
                         .validate_int32_vector(result.batch, ": one per row of table");
    return result;
  }

  core::Index operator()(const PageList& index) const {
    core::Index result = validate_indptr(Kind::page_list, args.add_input("indptr", index.indptr));
    const TensorArg pages = args.add_input("pages", index.pages);
    result.entries = pages.validate_int32_vector("n");
    result.num_entries = check_range("pages", pages.size(0), " entries", 0, kMaxSlots);
    if (page_size == 1) return result;
    if (!index.last_page_len) {
      throw_invalid_argument("last_page_len", "None, expected int32 [{}] at page size {}",
                             result.batch, page_size);
    }
    result.lengths = args.add_input("last_page_len", *index.last_page_len)
                         .validate_int32_vector(result.batch, kPerRequest);
    return result;
  }

  core::Index operator()(const TopK& index) const {
    const TensorArg slots = args.add_input("slots", index.slots);
    slots.check_dtype({DType::int32}).check_shape({tokens, "k"}, ": one row per token of q");
    core::Index result = validate_table(Kind::top_k, slots);
    result.skip_out_of_range = index.skip_out_of_range;
    return result;
  }

  static core::Index validate_indptr(Kind kind, const TensorArg& indptr) {
    core::Index result{};
    result.kind = kind;
    result.indptr = indptr.validate_int32_vector("batch + 1");
    if (indptr.empty()) indptr.throw_shape_error("[batch + 1]");
    result.batch = check_range(indptr.name(), indptr.size(0) - 1, " requests", 0, kMaxBatch);
    return result;
  }

  static core::Index validate_table(Kind kind, const TensorArg& rows) {
    core::Index result{};
    result.kind = kind;
    result.batch = check_range(rows.name(), rows.size(0), " requests", 0, kMaxBatch);
    result.entries = rows.check_contiguous_rows().data<std::int32_t>();
    result.entry_stride = rows.empty() ? 0 : rows.stride_bytes(0) / api::element_bytes(rows->dtype);
    result.num_entries = check_range(rows.name(), rows.size(1), " columns", 0, kMaxLength);
    return result;
  }
};

/// Sets `q.indptr` and `q.per_request`, which map query tokens to requests.
void validate_query_counts(TensorArgList& args, const DecodeOptions& options, int batch,
                           core::Query& q) {
  const int average = core::ceil_div(q.tokens, std::max(batch, 1));
  if (options.q_indptr) {
    q.indptr = args.add_input("q_indptr", *options.q_indptr)
                   .validate_int32_vector(batch + 1, ": the index's batch size + 1");
    const int hint = options.max_q_len > 0 ? std::min(options.max_q_len, q.tokens) : average;
    q.per_request = std::max(hint, 1);
  } else if (average * batch == q.tokens) {
    q.per_request = average;
  } else {
    throw_invalid_argument(
        "q",
        "{} tokens for the index's {} requests, expected the same number for each, or a q_indptr",
        q.tokens, batch);
  }
}

core::Mask validate_mask(TensorArgList& args, const DecodeOptions& options, int batch) {
  if (!options.shard) return {options.causal, 1, 0, nullptr};
  const Shard& shard = *options.shard;
  return {.causal = options.causal,
          .ranks = check_range("shard.ranks", shard.ranks, "", 1, kMaxRanks),
          .rank = check_range("shard.rank", shard.rank, "", 0, shard.ranks - 1),
          .global_lengths = args.add_input("shard.global_lengths", shard.global_lengths)
                                .validate_int32_vector(batch, kPerRequest)};
}

/// Validates every argument except the outputs and the workspace.
core::DecodeParams validate_inputs(TensorArgList& args, const Query& q, const Cache& cache,
                                   const Index& index, const DecodeOptions& options) {
  if (!std::isfinite(options.softmax_scale) || options.softmax_scale <= 0) {
    throw_invalid_argument("softmax_scale", "{}, expected a positive, finite number",
                           options.softmax_scale);
  }
  if (options.max_q_len < 0) {
    throw_invalid_argument("max_q_len", "{}, expected 0 or more", options.max_q_len);
  }

  core::DecodeParams params{};
  params.softmax_scale = options.softmax_scale;
  params.batch_invariant = options.batch_invariant;
  core::KvSegment& segment = params.segments[0];
  segment.cache = api::validate_cache(args, cache, api::Access::read);
  params.q = validate_query(args, q, segment.cache, options.q_scale);
  segment.index = std::visit(IndexValidator{args, segment.cache.page_size, params.q.tokens}, index);
  segment.lookup = {segment.index, segment.cache};
  if (segment.index.kind == Kind::top_k) {
    params.q.per_request = 1;
    params.mask = {false, 1, 0, nullptr};
  } else {
    validate_query_counts(args, options, segment.index.batch, params.q);
    params.mask = validate_mask(args, options, segment.index.batch);
  }
  params.out.dtype = params.q.dtype == DType::fp16 ? DType::fp16 : DType::bf16;
  params.out.sinks = api::validate_sinks(args, options.sinks, params.q.heads);
  return params;
}

void validate_output(TensorArgList& args, const Output& output, core::DecodeParams& params) {
  const api::QueryRows rows{params.q.tokens, params.q.heads};
  params.out.rows = api::validate_out(args, output.out, params.out.dtype, rows,
                                      params.segments[0].cache.latent_dim);
  params.out.lse = api::validate_lse(args, output.lse, rows);
}

/// The last checks of a call. Returns whether there is a query token to decode.
bool finish_validation(const TensorArgList& args, const core::DecodeParams& params) {
  args.check_overlaps();
  if (args.backend().is_host) api::check_index_values(params);
  return params.q.tokens > 0;
}

std::size_t get_workspace_bytes(const TensorArgList& args, const core::DecodeParams& params) {
  if (params.q.tokens == 0) return args.backend().counter_bytes;
  return args.backend().get_workspace_bytes(params, args.device().index);
}

void check_workspace(const TensorArg& workspace, const api::Backend& backend, std::size_t bytes) {
  workspace.check_dtype({DType::uint8})
      .check_shape({"bytes"})
      .check_contiguous()
      .check_aligned(backend.workspace_alignment);
  if (static_cast<std::size_t>(workspace.size(0)) < bytes) {
    throw_invalid_argument("workspace", "{} bytes, expected at least {}; see workspace_bytes",
                           workspace.size(0), bytes);
  }
}

}  // namespace

std::size_t workspace_bytes(const Query& q, const Cache& cache, const Index& index,
                            const DecodeOptions& options) {
  TensorArgList args;
  const core::DecodeParams params = validate_inputs(args, q, cache, index, options);
  return get_workspace_bytes(args, params);
}

std::size_t workspace_bytes(Device device) {
  core::DecodeParams largest{};
  core::KvSegment& segment = largest.segments[0];
  segment.cache.latent_dim = core::kMaxLatentDim;
  segment.cache.rope_dim = core::kMaxWidth - core::kMaxLatentDim;
  segment.cache.num_pages = kMaxSlots;
  segment.cache.page_size = 1;
  segment.index.batch = 1;
  largest.q.heads = kMaxHeads;
  largest.q.tokens = largest.q.per_request = kMaxQueryRows / kMaxHeads;
  return api::get_backend("device", device).get_workspace_bytes(largest, device.index);
}

std::size_t prepare_workspace(const Tensor& workspace, Stream stream) {
  TensorArgList args;
  const TensorArg arg = args.add_output("workspace", workspace);
  const api::Backend& backend = args.backend();
  check_workspace(arg, backend, backend.counter_bytes);
  backend.prepare_workspace(workspace.data, {args.device().index, stream});
  return backend.counter_bytes;
}

void decode(const Query& q, const Cache& cache, const Index& index, const DecodeOptions& options,
            const Output& output, const Tensor& workspace, Stream stream) {
  TensorArgList args;
  core::DecodeParams params = validate_inputs(args, q, cache, index, options);
  validate_output(args, output, params);
  check_workspace(args.add_output("workspace", workspace), args.backend(),
                  get_workspace_bytes(args, params));
  if (!finish_validation(args, params)) return;
  args.backend().decode(params, workspace.data, {args.device().index, stream});
}

void decode(const Query& q, const Cache& cache, const Index& index, const DecodeOptions& options,
            const Output& output, std::pmr::memory_resource& allocator, Stream stream) {
  TensorArgList args;
  core::DecodeParams params = validate_inputs(args, q, cache, index, options);
  validate_output(args, output, params);
  if (!finish_validation(args, params)) return;
  args.backend().decode_with_default_workspace(params, allocator, {args.device().index, stream});
}

}  // namespace mixmla
