// The MFMA kernel's LDS. Rows are padded by 16 bytes against bank conflicts.
#pragma once

#include <cstdint>

#include "gpu/split_barrier.cuh"
#include "hip/decode_mfma/traits.cuh"

namespace mixmla::hip::decode_mfma {

template <class Traits>
struct MainloopStorage {
  /// MFMA operands, in the dequantizer's column order.
  uint4 query[kRows][Traits::kWidth / kChunkColumns + 1];

  union {
    uint4 values[kRoundTokens][Traits::kLatentDim / kChunkColumns + 1];  ///< operands too
    float acc_o[kRows][Traits::kLatentDim + 4];  ///< after the last tile, in the same order
  };

  /// The softmax replaces each four scores by their probabilities' hi and lo parts.
  union {
    alignas(16) float scores[kRows][kTileTokens + 4];
    uint2 probs[kRows][kTileTokens / 4 + 1][2];
  };

  float rescale_factors[kRows];
  std::uint32_t valid_masks[kWaves];  ///< one bit for each of the wave's tokens
};

/// What the mainloop finds in a work item's rows. Each is 0 or 1.
struct WorkFlags {
  int uses_fallback;  ///< see gpu/fp32_fallback.cuh
  int has_invalid_index;
};

template <class Traits>
struct SharedStorage {
  union {
    MainloopStorage<Traits> mainloop;
    CombineStorage<kRows> combine;
  };

  /// For the code around the mainloop. The compiler would keep every kernel argument that it reads
  /// in scalar registers, and spill the mainloop's.
  KernelParams params;

  SchedulerStorage schedule;  ///< `first_work` is the current work item
  PendingCombines combines;
  WorkFlags flags;
};

}  // namespace mixmla::hip::decode_mfma
