// HIP's device language and the AMDGPU builtins that mixmla uses, for a host compiler.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "hip/hip_runtime_api.h"
#include "instructions.hpp"
#include "scheduler.hpp"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads)

#define threadIdx simulator::thread_index
#define blockIdx simulator::block_index
#define gridDim simulator::grid_size

// Memory is sequentially consistent. ThreadSanitizer checks the orders of atomics, but no scope.
#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_sched_barrier(mask)
#define __hip_atomic_load(word, order, scope) (simulator::note_poll(), __atomic_load_n(word, order))
#define __hip_atomic_store(word, value, order, scope) __atomic_store_n(word, value, order)
#define __hip_atomic_fetch_add(word, value, order, scope) __atomic_fetch_add(word, value, order)

#define __syncthreads simulator::sync_block
#define __builtin_amdgcn_s_barrier simulator::sync_block_unless_deleted
#define __builtin_amdgcn_wave_barrier simulator::sync_wave
#define __builtin_amdgcn_ballot_w64 simulator::ballot
#define __builtin_amdgcn_ds_bpermute simulator::permute_lanes
#define __builtin_amdgcn_readfirstlane simulator::read_uniform
#define __builtin_amdgcn_perm simulator::permute_bytes

#define __builtin_amdgcn_mfma_f32_16x16x32_bf16(a, b, c, ...) simulator::multiply_bf16(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) simulator::multiply_bf16(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x32_f16(a, b, c, ...) simulator::multiply_fp16(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) simulator::multiply_fp16(a, b, c)
#define __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4 simulator::convert_fp4_to_bf16
#define __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8 simulator::convert_fp8_to_bf16
#define __builtin_amdgcn_cvt_scalef32_pk_f16_fp8 simulator::convert_fp8_to_fp16

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}

template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline int __clz(unsigned value) { return std::countl_zero(value); }

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((std::uint64_t{high} << 32 | low) << shift % 32 >> 32);
}

/// Only declared: a template in src/gpu names it, but the HIP kernels do not instantiate that.
unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors);

inline void atomicOr(int* word, int value) { __atomic_fetch_or(word, value, __ATOMIC_RELAXED); }

/// A launch runs on one host thread, so nothing intervenes between the load and the store.
inline void atomicMax(unsigned* word, unsigned value) {
  __atomic_store_n(word, max(__atomic_load_n(word, __ATOMIC_RELAXED), value), __ATOMIC_RELAXED);
}
