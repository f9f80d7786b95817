// Kernels that run concurrently with the library's: one that occupies SMs, and a producer that
// triggers programmatic dependent launch (PDL) early. concurrent_kernels.py builds and loads them.
#include <cuda_runtime.h>

#include <cstdint>

struct Copies {
  static constexpr int kCapacity = 8;
  std::uint8_t* destination[kCapacity];
  const std::uint8_t* source[kCapacity];
  std::int64_t bytes[kCapacity];
};

namespace {

enum Status : std::uint8_t { kWaiting = 0, kRunning = 1, kReleased = 2, kTimedOut = 3 };

__device__ std::int64_t get_time_ns() {
  std::int64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

/// `flags` is host memory: the host's release flag, then each block's Status.
__global__ void occupy_kernel(volatile int* flags, std::int64_t timeout_ns) {
  const std::int64_t deadline = get_time_ns() + timeout_ns;
  volatile int& status = flags[1 + blockIdx.x];
  status = kRunning;
  __threadfence_system();
  while (flags[0] == 0 && get_time_ns() < deadline) __nanosleep(50'000);
  status = flags[0] == 0 ? kTimedOut : kReleased;
}

__global__ void delayed_copy_kernel(Copies copies, std::int64_t delay_ns) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  const std::int64_t start = get_time_ns();
  while (get_time_ns() < start + delay_ns) __nanosleep(1000);
  const std::int64_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  for (int copy = 0; copy < Copies::kCapacity; ++copy) {
    for (std::int64_t i = thread; i < copies.bytes[copy]; i += gridDim.x * blockDim.x) {
      copies.destination[copy][i] = copies.source[copy][i];
    }
  }
}

}  // namespace

/// Each block allocates all of an SM's shared memory, so that no other block can be resident.
extern "C" int occupy_sms(int count, int shared_bytes, int* flags, std::int64_t timeout_ns,
                          cudaStream_t stream) {
  cudaFuncSetAttribute(occupy_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  occupy_kernel<<<count, 1, shared_bytes, stream>>>(flags, timeout_ns);
  return cudaGetLastError();
}

/// Launches 16 blocks, which leaves most SMs to the dependent kernel.
extern "C" int copy_after_delay(const Copies* copies, std::int64_t delay_ns, cudaStream_t stream) {
  delayed_copy_kernel<<<16, 256, 0, stream>>>(*copies, delay_ns);
  return cudaGetLastError();
}
