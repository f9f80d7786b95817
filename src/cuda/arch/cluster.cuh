// Copies that feed every block of a cluster, and the arrivals that go with them (sm_90). A kernel
// launched without clusters is in clusters of one block.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/arch/copy.cuh"
#include "cuda/arch/sync.cuh"

namespace mixmla::cuda::arch {

__device__ __forceinline__ void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n\t"
      "barrier.cluster.arrive.relaxed.aligned;\n\tbarrier.cluster.wait.aligned;" ::
          : "memory");
}

/// True in one lane of a converged warp. Unlike a test of the lane's number, it lets the compiler
/// keep a copy's operands in uniform registers.
__device__ __forceinline__ bool elect_one() {
  int elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// Arrives at this barrier's twin in the cluster's block number `rank`.
__device__ __forceinline__ void arrive_remote(Mbarrier& barrier, int rank) {
  asm volatile(
      "{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [twin];}" ::"r"(get_shared_address(&barrier)),
      "r"(rank)
      : "memory");
}

/// Where a copy lands: at the same address, and on the same barrier, in the first `blocks` blocks.
struct MulticastTarget {
  void* shared;
  Mbarrier& barrier;
  int blocks;

  __device__ __forceinline__ std::uint16_t block_mask() const { return (1 << blocks) - 1; }
};

/// Addresses and size are multiples of 16.
__device__ __forceinline__ void cp_async_bulk_multicast(const MulticastTarget& to,
                                                        const void* global, std::uint32_t bytes,
                                                        std::uint64_t policy) {
  if (to.blocks == 1) return cp_async_bulk(to.shared, global, bytes, to.barrier, policy);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1], %2, [%3], %4, %5;" ::"r"(get_shared_address(to.shared)),
      "l"(global), "r"(bytes), "r"(get_shared_address(&to.barrier)), "h"(to.block_mask()),
      "l"(policy)
      : "memory");
}

/// Copies the box of a three-dimensional tensor that begins at `corner`.
__device__ __forceinline__ void load_tma_tile(const MulticastTarget& to, const CUtensorMap& tensor,
                                              int3 corner, std::uint64_t policy) {
  if (to.blocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(get_shared_address(to.shared)),
        "l"(&tensor), "r"(corner.x), "r"(corner.y), "r"(corner.z),
        "r"(get_shared_address(&to.barrier)), "l"(policy)
        : "memory");
    return;
  }
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
          get_shared_address(to.shared)),
      "l"(&tensor), "r"(corner.x), "r"(corner.y), "r"(corner.z),
      "r"(get_shared_address(&to.barrier)), "h"(to.block_mask()), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& tensor) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&tensor));
}

/// row[lane_index + index] = value in global memory, without a branch.
__device__ __forceinline__ void store_if_not_null(uint4* row, unsigned lane_index, int index,
                                                  uint4 value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b64 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"l"(
          row),
      "l"(row + lane_index + index), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

/// Like copy_16_bytes from `row + lane_offset + offset`, but a null `row` gives zeros. A constant
/// `offset` goes into the instruction.
__device__ __forceinline__ void cp_async_16_zfill(void* shared, const std::uint8_t* row,
                                                  unsigned lane_offset, int offset) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(get_shared_address(shared)),
               "l"(row + lane_offset + offset), "r"(row == nullptr ? 0 : 16)
               : "memory");
}

__device__ __forceinline__ void cp_async_8_zfill(void* shared, const std::uint8_t* row,
                                                 unsigned lane_offset, int offset) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(get_shared_address(shared)),
               "l"(row + lane_offset + offset), "r"(row == nullptr ? 0 : 8)
               : "memory");
}

/// This thread's arrival, made when its copies of 8 and 16 bytes have landed.
__device__ __forceinline__ void cp_async_arrive_noinc(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(get_shared_address(&barrier))
               : "memory");
}

}  // namespace mixmla::cuda::arch
