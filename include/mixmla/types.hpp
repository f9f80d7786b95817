// Element types, cache formats and devices. This header is the lowest layer: core/ includes it.
#pragma once

#include <cstdint>

namespace mixmla {

/// Element types. `e2m1x2` is a byte that holds two 4-bit values. Every call rejects `other`.
enum class DType : std::uint8_t {
  bf16,
  fp16,
  fp32,
  e4m3,
  e8m0,
  e2m1x2,
  uint8,
  int32,
  int64,
  other
};

/// How a cache stores its rows; docs/formats.md has the byte layouts.
enum class Format : std::uint8_t { bf16, fp16, fp8, mxfp4, fp8_block };

/// The device that holds a tensor's memory.
struct Device {
  enum class Kind : std::uint8_t { cpu, cuda, hip };

  Kind kind = Kind::cpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

}  // namespace mixmla
