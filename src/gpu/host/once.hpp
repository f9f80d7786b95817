// One-time initialization that may throw.
#pragma once

#include <atomic>
#include <mutex>

namespace mixmla::gpu {

/// Replaces std::call_once, which aborts on an exception in the Python module: glibc's pthread_once
/// unwinds with the shared libgcc, and the module with its static one.
class Once {
 public:
  /// Calls `initialize` unless an earlier call of it has returned.
  template <class Function>
  void run(Function initialize) {
    if (is_done_.load(std::memory_order_acquire)) return;
    const std::scoped_lock lock(mutex_);
    if (is_done_.load(std::memory_order_relaxed)) return;
    initialize();
    is_done_.store(true, std::memory_order_release);
  }

 private:
  std::atomic<bool> is_done_ = false;
  std::mutex mutex_;
};

}  // namespace mixmla::gpu
