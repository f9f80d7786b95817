// The entry points of one instruction set. CMake compiles this file once for each.
#include "cpu/kernels.hpp"

#include <array>
#include <cmath>
#include <cstdint>
#include <utility>

#include "core/formats/formats.hpp"
#include "cpu/simd/cache_row.hpp"
#include "cpu/simd/mainloop.hpp"
#include "cpu/simd/merge_accumulator.hpp"

namespace mixmla::cpu::MIXMLA_ISA {
namespace {

/// Returns the factor that every Partial of the call omits from `acc_o`: the segments' descale of
/// the largest magnitude. Applied before the normalization, it could overflow.
float get_common_descale(const DecodeParams& call) {
  float common = get_descale(call.segments[0].cache);
  for (int segment = 1; segment < call.num_segments; ++segment) {
    const float descale = get_descale(call.segments[segment].cache);
    if (fabsf(descale) > fabsf(common)) common = descale;
  }
  return common;
}

void compute_attention(const DecodeParams& call, const Task& task, Scratch scratch,
                       Partial result) {
  Mainloop(call, task, scratch, result).run();
  const float descale = get_descale(call.segments[task.segment].cache);
  const float common_descale = get_common_descale(call);
  if (descale == common_descale) return;
  const float ratio = descale / common_descale;
  for (int i = 0; i < task.num_rows * call.get_latent_dim(); ++i) result.acc_o[i] *= ratio;
}

ElementArray<core::Fp32> get_acc_row(const DecodeParams& call, Partial partial, int row) {
  float* const acc_o = Matrix{partial.acc_o, call.get_latent_dim()}.at(row, 0);
  return ElementArray<core::Fp32>(reinterpret_cast<std::uint8_t*>(acc_o));
}

void combine_row(const DecodeParams& call, Partial total, Partial other, int row) {
  const std::array parts{total, other};
  const MergeAccumulator accumulator(2, [&](int part) { return parts[part].states[row]; });
  accumulator.accumulate([&](int part) { return get_acc_row(call, parts[part], row); },
                         call.get_latent_dim(), 1, get_acc_row(call, total, row));
  total.states[row] = accumulator.get_total();
}

void finalize_row(const DecodeParams& call, const QueryRows& rows, Partial total, int row) {
  const auto [token, head] = rows.get_token_and_head(row, call.q.heads);
  const int num_columns = call.get_latent_dim();
  const core::SoftmaxState state = total.states[row];
  const float scale =
      state.get_output_scale(core::get_sink_logit(call.out.sinks, head)) * get_common_descale(call);
  const auto acc_o = get_acc_row(call, total, row);
  core::visit_float(call.out.dtype, [&]<class Codec>(Codec) {
    const ElementArray<Codec> out(call.out.rows.row(token, head));
    // An empty row is zero even if the PV GEMM multiplied its zero probs by NaN.
    for (int i = 0; i < num_columns; ++i) out.set(i, state.sum == 0 ? 0 : acc_o[i] * scale);
  });
  if (call.out.lse != nullptr) {
    call.out.lse[std::int64_t{token} * call.q.heads + head] = state.get_lse();
  }
}

void merge_row(const core::MergeParams& call, int token, int head) {
  const MergeAccumulator accumulator(call.parts, [&](int part) {
    const ElementArray<core::Fp32> lse(call.lses.row(token, head) + part * call.lses_stride);
    return core::SoftmaxState::from_lse(lse[0]);
  });
  const core::SoftmaxState total = accumulator.get_total();
  const float scale = total.get_output_scale(core::get_sink_logit(call.sinks, head));
  core::visit_float(call.dtype, [&]<class Codec>(Codec) {
    const auto get_values = [&](int part) {
      return ElementArray<Codec>(call.outs.row(token, head) + part * call.outs_stride);
    };
    accumulator.accumulate(get_values, call.columns, scale,
                           ElementArray<Codec>(call.out.row(token, head)));
  });
  if (call.lse != nullptr) call.lse[std::int64_t{token} * call.heads + head] = total.get_lse();
}

/// Returns `body(Traits{}, values)` for the cache's format and the ElementArray of call.rows[row].
template <class Body>
auto visit_row(const core::CacheOpParams& call, std::int64_t row, const Body& body) {
  return core::visit_float(call.rows.dtype, [&]<class Codec>(Codec) {
    const ElementArray<Codec> values(call.rows.row(row));
    return core::visit(call.cache.format, [&](auto traits) { return body(traits, values); });
  });
}

void append_row(const core::CacheOpParams& call, std::int64_t row) {
  const core::RowLocation location = call.cache.locate_slot(call.slots[row]);
  if (location.kind != core::RowLocation::Kind::row) return;
  visit_row(call, row, [&]<class Traits>(Traits, auto values) {
    store_row<Traits>(call.cache, get_row_pointers(call.cache, location), values);
  });
}

void gather_row(const core::CacheOpParams& call, std::int64_t row) {
  const core::RowLocation location = call.cache.locate_slot(call.slots[row]);
  const int width = call.cache.width();
  std::array<float, core::kMaxWidth> values;
  float descale = 1;
  if (location.kind == core::RowLocation::Kind::row) {
    descale = get_descale(call.cache);
    core::visit(call.cache.format, [&]<class Traits>(Traits) {
      load_row<Traits>(call.cache, get_row_pointers(call.cache, location), values.data());
    });
  } else {
    values.fill(0);
  }
  core::visit_float(call.rows.dtype, [&]<class Codec>(Codec) {
    const ElementArray<Codec> dst(call.rows.row(row));
    for (int i = 0; i < width; ++i) dst.set(i, values[i] * descale);
  });
}

std::uint32_t compute_row_amax(const core::CacheOpParams& call, std::int64_t row) {
  return visit_row(call, row, [&]<class Traits>(Traits, auto values) -> std::uint32_t {
    if constexpr (Traits::kScaleLocation == core::ScaleLocation::per_tensor) {
      return compute_amax_bits<Traits>(values, 0, call.cache.width());
    }
    std::unreachable();
  });
}

}  // namespace

constinit const Kernels kKernels{.compute_attention = compute_attention,
                                 .combine_row = combine_row,
                                 .finalize_row = finalize_row,
                                 .merge_row = merge_row,
                                 .append_row = append_row,
                                 .gather_row = gather_row,
                                 .compute_row_amax = compute_row_amax};

}  // namespace mixmla::cpu::MIXMLA_ISA
