// The part of the HIP runtime that mixmla calls, on host memory. No stream is ever capturing.
//
// MIXMLA_SIMULATOR_CUS sets the device's CU count, and MIXMLA_SIMULATOR_TARGET its reported target.
#pragma once

#include <cstdlib>
#include <cstring>

struct dim3 {
  unsigned x, y, z;

  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

enum hipError_t { hipSuccess, hipErrorNotSupported, hipErrorStreamCaptureInvalidated };
enum hipStreamCaptureMode { hipStreamCaptureModeRelaxed };
enum hipStreamCaptureStatus {
  hipStreamCaptureStatusNone,
  hipStreamCaptureStatusActive,
  hipStreamCaptureStatusInvalidated
};
enum { hipUserObjectNoDestructorSync, hipGraphUserObjectMove };

using hipStream_t = struct SimulatedStream*;
using hipGraph_t = struct SimulatedGraph*;
using hipUserObject_t = struct SimulatedUserObject*;
#define hipStreamPerThread reinterpret_cast<hipStream_t>(2)

struct hipDeviceProp_t {
  const char* name;
  const char* gcnArchName;
  int multiProcessorCount;
};

inline hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int /*device*/) {
  const char* const target = std::getenv("MIXMLA_SIMULATOR_TARGET");
  const char* const cu_count = std::getenv("MIXMLA_SIMULATOR_CUS");
  *properties = {"Simulator", target != nullptr ? target : MIXMLA_HIP_ARCHITECTURES ":xnack-",
                 cu_count != nullptr ? std::atoi(cu_count) : 6};
  return hipSuccess;
}

inline hipError_t hipGetDevice(int* device) {
  *device = 0;
  return hipSuccess;
}

inline hipError_t hipMalloc(void** pointer, std::size_t bytes) {
  constexpr std::size_t kAlignment = 256;
  *pointer = std::memset(std::aligned_alloc(kAlignment, bytes), 0xff, bytes);
  return hipSuccess;
}

inline hipError_t hipMemsetAsync(void* pointer, int value, std::size_t bytes, hipStream_t) {
  std::memset(pointer, value, bytes);
  return hipSuccess;
}

inline hipError_t hipStreamGetCaptureInfo_v2(hipStream_t, hipStreamCaptureStatus* status,
                                             unsigned long long*, hipGraph_t*) {
  *status = hipStreamCaptureStatusNone;
  return hipSuccess;
}

inline hipError_t hipSetDevice(int) { return hipErrorNotSupported; }
inline hipError_t hipGetLastError() { return hipSuccess; }
inline const char* hipGetErrorString(hipError_t) { return "not simulated"; }
inline hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode*) { return hipSuccess; }
inline hipError_t hipUserObjectCreate(hipUserObject_t*, void*, void (*)(void*), int, int) {
  return hipErrorNotSupported;
}
inline hipError_t hipGraphRetainUserObject(hipGraph_t, hipUserObject_t, int, int) {
  return hipErrorNotSupported;
}
