// The two mainloops of the WGMMA kernel: shared-memory layout, loads, and the QK and PV GEMMs.
//
// An SM has 512 registers for one thread of each of the four warpgroups. acc_o takes 128 in each PV
// warpgroup, wgmma can use none of a thread's first 24, and the QK warpgroup gets the remainder.
#pragma once

#include <type_traits>

#include "cuda_released/cuda/decode_wgmma/quantized/pv.cuh"
#include "cuda_released/cuda/decode_wgmma/quantized/qk.cuh"
#include "cuda_released/cuda/decode_wgmma/unquantized/pv.cuh"
#include "cuda_released/cuda/decode_wgmma/unquantized/qk.cuh"

namespace mixmla::released::cuda::decode_wgmma {

/// For 16-bit caches.
template <class Format>
struct UnquantizedMainloop {
  using PipelineStorage = unquantized::PipelineStorage;
  using TensorStorage = unquantized::TensorStorage;
  using QkConsumer = unquantized::QkConsumer<typename OperandTraits<Format>::Operand>;
  using PvConsumer = unquantized::PvConsumer<typename OperandTraits<Format>::Operand>;

  static constexpr BoxShape kBox = unquantized::kBox;
  static constexpr int kProducerRegisters = 48;
  static constexpr int kPvRegisters = 160;
  static constexpr int kQueryIterations = 1;  ///< of the KV pipeline, for each work item's Q

  static constexpr int kMinRows = 33;

  /// The softmax takes the row maximum before it applies `softmax_scale`.
  static bool supports_call(const core::DecodeParams& call) { return call.softmax_scale > 0; }
};

/// For quantised caches.
template <class Format>
struct QuantizedMainloop {
  using Tile = quantized::KvTile<Format>;
  using PipelineStorage = quantized::PipelineStorage<Tile>;
  using TensorStorage = quantized::TensorStorage<Tile>;
  using QkConsumer = quantized::QkConsumer<Format>;
  using PvConsumer = quantized::PvConsumer<Format>;

  static constexpr BoxShape kBox = quantized::kBox<Tile>;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kPvRegisters = 168;
  static constexpr int kQueryIterations = 0;  ///< Q would fill all stages, so QK loads it

  /// From this row count on, the MMA kernel needs two blocks, which dequantize every tile twice.
  static constexpr int kMinRows = 17;

  static bool supports_call(const core::DecodeParams& call) {
    return call.q.dtype != DType::fp16 || quantized::kSupportsFp16Query<Tile>;
  }
};

template <class Format>
using MainloopFor = std::conditional_t<OperandTraits<Format>::kScaling == Scaling::none,
                                       UnquantizedMainloop<Format>, QuantizedMainloop<Format>>;

}  // namespace mixmla::released::cuda::decode_wgmma
