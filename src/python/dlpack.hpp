// Conversions between DLPack's element types and devices and those of the API.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <cstddef>
#include <optional>
#include <utility>

#include "mixmla/types.hpp"

namespace mixmla::python {

/// Indexed by Device::Kind.
inline constexpr std::array kDeviceTypes{kDLCPU, kDLCUDA, kDLROCM};

/// The most frequent come first.
inline constexpr auto kDTypes = std::to_array<std::pair<DLDataType, DType>>({
    {{kDLBfloat, 16, 1}, DType::bf16},
    {{kDLInt, 32, 1}, DType::int32},
    {{kDLFloat, 32, 1}, DType::fp32},
    {{kDLUInt, 8, 1}, DType::uint8},
    {{kDLFloat8_e4m3fn, 8, 1}, DType::e4m3},
    {{kDLFloat, 16, 1}, DType::fp16},
    {{kDLInt, 64, 1}, DType::int64},
    {{kDLFloat8_e8m0fnu, 8, 1}, DType::e8m0},
    {{kDLFloat4_e2m1fn, 4, 2}, DType::e2m1x2},
});

inline DType from_dlpack(DLDataType type) {
  for (const auto& [known, dtype] : kDTypes) {
    if (known.code == type.code && known.bits == type.bits && known.lanes == type.lanes) {
      return dtype;
    }
  }
  return DType::other;
}

/// Returns nullopt for a device type without a back end. Pinned memory counts as CPU memory.
inline std::optional<Device> from_dlpack(DLDevice device) {
  const DLDeviceType type = device.device_type;
  if (type == kDLCPU || type == kDLCUDAHost || type == kDLROCMHost) return Device{};
  for (std::size_t kind = 0; kind < kDeviceTypes.size(); ++kind) {
    if (kDeviceTypes[kind] == type) {
      return Device{static_cast<Device::Kind>(kind), device.device_id};
    }
  }
  return std::nullopt;
}

inline DLDevice to_dlpack(Device device) {
  return {kDeviceTypes[std::to_underlying(device.kind)], device.index};
}

inline void* get_data_pointer(const DLTensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

}  // namespace mixmla::python
