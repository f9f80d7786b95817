// Merges one query row's results over disjoint tokens, for the combine of splits and for `merge`.
#pragma once

#include <algorithm>
#include <array>

#include "core/dims.hpp"
#include "core/macros.hpp"
#include "core/softmax_state.hpp"

namespace mixmla::cpu::MIXMLA_ISA {

/// `get_state(part)` returns the SoftmaxState of each part in [0, num_parts). A normalized part
/// has a `sum` of 1.
template <class GetState>
class MergeAccumulator {
 public:
  MIXMLA_INLINE MergeAccumulator(int num_parts, GetState get_state)
      : num_parts_(num_parts), get_state_(get_state) {
    for (int part = 0; part < num_parts; ++part) total_ = total_.combine_with(get_state(part));
  }

  MIXMLA_INLINE core::SoftmaxState get_total() const { return total_; }

  /// Sets `out` to `scale` times the sum of the rows `get_values(part)`, each rescaled to the
  /// total's `max`. An empty part's row is not read. `out` may be one of the rows.
  template <class GetValues, class Out>
  MIXMLA_INLINE void accumulate(GetValues get_values, int num_columns, float scale, Out out) const {
    constexpr int kChunkColumns = core::kMaxLatentDim;
    for (int first = 0; first < num_columns; first += kChunkColumns) {
      const int count = std::min(num_columns - first, kChunkColumns);
      std::array<float, kChunkColumns> acc{};
      for (int part = 0; part < num_parts_; ++part) {
        const core::SoftmaxState state = get_state_(part);
        if (state.sum == 0) continue;
        const float factor = state.get_rescale_factor(total_.max) * scale;
        const auto values = get_values(part);
        for (int i = 0; i < count; ++i) acc[i] += factor * values[first + i];
      }
      for (int i = 0; i < count; ++i) out.set(first + i, acc[i]);
    }
  }

 private:
  int num_parts_;
  GetState get_state_;
  core::SoftmaxState total_;
};

}  // namespace mixmla::cpu::MIXMLA_ISA
