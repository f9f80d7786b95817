// The online softmax of a task. Lanes are query rows, so it needs no cross-lane reduction.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/softmax_state.hpp"
#include "cpu/simd/context.hpp"
#include "cpu/simd/vector.hpp"

namespace mixmla::cpu::MIXMLA_ISA {

class OnlineSoftmax {
 public:
  explicit OnlineSoftmax(const TaskContext& context) : context_(context) {
    row_max_.fill(-INFINITY);
  }

  /// Replaces the scores of the tile at `position` by probs, and rescales `acc_o` in each row whose
  /// `row_max` increases.
  [[gnu::noinline]] void compute_probs(int position, int num_tokens) {
    if (!context_.common_mask.is_tile_visible(position, num_tokens))
      apply_mask(position, num_tokens);
    PerRow<float> rescale_factors{};
    for (int row = 0; row < context_.task.num_rows; row += kLanes) {
      store(&rescale_factors[row], compute_vector_probs(num_tokens, row));
    }
    for (int row = 0; row < context_.task.num_rows; ++row) {
      const float rescale_factor = rescale_factors[row];
      if (rescale_factor == 1) continue;
      float* const end = context_.acc_o.at(row + 1, 0);
      for (float* dst = context_.acc_o.at(row, 0); dst != end; dst += kLanes) {
        store(dst, load(dst) * rescale_factor);
      }
    }
  }

  core::SoftmaxState get_state(int row) const { return {row_max_[row], row_sum_[row]}; }

 private:
  /// Sets masked scores to -inf. A tile's tokens have consecutive positions here: only top_k skips
  /// slots, and it has no mask.
  void apply_mask(int position, int num_tokens) const {
    constexpr int kWordBits = 32;
    const Matrix scores = context_.scores;
    for (int row = 0; row < context_.task.num_rows; row += kLanes) {
      for (int first = 0; first < num_tokens; first += kWordBits) {
        Words bits{};
        for (int lane = 0; lane < kLanes; ++lane) {
          bits[lane] =
              context_.row_masks[row + lane].get_tile_bits<std::uint32_t>(position + first);
        }
        const int end = std::min(first + kWordBits, num_tokens);
        for (int token = first; token < end; ++token, bits >>= 1) {
          float* const score = scores.at(token, row);
          store(score, (bits & 1) != 0 ? load(score) : splat(-INFINITY));
        }
      }
    }
  }

  /// Processes the kLanes rows from `row`, and returns their rescale factors.
  Floats compute_vector_probs(int num_tokens, int row) {
    const Matrix scores = context_.scores;
    const Floats old_max = load(&row_max_[row]);
    Floats new_max = old_max;
    for (int token = 0; token < num_tokens; ++token) {
      new_max = max(new_max, load(scores.at(token, row)));
    }

    // Avoids -inf + inf in a row that has had no visible token.
    const Floats safe_max = new_max == -INFINITY ? Floats{} : new_max;
    Floats tile_sum{};
    for (int token = 0; token < num_tokens; ++token) {
      const Floats prob = exp2(load(scores.at(token, row)) - safe_max);
      store(scores.at(token, row), prob);
      tile_sum += prob;
    }

    const Floats rescale_factor = exp2(old_max - safe_max);
    store(&row_max_[row], new_max);
    store(&row_sum_[row], load(&row_sum_[row]) * rescale_factor + tile_sum);
    return old_max == -INFINITY ? splat(1.0F) : rescale_factor;  // that row's acc_o is still zero
  }

  const TaskContext& context_;
  PerRow<float> row_max_{};
  PerRow<float> row_sum_{};
};

}  // namespace mixmla::cpu::MIXMLA_ISA
