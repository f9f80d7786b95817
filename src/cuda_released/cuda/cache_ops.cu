// append, gather and quantize. A team of 16 lanes moves one row: each lane takes every sixteenth
// chunk of eight columns, and issues all its loads before it converts anything.
#include <cuda_fp8.h>

#include <algorithm>
#include <cstdint>

#include "cuda_released/core/cache_ops.hpp"
#include "cuda_released/core/formats/formats.hpp"
#include "cuda_released/cuda/arch/sync.cuh"
#include "cuda_released/cuda/backend.hpp"
#include "cuda_released/cuda/launch.cuh"
#include "cuda_released/gpu/chunk.cuh"

namespace mixmla::released::cuda {
namespace {

constexpr int kTeamLanes = 16;
constexpr int kThreads = 128;
constexpr int kTeams = kThreads / kTeamLanes;
constexpr int kMaxWidth = 576;
constexpr int kRounds = core::ceil_div(kMaxWidth / kChunkColumns, kTeamLanes);

__device__ __forceinline__ int team_lane() { return threadIdx.x % kTeamLanes; }

/// The largest of a format's amax bids over kLanes adjacent lanes, which all call this.
template <class Format, int kLanes>
__device__ __forceinline__ std::uint32_t shared_amax_bits(const Chunk& chunk) {
  std::uint32_t amax = 0;
#pragma unroll
  for (const float value : chunk.values) amax = max(amax, Format::Rule::get_amax_operand(value));
  // No branch parts the lanes that share a scale, and a mask for each set of them costs a MATCH.
  const unsigned lanes = __activemask();
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) amax = max(amax, __shfl_xor_sync(lanes, amax, step));
  return amax;
}

/// Eight e4m3 codes.
struct alignas(8) Fp8Codes {
  std::uint8_t codes[kChunkColumns];

  __device__ __forceinline__ static Fp8Codes encode(const Chunk& scaled) {
    Fp8Codes result;
#pragma unroll
    for (int i = 0; i < kChunkColumns; i += 2) {
#if __CUDA_ARCH__ >= 890
      const std::uint16_t pair = __nv_cvt_float2_to_fp8x2({scaled.values[i], scaled.values[i + 1]},
                                                          __NV_SATFINITE, __NV_E4M3);
      memcpy(&result.codes[i], &pair, sizeof pair);
#else
      result.codes[i] = core::E4m3::encode(scaled.values[i]);
      result.codes[i + 1] = core::E4m3::encode(scaled.values[i + 1]);
#endif
    }
    return result;
  }
};

/// Eight e4m3 codes and the scale that goes with them.
struct ScaledFp8Codes {
  Fp8Codes bytes;
  float scale;

  __device__ __forceinline__ Chunk decode() const {
    Chunk result;
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) {
      result.values[i] = core::Fp8Format::dequantize(bytes.codes[i], scale);
    }
    return result;
  }
};

/// One row of a cache. `load` only reads, and its result's `decode` gives the values. `store`
/// encodes; the lanes whose chunks share a scale call it together. This one is for 16-bit formats.
template <class Format>
struct CacheRow {
  using Codes = PackedChunk<typename Format::Element>;

  const core::Cache& cache;
  core::RowLocation location;
  std::uint8_t* data = cache.row(location);

  __device__ __forceinline__ Codes load(int chunk) const { return Codes::at(data, chunk); }

  __device__ __forceinline__ void store(int chunk, const Chunk& values) const {
    Codes::at(data, chunk) = Codes::encode(values);
  }
};

template <>
struct CacheRow<core::Fp8Format> {
  const core::Cache& cache;
  core::RowLocation location;
  std::uint8_t* data = cache.row(location);
  float scale = *static_cast<const float*>(cache.scale);
  float reciprocal = 1 / scale;

  __device__ __forceinline__ ScaledFp8Codes load(int chunk) const {
    return {reinterpret_cast<const Fp8Codes*>(data)[chunk], scale};
  }

  __device__ __forceinline__ void store(int chunk, Chunk values) const {
    if (scale > 0x1p-60F && scale < 0x1p60F) {
#pragma unroll
      for (float& value : values.values) value = divide(value);
    } else {
#pragma unroll
      for (float& value : values.values) value /= scale;
    }
    reinterpret_cast<Fp8Codes*>(data)[chunk] = Fp8Codes::encode(values);
  }

 private:
  /// value / scale wherever that does not saturate, for a moderate scale: the steps of a correctly
  /// rounded division, without its reciprocal and its checks of range.
  __device__ __forceinline__ float divide(float value) const {
    const float estimate = value * reciprocal;
    const float excess = fmaf(estimate, scale, -value);
    return fabsf(estimate) < 2 * core::E4m3::kMax ? fmaf(-excess, reciprocal, estimate) : estimate;
  }
};

template <>
struct CacheRow<core::Fp8BlockFormat> {
  using Format = core::Fp8BlockFormat;
  using Rope = PackedChunk<Format::RopeElement>;
  static constexpr int kLatentChunks = Format::count_main_columns(0) / kChunkColumns;
  static constexpr int kGroupChunks = Format::kGroup / kChunkColumns;
  static_assert(kGroupChunks == kTeamLanes, "a round is one group, or the rotary part");

  /// Which half is in use is known at compile time, once the rounds are unrolled.
  struct Codes {
    bool is_rope;
    ScaledFp8Codes latent;
    Rope rope;

    __device__ __forceinline__ Chunk decode() const {
      return is_rope ? rope.decode() : latent.decode();
    }
  };

  const core::Cache& cache;
  core::RowLocation location;
  std::uint8_t* data = cache.row(location);

  __device__ __forceinline__ Codes load(int chunk) const {
    if (chunk >= kLatentChunks) return {.is_rope = true, .rope = rope(chunk)};
    return {.is_rope = false, .latent = {latent(chunk), scale(chunk)}};
  }

  __device__ __forceinline__ void store(int chunk, Chunk values) const {
    if (chunk >= kLatentChunks) {
      rope(chunk) = Rope::encode(values);
      return;
    }
    const float group_scale =
        Format::Rule::compute_scale(shared_amax_bits<Format, kGroupChunks>(values));
    const float reciprocal = 1 / group_scale;  // exact: the scale is a power of two
#pragma unroll
    for (float& value : values.values) value *= reciprocal;
    latent(chunk) = Fp8Codes::encode(values);
    if (chunk % kGroupChunks == 0) scale(chunk) = group_scale;
  }

 private:
  __device__ __forceinline__ Fp8Codes& latent(int chunk) const {
    return reinterpret_cast<Fp8Codes*>(data)[chunk];
  }

  __device__ __forceinline__ float& scale(int chunk) const {
    return reinterpret_cast<float*>(data + Format::kScalesOffset)[chunk / kGroupChunks];
  }

  __device__ __forceinline__ Rope& rope(int chunk) const {
    return Rope::at(data + Format::kRopeOffset, chunk - kLatentChunks);
  }
};

template <>
struct CacheRow<core::Mxfp4Format> {
  using Format = core::Mxfp4Format;
  static constexpr int kBlockChunks = Format::kBlock / kChunkColumns;

  struct Codes {
    std::uint32_t nibbles;
    std::uint8_t scale;

    __device__ __forceinline__ Chunk decode() const {
      Chunk result;
#pragma unroll
      for (int i = 0; i < kChunkColumns; ++i) {
        result.values[i] = Format::dequantize(nibbles >> 4 * i, scale);
      }
      return result;
    }
  };

  const core::Cache& cache;
  core::RowLocation location;
  std::uint8_t* data = cache.row(location);
  std::uint8_t* scales =
      cache.row_scales(location) + team_lane() / kBlockChunks * cache.scale_block_stride;

  __device__ __forceinline__ Codes load(int chunk) const { return {nibbles(chunk), scale(chunk)}; }

  __device__ __forceinline__ void store(int chunk, const Chunk& values) const {
    const std::uint8_t block_scale =
        Format::Rule::compute_scale(shared_amax_bits<Format, kBlockChunks>(values));
    const float reciprocal = core::E8m0::decode(2 * core::kFp32Bias - block_scale);
    std::uint32_t magnitudes = 0;
    std::uint32_t signs = 0;
#pragma unroll
    for (int i = kChunkColumns - 1; i >= 0; --i) {
      magnitudes = 16 * magnitudes + magnitude_code(values.values[i] * reciprocal);
      signs = __funnelshift_l(core::float_as_uint(values.values[i]), signs, 4);
    }
    const std::uint32_t word = magnitudes | (signs & 0x88888888);
    nibbles(chunk) = block_scale == core::E8m0::kNanCode ? 0 : word;
    if (chunk % kBlockChunks == 0) scale(chunk) = block_scale;
  }

 private:
  /// core::E2m1::encode of |value|, in few enough integer instructions to keep up with memory.
  /// The code is the least of three lines in the magnitude, each rounded by adding 2^23.
  __device__ __forceinline__ static std::uint32_t magnitude_code(float value) {
    constexpr float kRounder = 0x1p23F;
    const float magnitude = fabsf(value);
    const float below_2 = fmaf(magnitude, 2, kRounder);
    const float below_4 = magnitude + (kRounder + 2);
    const float up_to_6 = fmaf(__saturatef(fmaf(magnitude, 0.125F, 0.25F)), 4, kRounder + 3);
    return __vimin3_u32(core::float_as_uint(below_2), core::float_as_uint(below_4),
                        core::float_as_uint(up_to_6)) -
           core::float_as_uint(kRounder);
  }

  __device__ __forceinline__ std::uint32_t& nibbles(int chunk) const {
    return reinterpret_cast<std::uint32_t*>(data)[chunk];
  }

  __device__ __forceinline__ std::uint8_t& scale(int chunk) const {
    return scales[(chunk - team_lane()) / kBlockChunks * cache.scale_block_stride];
  }
};

/// One of the caller's unencoded rows, which may be aligned to its element only.
template <class Codec>
struct PlainRow {
  using Codes = PackedChunk<Codec>;

  std::uint8_t* data;

  __device__ __forceinline__ Codes load(int chunk) const {
    if (aligned()) return Codes::at(data, chunk);
    return Codes::from_codes([&](int i) { return element(chunk, i); });
  }

  __device__ __forceinline__ void store(int chunk, const Chunk& values) const {
    const Codes encoded = Codes::encode(values);
    if (aligned()) {
      Codes::at(data, chunk) = encoded;
      return;
    }
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) element(chunk, i) = encoded.get_code(i);
  }

 private:
  __device__ __forceinline__ bool aligned() const {
    return reinterpret_cast<std::uintptr_t>(data) % alignof(Codes) == 0;
  }

  __device__ __forceinline__ typename Codec::Code& element(int chunk, int i) const {
    return reinterpret_cast<typename Codec::Code*>(data)[chunk * kChunkColumns + i];
  }
};

/// Calls `action(round, chunk)` for each of this lane's chunks of a row.
template <class Action>
__device__ __forceinline__ void for_own_chunks(const core::Cache& cache, Action action) {
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int chunk = round * kTeamLanes + team_lane();
    if (chunk * kChunkColumns < cache.width()) action(round, chunk);
  }
}

/// This lane's chunks of a row, loaded but not yet decoded.
template <class Row>
struct LoadedRow {
  decltype(std::declval<Row>().load(0)) rounds[kRounds];

  __device__ __forceinline__ LoadedRow(const core::Cache& cache, const Row& row) {
    for_own_chunks(cache, [&](int round, int chunk) { rounds[round] = row.load(chunk); });
  }

  template <class Target>
  __device__ __forceinline__ void store_to(const core::Cache& cache, const Target& target) const {
    for_own_chunks(cache,
                   [&](int round, int chunk) { target.store(chunk, rounds[round].decode()); });
  }
};

__device__ __forceinline__ std::int64_t team_number() {
  return std::int64_t{blockIdx.x} * kTeams + threadIdx.x / kTeamLanes;
}

template <class Format, class Codec>
__global__ void __launch_bounds__(kThreads)
    append_kernel(const __grid_constant__ core::CacheOpParams call) {
  arch::wait_grid_dependency();
  const std::int64_t row = team_number();
  if (row >= call.rows.count) return;

  const std::int64_t slot = call.slots[row];
  const LoadedRow loaded(call.cache, PlainRow<Codec>{call.rows.row(row)});
  const core::RowLocation location = call.cache.locate_slot(slot);
  if (location.kind != core::RowLocation::Kind::row) return;
  loaded.store_to(call.cache, CacheRow<Format>{call.cache, location});
}

template <class Format, class Codec>
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const __grid_constant__ core::CacheOpParams call) {
  arch::wait_grid_dependency();
  const std::int64_t row = team_number();
  if (row >= call.rows.count) return;

  const PlainRow<Codec> target{call.rows.row(row)};
  const core::RowLocation location = call.cache.locate_slot(call.slots[row]);
  if (location.kind == core::RowLocation::Kind::row) {
    LoadedRow(call.cache, CacheRow<Format>{call.cache, location}).store_to(call.cache, target);
    return;
  }
  Chunk filler;
#pragma unroll
  for (float& value : filler.values)
    value = location.kind == core::RowLocation::Kind::skipped ? 0 : NAN;
  for_own_chunks(call.cache, [&](int /*round*/, int chunk) { target.store(chunk, filler); });
}

/// Raises the bits in an fp8 cache's scale, which start at zero, to those of the rows' amax.
template <class Codec>
__global__ void __launch_bounds__(kThreads)
    amax_kernel(const __grid_constant__ core::CacheOpParams call) {
  arch::wait_grid_dependency();
  std::uint32_t amax = 0;
  for (std::int64_t row = team_number(); row < call.rows.count; row += gridDim.x * kTeams) {
    const LoadedRow loaded(call.cache, PlainRow<Codec>{call.rows.row(row)});
    for_own_chunks(call.cache, [&](int round, int /*chunk*/) {
      amax = max(amax, shared_amax_bits<core::Fp8Format, 1>(loaded.rounds[round].decode()));
    });
  }
  amax = __reduce_max_sync(arch::kFullMask, amax);
  if (arch::get_lane_index() == 0) atomicMax(static_cast<std::uint32_t*>(call.cache.scale), amax);
}

__global__ void scale_from_amax_kernel(float* scale) {
  arch::wait_grid_dependency();
  *scale = core::Fp8Format::Rule::compute_scale(core::float_as_uint(*scale));
}

LaunchConfig one_team_a_row(const core::CacheOpParams& call) {
  return {static_cast<unsigned>(core::ceil_div<std::int64_t>(call.rows.count, kTeams)), kThreads};
}

/// Calls `action(format, codec)` with the types of the call's cache and rows, if it has any rows.
template <class Action>
void visit_types(const core::CacheOpParams& call, Action action) {
  if (call.rows.count == 0) return;
  core::visit(call.cache.format, [&](auto format) {
    core::visit_float(call.rows.dtype, [&](auto codec) { action(format, codec); });
  });
}

/// The scale's own four bytes hold the amax meanwhile, so no workspace is needed.
void choose_fp8_scale(const core::CacheOpParams& call, DeviceStream stream) {
  constexpr unsigned kBlocksPerMultiprocessor = 8;
  const DeviceGuard guard(stream.device);
  auto* const scale = static_cast<float*>(call.cache.scale);
  check_status(cudaMemsetAsync(scale, 0, sizeof *scale, static_cast<cudaStream_t>(stream.handle)),
               "clearing the scale");
  LaunchConfig grid = one_team_a_row(call);
  grid.blocks.x =
      std::min(grid.blocks.x, get_device_info(stream.device).num_sms * kBlocksPerMultiprocessor);
  visit_types(call, [&]<class Codec>(auto /*format*/, Codec) {
    launch<amax_kernel<Codec>>(grid, stream, call);
  });
  launch<scale_from_amax_kernel>({1, 1}, stream, scale);
}

}  // namespace

void append(const core::CacheOpParams& call, DeviceStream stream) {
  visit_types(call, [&]<class Format, class Codec>(Format, Codec) {
    launch<append_kernel<Format, Codec>>(one_team_a_row(call), stream, call);
  });
}

void gather(const core::CacheOpParams& call, DeviceStream stream) {
  visit_types(call, [&]<class Format, class Codec>(Format, Codec) {
    launch<gather_kernel<Format, Codec>>(one_team_a_row(call), stream, call);
  });
}

void quantize(const core::CacheOpParams& call, DeviceStream stream) {
  if (call.cache.format == Format::fp8) choose_fp8_scale(call, stream);
  append(call, stream);
}

}  // namespace mixmla::released::cuda
