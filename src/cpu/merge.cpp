// Distributes the rows of merge over threads.
#include <cstdint>

#include "cpu/backend.hpp"
#include "cpu/isa.hpp"
#include "cpu/threads.hpp"

namespace mixmla::cpu {

void merge(const core::MergeParams& call) {
  const auto merge_row = get_kernels().merge_row;
  const std::int64_t num_values =
      std::int64_t{call.tokens} * call.heads * call.parts * call.columns;
#pragma omp parallel for collapse(2) if (should_parallelize(num_values))
  for (int token = 0; token < call.tokens; ++token) {
    for (int head = 0; head < call.heads; ++head) merge_row(call, token, head);
  }
}

}  // namespace mixmla::cpu
