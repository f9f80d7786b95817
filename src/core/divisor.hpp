// Division by a number that is fixed for a call, as one multiplication and a shift.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.hpp"

namespace mixmla::core {

class Divisor {
 public:
  /// `value` is at least 1.
  explicit Divisor(int value)
      : shift_(std::bit_width(static_cast<std::uint32_t>(value - 1))),
        multiplier_(static_cast<std::uint32_t>((std::uint64_t{1} << (32 + shift_)) / value + 1)) {}

  /// Exact for every dividend >= 0. The multiplier's 33rd bit is applied by the addition.
  MIXMLA_INLINE friend int operator/(int dividend, const Divisor& by) {
    const auto low = static_cast<std::uint32_t>(dividend);
    const auto high = static_cast<std::uint32_t>((std::uint64_t{low} * by.multiplier_) >> 32);
    return static_cast<int>((high + low) >> by.shift_);
  }

 private:
  std::uint32_t shift_;
  std::uint32_t multiplier_;
};

}  // namespace mixmla::core
