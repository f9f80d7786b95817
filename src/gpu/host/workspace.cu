// The caller's workspace, and the default workspace for calls without one.
//
// The default workspace retains no memory of the caller's allocator after a call, because PyTorch's
// may be serving a CUDA graph's private pool, during a capture or during torch.compile's warm-up.
// Retained memory comes from cudaMalloc:
//
//             counters                                   partials
//   eager     one block per stream                       one buffer per stream for the default and
//                                                        one more; otherwise a temporary
//   capture   one block per capture and stream, until    a temporary
//             the graph is destroyed
//
// Counters are zeroed once per block. A memset between two calls would prevent their overlap by
// PDL. A stream's memory is never freed or reassigned: its pending kernels may use that memory, and
// its handle cannot be queried later, since the caller may have destroyed it.
#include <array>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "gpu/backend.hpp"
#include "launch.cuh"  // from the vendor's directory

namespace mixmla::gpu {
namespace {

using namespace vendor;

/// The streams of a device, besides the default stream, that retain a partials buffer (35 MB on an
/// H100). It saves the host time of one allocation per call.
constexpr int kMaxPartialsBuffers = 1;

/// cudaMalloc that is legal while any thread captures a graph.
cudaError_t malloc_during_capture(void** pointer, std::size_t bytes) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check_status(cudaThreadExchangeStreamCaptureMode(&mode), "setting the capture mode");
  const cudaError_t status = cudaMalloc(pointer, bytes);
  check_status(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture mode");
  return status;
}

/// The counter blocks of one device. Blocks are not zeroed.
class CounterPool {
 public:
  void* allocate() {
    if (void* block = pop_free_block()) return block;
    void* block = nullptr;
    check_status(malloc_during_capture(&block, kCounterBytes), "allocating workspace counters");
    return block;
  }

  /// The block returns to the pool once `graph` and its executable graphs are destroyed and their
  /// launches have completed.
  void* allocate_for_graph(cudaGraph_t graph) {
    void* block = allocate();
    cudaUserObject_t object = nullptr;
    check_status(cudaUserObjectCreate(&object, new GraphBlock{this, block}, release_graph_block, 1,
                                      cudaUserObjectNoDestructorSync),
                 "creating a user object");
    check_status(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
                 "attaching workspace counters to the graph");
    return block;
  }

 private:
  struct GraphBlock {
    CounterPool* pool;
    void* block;
  };

  /// Runs on a thread of the driver, and must not call CUDA.
  static void CUDART_CB release_graph_block(void* pointer) {
    const std::unique_ptr<GraphBlock> released(static_cast<GraphBlock*>(pointer));
    const std::scoped_lock lock(released->pool->mutex_);
    released->pool->free_blocks_.push_back(released->block);
  }

  void* pop_free_block() {
    const std::scoped_lock lock(mutex_);
    if (free_blocks_.empty()) return nullptr;
    void* block = free_blocks_.back();
    free_blocks_.pop_back();
    return block;
  }

  std::mutex mutex_;  ///< never held during a CUDA call
  std::vector<void*> free_blocks_;
};

/// The memory that one device retains for its default workspaces.
class WorkspaceCache {
 public:
  /// Returns zeroed counters, and `partials` = nullptr if the call must allocate a temporary.
  /// `stream.device` is the current device.
  Workspace get_workspace(const core::DecodeParams& params, DeviceStream stream) {
    const auto handle = static_cast<cudaStream_t>(stream.handle);
    cudaStreamCaptureStatus status{};
    unsigned long long capture_id = 0;
    cudaGraph_t graph = nullptr;
    check_status(cudaStreamGetCaptureInfo(handle, &status, &capture_id, &graph),
                 "querying the stream's capture status");
    if (status == cudaStreamCaptureStatusInvalidated) {
      check_status(cudaErrorStreamCaptureInvalidated, "capturing decode");
    }

    // cudaStreamPerThread denotes a different stream in each thread.
    const auto thread =
        handle == cudaStreamPerThread ? std::this_thread::get_id() : std::thread::id();
    const std::scoped_lock lock(mutex_);
    StreamState& state = streams_[{stream.handle, thread}];

    if (status == cudaStreamCaptureStatusActive) {
      // A graph may be replayed on any stream, so it cannot use this stream's eager counters.
      if (state.graph_counters == nullptr || state.capture_id != capture_id) {
        state.graph_counters = zero_counters(counter_pool_.allocate_for_graph(graph), stream);
        state.capture_id = capture_id;
      }
      return {state.graph_counters, nullptr};
    }

    if (state.counters == nullptr) state.counters = zero_counters(counter_pool_.allocate(), stream);
    // Such a call may launch two kernels, and another thread may launch one between them.
    if (params.batch_invariant) return {state.counters, nullptr};
    if (!state.partials) state.partials = allocate_partials(params, stream);
    return {state.counters, *state.partials};
  }

 private:
  struct StreamState {
    void* counters = nullptr;
    std::optional<void*> partials;  ///< the result of allocate_partials, which runs once
    void* graph_counters = nullptr;
    unsigned long long capture_id = 0;  ///< of the capture that owns `graph_counters`
  };

  static void* zero_counters(void* counters, DeviceStream stream) {
    prepare_workspace(counters, stream);
    return counters;
  }

  /// Returns nullptr past kMaxPartialsBuffers, or if the caller's allocator has reserved all
  /// memory.
  void* allocate_partials(const core::DecodeParams& params, DeviceStream stream) {
    if (stream.handle != nullptr) {
      if (partials_buffer_count_ == kMaxPartialsBuffers) return nullptr;
      ++partials_buffer_count_;
    }
    void* partials = nullptr;
    if (malloc_during_capture(&partials, get_partials_bytes(params, stream.device)) ==
        cudaSuccess) {
      return partials;
    }
    static_cast<void>(cudaGetLastError());  // Clears the error.
    return nullptr;
  }

  std::mutex mutex_;
  std::map<std::pair<void*, std::thread::id>, StreamState> streams_;
  int partials_buffer_count_ = 0;
  CounterPool counter_pool_;
};

WorkspaceCache& get_workspace_cache(int device) {
  // Never destroyed: a graph may release its counters after the static destructors have run.
  static auto& caches = *new std::array<WorkspaceCache, kMaxDevices>;
  return caches.at(device);
}

}  // namespace

std::size_t get_workspace_bytes(const core::DecodeParams& params, int device) {
  return kCounterBytes + get_partials_bytes(params, device);
}

void prepare_workspace(void* workspace, DeviceStream stream) {
  const DeviceGuard guard(stream.device);
  check_status(
      cudaMemsetAsync(workspace, 0, kCounterBytes, static_cast<cudaStream_t>(stream.handle)),
      "zeroing the workspace counters");
}

void decode_with_workspace(const core::DecodeParams& params, void* workspace, DeviceStream stream) {
  const DeviceGuard guard(stream.device);
  decode(params, {workspace, static_cast<std::byte*>(workspace) + kCounterBytes}, stream);
}

void decode_with_default_workspace(const core::DecodeParams& params,
                                   std::pmr::memory_resource& allocator, DeviceStream stream) {
  const DeviceGuard guard(stream.device);
  const Workspace cached = get_workspace_cache(stream.device).get_workspace(params, stream);
  if (cached.partials != nullptr) return decode(params, cached, stream);

  const std::size_t bytes = get_partials_bytes(params, stream.device);
  const auto deallocate = [&](void* pointer) {
    allocator.deallocate(pointer, bytes, kWorkspaceAlignment);
  };
  const std::unique_ptr<void, decltype(deallocate)> partials(
      allocator.allocate(bytes, kWorkspaceAlignment), deallocate);
  decode(params, {cached.counters, partials.get()}, stream);
}

}  // namespace mixmla::gpu
