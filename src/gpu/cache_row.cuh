// Loads and stores one row with a group of kLanesPerRow lanes, in the layout of the format's
// traits.
//
// Lane l of the group handles chunks l, l + kLanesPerRow and so on. A row type has `load(chunk)`,
// which only reads memory and whose result has `decode()`, and `store(chunk, values)`.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/quantize.cuh"
#include "arch/warp.cuh"
#include "core/cache.hpp"
#include "core/dims.hpp"
#include "core/formats/formats.hpp"
#include "gpu/chunk.cuh"
#include "gpu/quantized_chunk.cuh"

namespace mixmla::gpu {

inline constexpr int kLanesPerRow = 16;
static_assert(arch::kWarpSize % kLanesPerRow == 0);

inline constexpr int kMaxChunksPerLane =
    core::ceil_div(core::kMaxWidth / kChunkColumns, kLanesPerRow);

__device__ __forceinline__ int get_lane_in_row() { return threadIdx.x % kLanesPerRow; }

template <class Traits>
__device__ __forceinline__ std::uint32_t compute_amax_bits(const Chunk& chunk) {
  std::uint32_t amax_bits = 0;
#pragma unroll
  for (const float value : chunk.values) {
    amax_bits = max(amax_bits, Traits::Rule::get_amax_operand(value));
  }
  return amax_bits;
}

/// One row of a cache. The lanes whose chunks share a block scale must call `store` together.
template <class Traits>
class CacheRow {
  using Element = typename Traits::Element;
  using ScaleCode = typename Traits::Scale::Code;
  using MainCodes = PackedChunk<Element>;
  using RopeCodes = PackedChunk<typename Traits::RopeElement>;
  static constexpr core::ScaleLocation kScaleLocation = Traits::kScaleLocation;

 public:
  /// `is_rope` is a compile-time constant in each unrolled iteration that lies within one part.
  struct Codes {
    bool is_rope;
    MainCodes main;
    ScaleCode scale;
    RopeCodes rope;

    __device__ __forceinline__ Chunk decode() const {
      if (is_rope) return rope.decode();
      Chunk result = main.decode();
      if constexpr (kScaleLocation != core::ScaleLocation::none) {
#pragma unroll
        for (float& value : result.values) value *= Traits::Scale::decode(scale);
      }
      return result;
    }
  };

  __device__ __forceinline__ CacheRow(const core::Cache& cache, core::RowLocation location)
      : cache_(cache), data_(cache.row(location)) {
    if constexpr (kScaleLocation == core::ScaleLocation::per_tensor) {
      tensor_scale_ = *static_cast<const float*>(cache.scale);
      tensor_reciprocal_ = 1 / tensor_scale_;
    } else if constexpr (kScaleLocation == core::ScaleLocation::separate) {
      lane_scales_ =
          cache.row_scales(location) + get_lane_in_row() / kBlockChunks * cache.scale_block_stride;
    }
  }

  __device__ __forceinline__ Codes load(int chunk) const {
    if (is_rope(chunk)) return {.is_rope = true, .rope = get_rope_codes(chunk)};
    Codes codes{.is_rope = false, .main = get_main_codes(chunk)};
    if constexpr (kScaleLocation == core::ScaleLocation::per_tensor) codes.scale = tensor_scale_;
    if constexpr (kBlockChunks > 0) codes.scale = get_block_scale(chunk);
    return codes;
  }

  __device__ __forceinline__ void store(int chunk, const Chunk& values) const {
    if (is_rope(chunk)) {
      get_rope_codes(chunk) = RopeCodes::encode(values);
    } else if constexpr (kBlockChunks > 0) {
      store_with_block_scale(chunk, values);
    } else if constexpr (kScaleLocation == core::ScaleLocation::per_tensor) {
      get_main_codes(chunk) = MainCodes::encode(divide_by_tensor_scale(values));
    } else {
      get_main_codes(chunk) = MainCodes::encode(values);
    }
  }

 private:
  static constexpr bool kElementHasNan = requires { Element::kNanCode; };
  static constexpr int kBlockChunks = Traits::kBlockColumns / kChunkColumns;
  static_assert(kLanesPerRow % std::max(kBlockChunks, 1) == 0,
                "a block's chunks belong to adjacent lanes");

  /// Used only by a format with a RoPE part, which has a fixed width.
  static constexpr int kFirstRopeChunk =
      (Traits::kFixedWidth - Traits::kRopePartColumns) / kChunkColumns;

  __device__ __forceinline__ static bool is_rope(int chunk) {
    return Traits::kRopePartColumns > 0 && chunk >= kFirstRopeChunk;
  }

  __device__ __forceinline__ MainCodes& get_main_codes(int chunk) const {
    return reinterpret_cast<MainCodes*>(data_)[chunk];
  }

  __device__ __forceinline__ RopeCodes& get_rope_codes(int chunk) const {
    return reinterpret_cast<RopeCodes*>(data_ + Traits::kRopeOffset)[chunk - kFirstRopeChunk];
  }

  __device__ __forceinline__ ScaleCode& get_block_scale(int chunk) const {
    if constexpr (kScaleLocation == core::ScaleLocation::row) {
      return reinterpret_cast<ScaleCode*>(data_ + Traits::kScalesOffset)[chunk / kBlockChunks];
    } else {
      const int first_block = (chunk - get_lane_in_row()) / kBlockChunks;  // constant once unrolled
      return *reinterpret_cast<ScaleCode*>(lane_scales_ + first_block * cache_.scale_block_stride);
    }
  }

  __device__ __forceinline__ void store_with_block_scale(int chunk, Chunk values) const {
    const ScaleCode scale = Traits::Rule::compute_scale(
        arch::reduce_max_in_group<kBlockChunks>(compute_amax_bits<Traits>(values)));
#pragma unroll
    for (float& value : values.values) value = Traits::Rule::divide(value, scale);
    MainCodes codes = MainCodes::encode(values);
    // Where the element type has no NaN, the scale stores it and the codes are 0.
    if constexpr (!kElementHasNan) {
      if (scale == Traits::Scale::kNanCode) codes = {};
    }
    get_main_codes(chunk) = codes;
    if (chunk % kBlockChunks == 0) get_block_scale(chunk) = scale;
  }

  /// Returns correctly rounded quotients wherever they do not saturate. For a moderate scale it
  /// uses the refinement step of a division, without its reciprocal and its range checks.
  __device__ __forceinline__ Chunk divide_by_tensor_scale(Chunk values) const {
    if (tensor_scale_ > 0x1p-60F && tensor_scale_ < 0x1p60F) {
#pragma unroll
      for (float& value : values.values) {
        const float estimate = value * tensor_reciprocal_;
        const float residual = fmaf(estimate, tensor_scale_, -value);
        value = fabsf(estimate) < 2 * Element::kMax ? fmaf(-residual, tensor_reciprocal_, estimate)
                                                    : estimate;
      }
    } else {
#pragma unroll
      for (float& value : values.values) value /= tensor_scale_;
    }
    return values;
  }

  const core::Cache& cache_;
  std::uint8_t* data_;
  std::uint8_t* lane_scales_ = nullptr;  ///< separate scales: that of this lane's first chunk
  float tensor_scale_ = 1;
  float tensor_reciprocal_ = 1;
};

/// One of the caller's rows of bf16, fp16 or fp32, which may be aligned only to its element.
template <class Codec>
struct UnquantizedRow {
  using Codes = PackedChunk<Codec>;

  std::uint8_t* data;

  __device__ __forceinline__ Codes load(int chunk) const {
    if (is_aligned()) return Codes::at(data, chunk);
    return Codes::from_codes([&](int i) { return get_element(chunk, i); });
  }

  __device__ __forceinline__ void store(int chunk, const Chunk& values) const {
    const Codes codes = Codes::encode(values);
    if (is_aligned()) {
      Codes::at(data, chunk) = codes;
      return;
    }
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) get_element(chunk, i) = codes.get_code(i);
  }

 private:
  __device__ __forceinline__ bool is_aligned() const {
    return reinterpret_cast<std::uintptr_t>(data) % alignof(Codes) == 0;
  }

  __device__ __forceinline__ typename Codec::Code& get_element(int chunk, int i) const {
    return reinterpret_cast<typename Codec::Code*>(data)[chunk * kChunkColumns + i];
  }
};

/// Calls `body(iteration, chunk)` for each of this lane's chunks in a row of `width` columns.
template <class Body>
__device__ __forceinline__ void for_each_chunk(int width, Body body) {
#pragma unroll
  for (int iteration = 0; iteration < kMaxChunksPerLane; ++iteration) {
    const int chunk = iteration * kLanesPerRow + get_lane_in_row();
    if (chunk * kChunkColumns < width) body(iteration, chunk);
  }
}

/// This lane's chunks of a row, not yet decoded.
template <class Row>
struct RowFragment {
  typename Row::Codes chunks[kMaxChunksPerLane];
};

/// Issues all of the lane's loads before anything waits for one.
template <class Row>
__device__ __forceinline__ RowFragment<Row> load_row(const Row& row, int width) {
  RowFragment<Row> fragment;
  for_each_chunk(width,
                 [&](int iteration, int chunk) { fragment.chunks[iteration] = row.load(chunk); });
  return fragment;
}

/// Converts `fragment` to the format of `row`.
template <class Row, class SourceRow>
__device__ __forceinline__ void store_row(const Row& row, int width,
                                          const RowFragment<SourceRow>& fragment) {
  for_each_chunk(width, [&](int iteration, int chunk) {
    row.store(chunk, fragment.chunks[iteration].decode());
  });
}

}  // namespace mixmla::gpu
