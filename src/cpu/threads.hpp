// Thread counts. A call uses the caller's OpenMP count, which torch.set_num_threads also sets.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <thread>

namespace mixmla::cpu {

/// Returns whether a loop over `num_values` values takes longer than waking the threads. A call
/// uses all threads or one: for a smaller team libgomp ends the other threads and later restarts
/// them.
inline bool should_parallelize(std::int64_t num_values) { return num_values >= 32768; }

/// Returns the number of threads that a workspace is sized for. It is constant within a process, so
/// that a workspace stays large enough when the thread count changes.
inline int get_thread_capacity() {
  static const int capacity = std::max(static_cast<int>(std::thread::hardware_concurrency()), 8);
  return capacity;
}

/// Returns the number of threads that `decode` requests. OpenMP may supply fewer.
inline int get_num_decode_threads() {
  return std::min(omp_get_max_threads(), get_thread_capacity());
}

}  // namespace mixmla::cpu
