// append, gather and quantize.

#include "core/cache_ops.hpp"

#include "api/cache.hpp"
#include "api/index_checks.hpp"
#include "api/tensor_arg.hpp"
#include "core/formats/formats.hpp"
#include "mixmla/mixmla.hpp"

namespace mixmla {
namespace {

using api::Access;
using api::TensorArg;
using api::TensorArgList;

core::Rows validate_rows(const TensorArg& rows, const core::Cache& cache) {
  rows.check_dtype({DType::bf16, DType::fp16, DType::fp32});
  const api::Pages pages = api::validate_pages(rows);
  if (rows.columns() != cache.width()) {
    rows.throw_shape_error("rows of {} values, the cache's width", cache.width());
  }
  rows.check_contiguous_rows();
  const std::int64_t count = pages.count * pages.size;
  const bool has_uniform_stride = pages.page_stride == pages.size * pages.row_stride;
  return {.dtype = rows->dtype,
          .data = rows.data(),
          .count = count,
          .group_size = has_uniform_stride ? count : pages.size,
          .group_stride = pages.page_stride,
          .row_stride = pages.row_stride};
}

/// `access` applies to the cache; `rows` has the opposite access.
core::CacheOpParams validate_cache_op(TensorArgList& args, const Cache& cache, const Tensor& rows,
                                      const Tensor& slots, Access access) {
  core::CacheOpParams params{};
  params.cache = api::validate_cache(args, cache, access);

  const TensorArg slots_arg = args.add_input("slots", slots);
  slots_arg.check_dtype({DType::int32, DType::int64}).check_shape({"n"}).check_contiguous();
  params.slots = {slots.dtype, slots.data};
  api::check_range("slots", slots_arg.size(0), " slots", 0, kMaxSlots);

  const TensorArg rows_arg = args.add("rows", rows, access == Access::read);
  const char* message_suffix = ": one row per slot, at the cache's width";
  if (rows.rank == 3 && rows_arg.size(1) == 1) {
    rows_arg.check_shape({slots_arg.size(0), 1, params.cache.width()}, message_suffix);
  } else {
    rows_arg.check_shape({slots_arg.size(0), params.cache.width()}, message_suffix);
  }
  params.rows = validate_rows(rows_arg, params.cache);

  args.check_overlaps();
  if (args.backend().is_host) api::check_index_values(params);
  return params;
}

}  // namespace

void append(const Cache& cache, const Tensor& rows, const Tensor& slots, Stream stream) {
  TensorArgList args;
  const core::CacheOpParams params = validate_cache_op(args, cache, rows, slots, Access::write);
  if (params.rows.count > 0) args.backend().append(params, {args.device().index, stream});
}

void gather(const Cache& cache, const Tensor& slots, const Tensor& rows, Stream stream) {
  TensorArgList args;
  const core::CacheOpParams params = validate_cache_op(args, cache, rows, slots, Access::read);
  if (params.rows.count > 0) args.backend().gather(params, {args.device().index, stream});
}

void quantize(const Cache& cache, const Tensor& rows, Stream stream) {
  TensorArgList args;
  core::CacheOpParams params{};
  params.cache = api::validate_cache(args, cache, Access::write);
  const TensorArg rows_arg = args.add_input("rows", rows);
  params.rows = validate_rows(rows_arg, params.cache);
  if (params.rows.count != params.cache.num_slots()) {
    rows_arg.throw_shape_error("{} rows in total, one per slot of the cache",
                               params.cache.num_slots());
  }
  params.slots = {DType::int64, nullptr};
  args.check_overlaps();

  // A per-tensor scale is written even for zero rows.
  const auto scale_location = core::get_format_info(cache.format).scale.location;
  if (params.rows.count == 0 && scale_location != core::ScaleLocation::per_tensor) return;
  args.backend().quantize(params, {args.device().index, stream});
}

}  // namespace mixmla
