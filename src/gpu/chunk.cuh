// Eight adjacent columns in one thread's registers: the unit in which rows are moved and merged.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "core/numeric_types.hpp"
#include "cuda/arch/mma.cuh"

namespace mixmla::cuda {

inline constexpr int kChunkColumns = 8;

struct Chunk {
  float values[kChunkColumns];
};

/// A chunk as it lies in memory. `Codec` is core::Bf16, core::Fp16 or core::Fp32. Conversions give
/// the bytes that the codec does, by hardware wherever the two agree.
template <class Codec>
struct alignas(16) Stored {
  using Code = typename Codec::Code;
  static constexpr int kWords = kChunkColumns * sizeof(Code) / sizeof(std::uint32_t);

  /// Whole words, or the compiler would unpack each load as it lands and so wait for it.
  std::uint32_t words[kWords];

  __device__ __forceinline__ Code code(int i) const {
    if constexpr (kIsFp32) {
      return core::uint_as_float(words[i]);
    } else {
      return static_cast<Code>(words[i / 2] >> (i % 2 * 16));
    }
  }

  /// From `code_of(i)` for each column i.
  template <class Source>
  __device__ __forceinline__ static Stored of_codes(Source code_of) {
    Stored result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kIsFp32) {
        result.words[i] = core::float_as_uint(code_of(i));
      } else {
        result.words[i] = code_of(2 * i) | std::uint32_t{code_of(2 * i + 1)} << 16;
      }
    }
    return result;
  }

  __device__ __forceinline__ static Stored encode(const Chunk& chunk) {
    if constexpr (!kIsFp32) {
      const float* const v = chunk.values;
      if (!may_overflow(chunk)) {
        return {{Rounded::pack(v[0], v[1]), Rounded::pack(v[2], v[3]), Rounded::pack(v[4], v[5]),
                 Rounded::pack(v[6], v[7])}};
      }
    }
    return of_codes([&](int i) { return Codec::encode(chunk.values[i]); });
  }

  __device__ __forceinline__ Chunk decode() const {
    Chunk result;
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) {
      if constexpr (kIsFp16) {
        result.values[i] = __half2float(__ushort_as_half(code(i)));
      } else {
        result.values[i] = Codec::decode(code(i));
      }
    }
    return result;
  }

  /// Chunk number `chunk` of a row that is aligned to 16 bytes.
  __device__ __forceinline__ static Stored& at(std::uint8_t* row, int chunk) {
    return reinterpret_cast<Stored*>(row)[chunk];
  }

 private:
  static constexpr bool kIsFp32 = std::is_same_v<Codec, core::Fp32>;
  static constexpr bool kIsFp16 = std::is_same_v<Codec, core::Fp16>;
  using Rounded = std::conditional_t<kIsFp16, arch::Fp16, arch::Bf16>;

  /// The hardware rounds a large finite value to infinity; the codecs saturate.
  __device__ __forceinline__ static bool may_overflow(const Chunk& chunk) {
    float amax = 0;
#pragma unroll
    for (const float value : chunk.values) amax = fmaxf(amax, fabsf(value));
    return amax > (kIsFp16 ? 65504.0F : 0x1p127F);
  }
};

}  // namespace mixmla::cuda
