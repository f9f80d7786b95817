// The special-function instructions behind core/math.hpp. They flush subnormals to zero.
#pragma once

#include "arch/types.cuh"

namespace mixmla::arch {

__device__ __forceinline__ float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
__device__ __forceinline__ float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
__device__ __forceinline__ float fast_log2(float x) { return __builtin_amdgcn_logf(x); }

}  // namespace mixmla::arch
