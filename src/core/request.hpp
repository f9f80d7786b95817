// One request of a decode call, as loaded from the call's index arrays.
#pragma once

#include "core/index.hpp"

namespace mixmla::core {

/// Its query rows are numbered token * heads + head, with `token` in [0, tokens).
template <int kSegments>
struct BasicRequest {
  int first_token = 0;  ///< among the call's query tokens
  int tokens = 0;
  /// Empty for an unused segment. Not a std::array, whose copies take nvcc more instructions.
  KvSequence sequences[kSegments] = {};
  int global_length = 0;  ///< the KV length of the first segment, over all ranks
};

}  // namespace mixmla::core
