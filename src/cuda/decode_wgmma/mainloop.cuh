// The two mainloops of the WGMMA kernel: shared-memory layout, loads, and the QK and PV GEMMs.
//
// An SM has 512 registers for one thread of each of the four warpgroups. acc_o takes 128 in each PV
// warpgroup, wgmma can use none of a thread's first 24, and the QK warpgroup gets the remainder.
#pragma once

#include <type_traits>

#include "cuda/decode_wgmma/quantized/pv.cuh"
#include "cuda/decode_wgmma/quantized/qk.cuh"
#include "cuda/decode_wgmma/unquantized/pv.cuh"
#include "cuda/decode_wgmma/unquantized/qk.cuh"

namespace mixmla::cuda::decode_wgmma {

/// For 16-bit caches. Query rows are on M, so a block always computes 64.
template <class Traits>
struct UnquantizedMainloop : Traits {
  using PipelineStorage = unquantized::PipelineStorage<Traits>;
  using TensorStorage = unquantized::TensorStorage<Traits>;
  using QkConsumer = unquantized::QkConsumer<Traits>;
  using PvConsumer = unquantized::PvConsumer<Traits>;

  static constexpr BoxShape kBox = unquantized::kBox;
  static constexpr int kProducerRegisters = 48;
  static constexpr int kPvRegisters = 160;
  static constexpr int kQueryIterations = 1;  ///< of the KV pipeline, for each work item's Q
};

/// For quantized caches. Query rows are on N, so a block computes 32, 48 or 64.
template <class Traits>
struct QuantizedMainloop : Traits {
  using Tile = quantized::KvTile<Traits>;
  using PipelineStorage = quantized::PipelineStorage<Tile>;
  using TensorStorage = quantized::TensorStorage<Tile>;
  using QkConsumer = quantized::QkConsumer<Traits>;
  using PvConsumer = quantized::PvConsumer<Traits>;

  static constexpr BoxShape kBox = quantized::kBox<Tile>;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kPvRegisters = 168;
  static constexpr int kQueryIterations = 0;  ///< Q would fill all stages, so QK loads it
};

}  // namespace mixmla::cuda::decode_wgmma
