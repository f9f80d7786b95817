// Warpgroup matrix instructions (sm_90a): D[64, N] += A[64, 16] B[16, N], accumulated in fp32.
//
// Warp w holds rows 16 w to 16 w + 15 of D. With quad = lane / 4 and quad_lane = lane % 4, a
// thread's element 4 j + 2 h + i is at row quad + 8 h and column 8 j + 2 quad_lane + i. Its A
// register 2 j + h holds the same pair of columns.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda_released/cuda/arch/copy.cuh"
#include "cuda_released/cuda/arch/mma.cuh"
#include "cuda_released/cuda/arch/sync.cuh"

namespace mixmla::released::cuda::arch {

inline constexpr int kWarpgroupThreads = 128;

/// A 16-bit matrix in shared memory, 64 rows of 64 elements, in the 128-byte swizzle.
struct alignas(1024) SwizzledTile {
  static constexpr int kRows = 64;
  static constexpr int kRowElements = 64;
  static constexpr int kRowBytes = 128;
  static constexpr int kRowChunks = 8;

  uint4 chunks[kRows * kRowChunks];

  /// Returns the 16 bytes of `row` that start at element 8 * `chunk`.
  __device__ __forceinline__ uint4& at(unsigned row, unsigned chunk) {
    return chunks[row * kRowChunks + (chunk ^ (row % kRowChunks))];
  }
};

/// The contiguous dimension of an operand in a SwizzledTile.
enum class Major : std::uint8_t {
  k,  ///< a tile row is one row of A or one column of B
  mn  ///< a tile row is one row of B; columns past 64 continue in the next subtile
};

/// The matrix descriptor of one k-step (K = 16) of an operand in shared memory.
template <Major kMajor>
class SmemDescriptor {
 public:
  __device__ __forceinline__ explicit SmemDescriptor(const SwizzledTile* subtile)
      : low_((get_shared_address(subtile) & kBlockOffsetMask) / kAddressGranularity |
             sizeof(SwizzledTile) / kAddressGranularity << 16) {}

  /// Returns the descriptor `subtile_offset` subtiles further on, at K = 16 * `k_step` in that
  /// subtile.
  __device__ __forceinline__ SmemDescriptor at(int subtile_offset, int k_step) const {
    constexpr int kStepBytes = kMajor == Major::k ? 32 : 16 * SwizzledTile::kRowBytes;
    SmemDescriptor result = *this;
    result.low_ +=
        (subtile_offset * sizeof(SwizzledTile) + k_step * kStepBytes) / kAddressGranularity;
    return result;
  }

  __device__ __forceinline__ std::uint64_t get_bits() const {
    constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
    constexpr std::uint64_t kEightRowStride =
        std::uint64_t{8 * SwizzledTile::kRowBytes / kAddressGranularity} << 32;
    return kSwizzle128 | kEightRowStride | low_;
  }

 private:
  static constexpr std::uint32_t kAddressGranularity = 16;
  static constexpr std::uint32_t kBlockOffsetMask = 0x3ffff;  ///< drops the rank in a cluster

  std::uint32_t low_;  ///< the start address, and the stride between subtiles
};

/// Orders earlier writes of accumulators and A registers before the instructions that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most kPending committed groups are still running.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of an accumulator across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void fence_accumulator(float (&accumulator)[kCount]) {
#pragma unroll
  for (float& value : accumulator) asm volatile("" : "+f"(value)::"memory");
}

template <int kParts, int kCount>
__device__ __forceinline__ void fence_accumulator(float (&accumulators)[kParts][kCount]) {
#pragma unroll
  for (auto& accumulator : accumulators) fence_accumulator(accumulator);
}

/// Rereads threadIdx.x, so that no value derived from it stays live outside the caller's scope.
__device__ __forceinline__ unsigned read_thread_index() {
  unsigned index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

/// Stores four 8 x 8 matrices, of which each lane holds one pair each. Lane l passes the
/// destination of row l % 8 of matrix l / 8.
__device__ __forceinline__ void store_matrices(uint4& row, const Packed16x2 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   get_shared_address(&row)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

/// The reverse of store_matrices.
__device__ __forceinline__ void load_matrices(Packed16x2 (&pairs)[4], const uint4& row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(get_shared_address(&row))
               : "memory");
}

/// Synchronises like `barrier.sync()`, and returns the OR of `vote` over its threads.
__device__ __forceinline__ bool sync_any(NamedBarrier barrier, bool vote) {
  int result = 0;
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p;}"
      : "=r"(result)
      : "r"(int{vote}), "r"(barrier.id), "r"(barrier.thread_count)
      : "memory");
  return __any_sync(kFullMask, result != 0);  // tells the compiler that it is warp-uniform
}

#define MIXMLA_8_ACC(d, i)                                                                    \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define MIXMLA_32_ACC(d, i) \
  MIXMLA_8_ACC(d, i), MIXMLA_8_ACC(d, i + 8), MIXMLA_8_ACC(d, i + 16), MIXMLA_8_ACC(d, i + 24)
#define MIXMLA_FIRST_32                                                                   \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
  "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MIXMLA_SECOND_32                                                                  \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

/// One wgmma on operands of `Type`. The asm operand `flag` sets its `scale_d` predicate.
#define MIXMLA_WGMMA(shape, flag, operands, ...)                   \
  if constexpr (std::is_same_v<Type, Fp16>) {                      \
    asm volatile("{.reg .pred scale_d; setp.ne.b32 scale_d, " flag \
                 ", 0; wgmma.mma_async.sync."                      \
                 "aligned." shape ".f32.f16.f16 " operands ";}"    \
                 : __VA_ARGS__);                                   \
  } else {                                                         \
    asm volatile("{.reg .pred scale_d; setp.ne.b32 scale_d, " flag \
                 ", 0; wgmma.mma_async.sync."                      \
                 "aligned." shape ".f32.bf16.bf16 " operands ";}"  \
                 : __VA_ARGS__);                                   \
  }

/// N = 64, with A in registers. If `accumulate` is false, D is overwritten.
template <class Type, Major kMajor>
__device__ __forceinline__ void wgmma(float (&d)[32], const Packed16x2 (&a)[4],
                                      SmemDescriptor<kMajor> b, bool accumulate = true) {
  MIXMLA_WGMMA("m64n64k16", "%37",
               "{" MIXMLA_FIRST_32 "}, {%32, %33, %34, %35}, %36, scale_d, 1, 1, %38",
               MIXMLA_32_ACC(d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.get_bits()),
               "r"(int{accumulate}), "n"(int{kMajor == Major::mn}))
}

/// N = 64, with A in shared memory.
template <class Type>
__device__ __forceinline__ void wgmma(float (&d)[32], SmemDescriptor<Major::k> a,
                                      SmemDescriptor<Major::k> b, bool accumulate = true) {
  MIXMLA_WGMMA("m64n64k16", "%34", "{" MIXMLA_FIRST_32 "}, %32, %33, scale_d, 1, 1, 0, 0",
               MIXMLA_32_ACC(d, 0) : "l"(a.get_bits()), "l"(b.get_bits()), "r"(int{accumulate}))
}

/// N = 128, with A in shared memory.
template <class Type>
__device__ __forceinline__ void wgmma(float (&d)[64], SmemDescriptor<Major::k> a,
                                      SmemDescriptor<Major::mn> b, bool accumulate = true) {
  MIXMLA_WGMMA("m64n128k16", "%66",
               "{" MIXMLA_FIRST_32 ", " MIXMLA_SECOND_32 "}, %64, %65, scale_d, 1, 1, 0, 1",
               MIXMLA_32_ACC(d, 0), MIXMLA_32_ACC(d, 32) : "l"(a.get_bits()), "l"(b.get_bits()),
               "r"(int{accumulate}))
}

#undef MIXMLA_WGMMA
#undef MIXMLA_SECOND_32
#undef MIXMLA_FIRST_32
#undef MIXMLA_32_ACC
#undef MIXMLA_8_ACC

}  // namespace mixmla::released::cuda::arch
