// The state that the softmax and the GEMMs share during one Task.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/decode.hpp"
#include "core/mask.hpp"
#include "core/math.hpp"
#include "core/numeric_types.hpp"
#include "cpu/kernels.hpp"
#include "cpu/simd/cache_row.hpp"
#include "cpu/simd/convert.hpp"
#include "cpu/simd/microkernel.hpp"
#include "cpu/simd/vector.hpp"

namespace mixmla::cpu::MIXMLA_ISA {

/// One value for each query row of a task.
template <class T>
using PerRow = std::array<T, kMaxWorkTileRows>;

struct TaskContext {
  TaskContext(const DecodeParams& call, const Task& task, const Scratch& scratch, Partial result)
      : call(call),
        task(task),
        scratch(scratch),
        segment(call.segments[task.segment]),
        sequence(task.request.sequences[task.segment]),
        scores{scratch.scores, core::ceil_div(task.num_rows, kLanes) * kLanes},
        acc_o{result.acc_o, segment.cache.latent_dim},
        row_bytes(
            core::get_format_info(segment.cache.format).get_row_bytes(segment.cache.get_dims())),
        logit_scale(get_query_scale() * call.softmax_scale * core::kLog2e *
                    get_descale(segment.cache)),
        kv_range{0, sequence.length} {
    if (task.segment == 0) build_masks();
    kv_range = {std::max(kv_range.begin, task.kv_range.begin),
                std::min(kv_range.end, task.kv_range.end)};
  }

  /// Returns task.num_rows rounded up to whole vectors.
  int count_padded_rows() const { return static_cast<int>(scores.stride); }

  /// Loads one query row as floats, or zeros for a padding row.
  void load_query(int row, float* dst) const {
    if (row >= task.num_rows) return std::fill(dst, dst + segment.cache.width(), 0.0F);
    if (call.q.dtype == DType::e4m3) return load_query_as<core::E4m3>(row, dst);
    if (call.q.dtype == DType::fp16) return load_query_as<core::Fp16>(row, dst);
    load_query_as<core::Bf16>(row, dst);
  }

  const DecodeParams& call;
  const Task& task;
  const Scratch& scratch;
  const core::KvSegment& segment;
  const core::KvSequence& sequence;
  Matrix scores;      ///< [tokens, padded rows]: a tile's base-2 logits, then its probs
  Matrix acc_o;       ///< [rows, latent_dim]
  int row_bytes;      ///< of the segment's cache
  float logit_scale;  ///< converts the dot product of load_query and load_row to a base-2 logit
  core::KvRange kv_range;  ///< the task's positions that are visible to some row
  PerRow<core::RowMask> row_masks;
  core::RowMask common_mask;  ///< the intersection of `row_masks`

 private:
  float get_query_scale() const { return call.q.dtype == DType::e4m3 ? *call.q.scale : 1; }

  void build_masks() {
    const auto get_token = [&](int row) { return (task.first_row + row) / call.q.heads; };
    const int first_token = get_token(0);
    const int last_token = get_token(task.num_rows - 1);
    kv_range = call.mask.get_kv_range(task.request, first_token, last_token);
    common_mask = call.mask.get_common_mask(task.request, first_token, last_token);
    for (int row = 0; row < task.num_rows; ++row) {
      row_masks[row] = call.mask.get_row_mask(task.request, get_token(row));
    }
  }

  template <class Codec>
  void load_query_as(int row, float* dst) const {
    const auto [token, head] = task.get_token_and_head(row, call.q.heads);
    const auto load_part = [&](const std::uint8_t* codes, int num_columns) {
      for (int column = 0; column < num_columns; column += kPanelColumns, dst += kPanelColumns) {
        convert(Codec{}, codes + column * sizeof(typename Codec::Code), kUnitScale, dst);
      }
    };
    load_part(call.q.latent.row(token, head), segment.cache.latent_dim);
    load_part(call.q.rope.row(token, head), segment.cache.rope_dim);
  }
};

}  // namespace mixmla::cpu::MIXMLA_ISA
