// Macros that let one header serve host and device code.
#pragma once

#if defined(__CUDACC__) || defined(__HIPCC__)
// Attributes instead of __forceinline__, which hipcc defines only in its runtime header.
#define MIXMLA_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
// Always inlined, so that no copy compiled for a wide instruction set can reach the linker.
#define MIXMLA_INLINE [[gnu::always_inline]] inline
#endif

// Defined while nvcc or hipcc compiles for the device.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define MIXMLA_DEVICE_CODE
#endif
