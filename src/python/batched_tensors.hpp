// Views tensors whose leading dimensions are [batch, q_len] with one leading dimension, [tokens].
#pragma once

#include <algorithm>
#include <format>
#include <span>
#include <stdexcept>
#include <utility>
#include <variant>

#include "mixmla/mixmla.hpp"

namespace mixmla::python {

inline void flatten_leading_dims(const char* name, Tensor& tensor) {
  auto& shape = tensor.shape;
  auto& strides = tensor.strides;
  if (tensor.rank < 2 || (shape[0] > 1 && shape[1] > 1 && strides[0] != shape[1] * strides[1])) {
    throw std::invalid_argument(
        std::format("{}: got strides {}, expected [batch, q_len] to be viewable as one dimension",
                    name, std::span(strides).first(tensor.rank)));
  }
  if (shape[1] == 1) strides[1] = strides[0];
  shape[1] *= shape[0];
  std::shift_left(shape.begin(), shape.end(), 1);
  std::shift_left(strides.begin(), strides.end(), 1);
  --tensor.rank;
}

/// At q_len 1, `output.lse` is [batch, heads, 1], which FlashMLA returns.
inline void flatten_batched_tensors(Query& q, Index& index, Output& output) {
  if (const auto* table = std::get_if<BlockTable>(&index)) {
    const Tensor& lengths = table->lengths;
    if (lengths.rank != 1 || lengths.shape[0] != q.values.shape[0]) {
      throw std::invalid_argument(std::format("cache_seqlens: got shape {}, expected [{}]",
                                              std::span(lengths.shape).first(lengths.rank),
                                              q.values.shape[0]));
    }
  }
  if (output.lse) {
    Tensor& lse = *output.lse;
    if (q.values.shape[1] == 1) {
      std::swap(lse.shape[1], lse.shape[2]);
      std::swap(lse.strides[1], lse.strides[2]);
    }
    flatten_leading_dims("lse", lse);
  }
  flatten_leading_dims("q", q.values);
  flatten_leading_dims("out", output.out);
  if (auto* top_k = std::get_if<TopK>(&index)) flatten_leading_dims("indices", top_k->slots);
}

}  // namespace mixmla::python
