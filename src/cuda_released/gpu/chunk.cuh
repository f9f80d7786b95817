// A chunk is eight adjacent columns in one thread's registers: the unit of row loads and stores.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cuda_released/core/numeric_types.hpp"
#include "cuda_released/cuda/arch/mma.cuh"

namespace mixmla::released::cuda {

inline constexpr int kChunkColumns = 8;

struct Chunk {
  float values[kChunkColumns];
};

/// A chunk in its memory format. `Codec` is core::Bf16, core::Fp16 or core::Fp32. Conversions are
/// bit-identical to the codec's, and use hardware instructions wherever the two agree.
template <class Codec>
struct alignas(16) PackedChunk {
  using Code = typename Codec::Code;
  static constexpr int kWords = kChunkColumns * sizeof(Code) / sizeof(std::uint32_t);

  /// 32-bit words: with narrower elements the compiler would unpack each load at once and stall on
  /// it.
  std::uint32_t words[kWords];

  __device__ __forceinline__ Code get_code(int i) const {
    if constexpr (kIsFp32) {
      return core::uint_as_float(words[i]);
    } else {
      return static_cast<Code>(words[i / 2] >> (i % 2 * 16));
    }
  }

  /// Packs `get_column_code(i)` for each column i.
  template <class CodeSource>
  __device__ __forceinline__ static PackedChunk from_codes(CodeSource get_column_code) {
    PackedChunk result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kIsFp32) {
        result.words[i] = core::float_as_uint(get_column_code(i));
      } else {
        result.words[i] = get_column_code(2 * i) | std::uint32_t{get_column_code(2 * i + 1)} << 16;
      }
    }
    return result;
  }

  __device__ __forceinline__ static PackedChunk encode(const Chunk& chunk) {
    if constexpr (!kIsFp32) {
      const float* const values = chunk.values;
      if (!may_overflow(chunk)) {
        return {{HardwareType::pack(values[0], values[1]), HardwareType::pack(values[2], values[3]),
                 HardwareType::pack(values[4], values[5]),
                 HardwareType::pack(values[6], values[7])}};
      }
    }
    return from_codes([&](int i) { return Codec::encode(chunk.values[i]); });
  }

  __device__ __forceinline__ Chunk decode() const {
    Chunk result;
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) {
      if constexpr (kIsFp16) {
        result.values[i] = __half2float(__ushort_as_half(get_code(i)));
      } else {
        result.values[i] = Codec::decode(get_code(i));
      }
    }
    return result;
  }

  /// Returns chunk `chunk_index` of `row`, which must be 16-byte aligned.
  __device__ __forceinline__ static PackedChunk& at(std::uint8_t* row, int chunk_index) {
    return reinterpret_cast<PackedChunk*>(row)[chunk_index];
  }

 private:
  static constexpr bool kIsFp32 = std::is_same_v<Codec, core::Fp32>;
  static constexpr bool kIsFp16 = std::is_same_v<Codec, core::Fp16>;
  using HardwareType = std::conditional_t<kIsFp16, arch::Fp16, arch::Bf16>;

  /// The hardware rounds a large finite value to infinity; the codecs saturate.
  __device__ __forceinline__ static bool may_overflow(const Chunk& chunk) {
    float amax = 0;
#pragma unroll
    for (const float value : chunk.values) amax = fmaxf(amax, fabsf(value));
    return amax > (kIsFp16 ? 65504.0F : 0x1p127F);
  }
};

}  // namespace mixmla::released::cuda
