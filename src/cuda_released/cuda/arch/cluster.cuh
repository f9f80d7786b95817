// TMA multicast, cluster barriers and zero-filling copies (sm_90). A kernel launched without
// clusters has a cluster size of 1.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda_released/cuda/arch/copy.cuh"
#include "cuda_released/cuda/arch/sync.cuh"

namespace mixmla::released::cuda::arch {

__device__ __forceinline__ void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n\t"
      "barrier.cluster.arrive.relaxed.aligned;\n\tbarrier.cluster.wait.aligned;" ::
          : "memory");
}

/// Returns true in one lane of a converged warp. Unlike a test of the lane index, it lets the
/// compiler keep a copy's operands in uniform registers.
__device__ __forceinline__ bool elect_one() {
  int elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// Arrives at the mbarrier with the same offset as `barrier` in the cluster's block `rank`.
__device__ __forceinline__ void arrive_remote(Mbarrier& barrier, int rank) {
  asm volatile(
      "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(get_shared_address(&barrier)),
      "r"(rank)
      : "memory");
}

/// A multicast destination: the same `shared` and `barrier` offsets in the first `block_count`
/// blocks of the cluster.
struct MulticastTarget {
  void* shared;
  Mbarrier& barrier;
  int block_count;

  __device__ __forceinline__ std::uint16_t get_block_mask() const { return (1 << block_count) - 1; }
};

/// Both addresses and `bytes` must be multiples of 16.
__device__ __forceinline__ void cp_async_bulk_multicast(const MulticastTarget& target,
                                                        const void* global, std::uint32_t bytes,
                                                        std::uint64_t policy) {
  if (target.block_count == 1) {
    return cp_async_bulk(target.shared, global, bytes, target.barrier, policy);
  }
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1], %2, [%3], %4, %5;" ::"r"(get_shared_address(target.shared)),
      "l"(global), "r"(bytes), "r"(get_shared_address(&target.barrier)),
      "h"(target.get_block_mask()), "l"(policy)
      : "memory");
}

/// Loads the TMA box of a 3D tensor that starts at `box_coord`.
__device__ __forceinline__ void load_tma_tile(const MulticastTarget& target,
                                              const CUtensorMap& tensor_map, int3 box_coord,
                                              std::uint64_t policy) {
  if (target.block_count == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(
            get_shared_address(target.shared)),
        "l"(&tensor_map), "r"(box_coord.x), "r"(box_coord.y), "r"(box_coord.z),
        "r"(get_shared_address(&target.barrier)), "l"(policy)
        : "memory");
    return;
  }
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
          get_shared_address(target.shared)),
      "l"(&tensor_map), "r"(box_coord.x), "r"(box_coord.y), "r"(box_coord.z),
      "r"(get_shared_address(&target.barrier)), "h"(target.get_block_mask()), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& tensor_map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&tensor_map));
}

/// Stores `value` to global row[lane_index + index] unless `row` is null, without a branch.
__device__ __forceinline__ void store_if_not_null(uint4* row, unsigned lane_index, int index,
                                                  uint4 value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b64 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}" ::"l"(
          row),
      "l"(row + lane_index + index), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

/// Like cp_async_16 from `row + lane_offset + offset`, but zero-fills if `row` is null. A constant
/// `offset` becomes an immediate operand.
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

/// Makes this thread's arrival at `barrier` when its earlier cp.async copies complete.
__device__ __forceinline__ void cp_async_arrive_noinc(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(get_shared_address(&barrier))
               : "memory");
}

}  // namespace mixmla::released::cuda::arch
