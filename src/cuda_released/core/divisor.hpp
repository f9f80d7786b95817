// Fast division by a run-time constant: one multiplication and a shift.
#pragma once

#include <bit>
#include <cstdint>

#include "core/macros.hpp"

namespace mixmla::released::core {

class Divisor {
 public:
  Divisor() = default;

  /// `value` is at least 1.
  explicit Divisor(int value)
      : value_(value),
        shift_(std::bit_width(static_cast<std::uint32_t>(value - 1))),
        multiplier_(static_cast<std::uint32_t>((std::uint64_t{1} << (32 + shift_)) / value + 1)) {}

  /// Exact for every dividend >= 0. The addition applies the multiplier's 33rd bit.
  MIXMLA_INLINE friend int operator/(int dividend, const Divisor& divisor) {
    const auto low = static_cast<std::uint32_t>(dividend);
    const auto high = static_cast<std::uint32_t>((std::uint64_t{low} * divisor.multiplier_) >> 32);
    return static_cast<int>((high + low) >> divisor.shift_);
  }

  MIXMLA_INLINE friend int operator%(int dividend, const Divisor& divisor) {
    const auto quotient = static_cast<std::uint32_t>(dividend / divisor);
    return static_cast<int>(dividend - quotient * divisor.value_);
  }

  MIXMLA_INLINE int value() const { return value_; }

 private:
  int value_ = 1;
  std::uint32_t shift_ = 0;
  std::uint32_t multiplier_ = 1;
};

}  // namespace mixmla::released::core
