#include "core/merge.hpp"

#include "api/output.hpp"
#include "api/tensor_arg.hpp"
#include "mixmla/mixmla.hpp"

namespace mixmla {

void merge(const Parts& parts, const Output& output, Stream stream) {
  constexpr int kColumnMultiple = 8;
  constexpr int kMaxColumns = 1 << 16;

  api::TensorArgList args;
  const api::TensorArg outs = args.add_input("outs", parts.outs);
  outs.check_dtype({DType::bf16, DType::fp16, DType::fp32})
      .check_shape({"parts", "tokens", "heads", "latent_dim"});
  const int part_count = api::check_range("outs", outs.size(0), " parts", 1, kMaxRanks);
  const api::QueryRows rows = api::validate_query_rows(outs, 1);
  const int columns =
      api::check_range("outs", outs.columns(), " columns", kColumnMultiple, kMaxColumns);
  if (columns % kColumnMultiple != 0)
    outs.throw_shape_error("columns in multiples of {}", kColumnMultiple);
  outs.check_contiguous_rows().check_aligned(api::kRowAlignment);

  const api::TensorArg lses = args.add_input("lses", parts.lses);
  lses.check_dtype({DType::fp32})
      .check_shape({part_count, rows.tokens, rows.heads}, ": one per row of outs");

  const core::MergeParams params{
      .dtype = outs->dtype,
      .parts = part_count,
      .tokens = rows.tokens,
      .heads = rows.heads,
      .columns = columns,
      .outs = outs.get_head_rows(1),
      .outs_stride = outs.stride_bytes(0),
      .lses = lses.get_head_rows(1),
      .lses_stride = lses.stride_bytes(0),
      .sinks = api::validate_sinks(args, parts.sinks, rows.heads),
      .out = api::validate_out(args, output.out, outs->dtype, rows, columns),
      .lse = api::validate_lse(args, output.lse, rows)};
  args.check_overlaps();

  if (params.tokens > 0) args.backend().merge(params, {args.device().index, stream});
}

}  // namespace mixmla
