#include "instructions.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "scheduler.hpp"

namespace simulator {
namespace {

using Lanes = std::span<Registers, kWaveSize>;

void require_all_lanes(std::uint64_t active_lanes) {
  if (~active_lanes != 0) fail("only some lanes of a wave execute a wave-wide instruction");
}

/// Returns the value of an OCP minifloat without infinities.
template <int kExponentBits, int kMantissaBits>
float decode_minifloat(unsigned code) {
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  const int mantissa = code % (1 << kMantissaBits);
  const int exponent = (code >> kMantissaBits) % (1 << kExponentBits);
  const float magnitude = exponent == 0 ? std::ldexp(float(mantissa), 1 - kBias - kMantissaBits)
                                        : std::ldexp(float(mantissa + (1 << kMantissaBits)),
                                                     exponent - kBias - kMantissaBits);
  return (code >> (kExponentBits + kMantissaBits) & 1) != 0 ? -magnitude : magnitude;
}

template <int kCodes>
std::array<float, kCodes> make_table(float (*decode)(unsigned)) {
  std::array<float, kCodes> values{};
  for (unsigned code = 0; code < kCodes; ++code) values[code] = decode(code);
  return values;
}

const auto kFp4Values = make_table<16>(decode_minifloat<2, 1>);
const auto kFp8Values = make_table<256>(
    [](unsigned code) { return code % 128 == 127 ? NAN : decode_minifloat<4, 3>(code); });
const auto kScaleValues = make_table<256>(
    [](unsigned code) { return code == 255 ? NAN : std::ldexp(1.0F, int(code) - 127); });

float get_scale(float scale) {
  return kScaleValues[std::bit_cast<std::uint32_t>(scale) >> 23 & 0xff];
}

/// The scaled values must be exact in bf16, or infinite.
std::uint32_t pack_bf16(float low, float high, float scale) {
  return std::bit_cast<std::uint32_t>(low * get_scale(scale)) >> 16 |
         (std::bit_cast<std::uint32_t>(high * get_scale(scale)) & 0xffff0000);
}

template <OperandType kType>
float decode_operand(const std::uint32_t* words, int element) {
  const auto code = static_cast<std::uint16_t>(words[element / 2] >> element % 2 * 16);
  return kType == OperandType::bf16 ? std::bit_cast<float>(std::uint32_t{code} << 16)
                                    : std::bit_cast<_Float16>(code);
}

/// Lane l holds A[l % 16][k] and B[k][l % 16] for k = kLaneElements * (l / 16) + element, and
/// C[4 * (l / 16) + element][l % 16].
template <OperandType kType, int kLaneElements>
void execute_mfma(Lanes lanes, std::uint64_t active_lanes) {
  constexpr int kSize = 16;
  constexpr int kDepth = 4 * kLaneElements;
  require_all_lanes(active_lanes);
  float a[kDepth][kSize];
  float b[kDepth][kSize];
  for (int lane = 0; lane < kWaveSize; ++lane) {
    for (int element = 0; element < kLaneElements; ++element) {
      const int k = lane / kSize * kLaneElements + element;
      a[k][lane % kSize] = decode_operand<kType>(lanes[lane].a, element);
      b[k][lane % kSize] = decode_operand<kType>(lanes[lane].b, element);
    }
  }
  for (int row = 0; row < kSize; ++row) {
    float sums[kSize] = {};
    for (int k = 0; k < kDepth; ++k) {
#pragma omp simd
      for (int column = 0; column < kSize; ++column) sums[column] += a[k][row] * b[k][column];
    }
    for (int column = 0; column < kSize; ++column) {
      lanes[row / 4 * kSize + column].result[row % 4] = std::bit_cast<std::uint32_t>(sums[column]);
    }
  }
}

std::uint32_t execute_scalar(Collective collective, std::uint32_t a, std::uint32_t b = 0) {
  Registers& registers = get_registers();
  registers.a[0] = a;
  registers.b[0] = b;
  execute(collective);
  return registers.result[0];
}

}  // namespace

void sync_wave() {
  execute([](Lanes, std::uint64_t active_lanes) { require_all_lanes(active_lanes); });
}

std::uint64_t ballot(bool predicate) {
  const auto collect_bits = [](Lanes lanes, std::uint64_t active_lanes) {
    require_all_lanes(active_lanes);
    std::uint64_t bits = 0;
    for (int i = 0; i < kWaveSize; ++i) bits |= std::uint64_t{lanes[i].a[0]} << i;
    for (Registers& lane : lanes) std::memcpy(lane.result, &bits, sizeof bits);
  };
  const std::uint32_t low_bits = execute_scalar(collect_bits, predicate ? 1 : 0);
  return low_bits | std::uint64_t{get_registers().result[1]} << 32;
}

int permute_lanes(int byte_address, int value) {
  const auto permute = [](Lanes lanes, std::uint64_t active_lanes) {
    for (Registers& lane : lanes) {
      const unsigned source = lane.b[0] / 4 % kWaveSize;
      lane.result[0] = (active_lanes >> source & 1) != 0 ? lanes[source].a[0] : 0;
    }
  };
  return static_cast<int>(execute_scalar(permute, value, byte_address));
}

int read_uniform(int value) {
  const auto check_uniform = [](Lanes lanes, std::uint64_t active_lanes) {
    require_all_lanes(active_lanes);
    for (const Registers& lane : lanes) {
      if (lane.a[0] != lanes[0].a[0]) fail("readfirstlane's operand differs between lanes");
    }
  };
  execute_scalar(check_uniform, value);
  return value;
}

std::uint32_t convert_fp4_to_bf16(std::uint32_t word, float scale, int byte_index) {
  const std::uint32_t codes = word >> 8 * byte_index;
  return pack_bf16(kFp4Values[codes % 16], kFp4Values[codes / 16 % 16], scale);
}

std::uint32_t convert_fp8_to_bf16(std::uint32_t word, float scale, bool is_high_half) {
  const std::uint32_t codes = is_high_half ? word >> 16 : word;
  return pack_bf16(kFp8Values[codes % 256], kFp8Values[codes / 256 % 256], scale);
}

std::uint32_t convert_fp8_to_fp16(std::uint32_t word, float scale, bool is_high_half) {
  const auto convert = [&](unsigned code) -> std::uint32_t {
    return std::bit_cast<std::uint16_t>(_Float16(kFp8Values[code % 256] * get_scale(scale)));
  };
  const std::uint32_t codes = is_high_half ? word >> 16 : word;
  return convert(codes) | convert(codes >> 8) << 16;
}

template <OperandType kType, int kLaneElements>
Fp32x4 multiply_matrices(const void* a, const void* b, Fp32x4 c) {
  Registers& registers = get_registers();
  std::memcpy(registers.a, a, 2 * kLaneElements);
  std::memcpy(registers.b, b, 2 * kLaneElements);
  execute(execute_mfma<kType, kLaneElements>);
  return c + std::bit_cast<Fp32x4>(registers.result);
}

template Fp32x4 multiply_matrices<OperandType::bf16, 4>(const void*, const void*, Fp32x4);
template Fp32x4 multiply_matrices<OperandType::bf16, 8>(const void*, const void*, Fp32x4);
template Fp32x4 multiply_matrices<OperandType::fp16, 4>(const void*, const void*, Fp32x4);
template Fp32x4 multiply_matrices<OperandType::fp16, 8>(const void*, const void*, Fp32x4);

}  // namespace simulator
