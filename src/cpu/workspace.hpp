// The layout of a decode call's workspace. Its size depends on latent_dim, the rows of a work tile
// and the processor count, and never on the batch, the lengths or the current thread count.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include "core/dims.hpp"
#include "core/scheduler.hpp"
#include "core/softmax_state.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

namespace mixmla::cpu {

/// Several workers per thread let dynamic scheduling balance a slow or preempted thread.
inline constexpr int kMaxWorkersPerThread = 4;

using Split = core::BasicSplit<kMaxSegments>;

class Workspace {
 public:
  /// `memory` may be null if only get_bytes is called.
  Workspace(int latent_dim, int work_tile_rows, void* memory)
      : memory_(static_cast<std::byte*>(memory)) {
    const std::size_t rows = core::ceil_div(work_tile_rows, kRowGroup) * std::size_t{kRowGroup};

    // A hardware prefetcher reads kilobytes past the end of an array, which would take cache lines
    // from a thread that writes there. Each thread therefore has one contiguous region, with the
    // fp32 arrays first and the AMX arrays last: the unused set separates it from the next
    // thread's.
    tile_ = reserve<float>(kTileTokens * kTileStride);
    query_ = reserve<float>(rows * core::kMaxWidth);
    scores_ = reserve<float>(kTileTokens * rows);
    split_result_ = reserve_partial(rows, latent_dim);
    task_result_ = reserve_partial(rows, latent_dim);
    query_rows_ = reserve<float>(kRowGroup * core::kMaxWidth);
    packed_query_ = reserve<Bf16x2>(rows * core::kMaxWidth / 2);
    packed_keys_ = reserve<Bf16x2>(2 * kRowGroup * kStripColumns);
    packed_values_ = reserve<Bf16x2>(kTileTokens * kStripColumns);
    packed_probs_ = reserve<Bf16x2>(kTileTokens * rows);
    thread_bytes_ = replicate(0, get_thread_capacity());

    partials_ = reserve_partial(rows, latent_dim);
    partial_bytes_ = replicate(partials_.states, get_num_partials());
    starts_ = reserve<core::PartitionStart>(get_max_workers());
    splits_ = reserve<Split>(get_num_partials());
  }

  static int get_max_workers() { return kMaxWorkersPerThread * get_thread_capacity(); }

  /// Two partials per Stream-K worker, and at least one per split of an invariant work tile.
  static int get_num_partials() {
    return std::max(2 * get_max_workers(), core::kMaxInvariantSplits);
  }

  std::size_t get_bytes() const { return bytes_; }

  core::PartitionStart& get_partition_start(int worker) const {
    return get_pointer<core::PartitionStart>(starts_)[worker];
  }
  Split& get_split(int index) const { return get_pointer<Split>(splits_)[index]; }

  Scratch get_scratch(int thread) const {
    const std::size_t base = thread_bytes_ * thread;
    return {.query = get_pointer<float>(base + query_),
            .tile = get_pointer<float>(base + tile_),
            .scores = get_pointer<float>(base + scores_),
            .query_rows = get_pointer<float>(base + query_rows_),
            .packed_query = get_pointer<Bf16x2>(base + packed_query_),
            .packed_keys = get_pointer<Bf16x2>(base + packed_keys_),
            .packed_values = get_pointer<Bf16x2>(base + packed_values_),
            .packed_probs = get_pointer<Bf16x2>(base + packed_probs_)};
  }

  /// The result of the thread's current split.
  Partial get_split_result(int thread) const {
    return make_partial(split_result_, thread_bytes_ * thread);
  }

  /// The result of the thread's current task, unless that is the first of its split.
  Partial get_task_result(int thread) const {
    return make_partial(task_result_, thread_bytes_ * thread);
  }

  /// The result of a split until its work tile is combined.
  Partial get_partial(int index) const { return make_partial(partials_, partial_bytes_ * index); }

 private:
  static constexpr std::size_t kAlignmentBytes = 128;  // prevents false sharing

  /// Bytes from the start of the workspace.
  using Offset = std::size_t;

  struct PartialOffsets {
    Offset states;
    Offset acc_o;
  };

  template <class T>
  Offset reserve(std::size_t num_elements) {
    const std::size_t size =
        core::ceil_div(num_elements * sizeof(T), kAlignmentBytes) * kAlignmentBytes;
    return std::exchange(bytes_, bytes_ + size);
  }

  PartialOffsets reserve_partial(std::size_t rows, int columns) {
    return {reserve<core::SoftmaxState>(rows), reserve<float>(rows * columns)};
  }

  /// Extends all that was reserved from `first` on to `num_copies` copies. Returns the size of one.
  std::size_t replicate(Offset first, int num_copies) {
    const std::size_t size = bytes_ - first;
    bytes_ = first + size * num_copies;
    return size;
  }

  template <class T>
  T* get_pointer(Offset offset) const {
    return reinterpret_cast<T*>(memory_ + offset);
  }

  Partial make_partial(PartialOffsets first, std::size_t extra_offset) const {
    return {get_pointer<core::SoftmaxState>(first.states + extra_offset),
            get_pointer<float>(first.acc_o + extra_offset)};
  }

  std::byte* memory_;
  std::size_t bytes_ = 0;
  std::size_t thread_bytes_, partial_bytes_;
  Offset tile_, query_, scores_, starts_, splits_;
  Offset query_rows_, packed_query_, packed_keys_, packed_values_, packed_probs_;
  PartialOffsets split_result_{}, task_result_{}, partials_{};
};

}  // namespace mixmla::cpu
