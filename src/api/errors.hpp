// Error messages. Each reads "argument: got VALUE, expected VALUE".
#pragma once

#include <cstdint>
#include <format>
#include <ranges>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "mixmla/types.hpp"

namespace mixmla::api {

/// Returns a name such as "cpu", "cuda:0" or "hip:0".
std::string to_string(Device device);

/// Returns "a, b or c".
std::string join_choices(const std::ranges::sized_range auto& choices) {
  std::string text;
  for (const auto& [i, choice] : std::views::enumerate(choices)) {
    if (i > 0) text += i + 1 < std::ranges::ssize(choices) ? ", " : " or ";
    text += choice;
  }
  return text;
}

template <class Error = std::invalid_argument, class... Values>
[[noreturn, gnu::cold, gnu::noinline]] void throw_invalid_argument(
    std::string_view argument, std::format_string<Values...> message, Values... values) {
  throw Error(std::format("{}: got {}", argument, std::format(message, std::move(values)...)));
}

/// Returns `value` if it is in [min, max]. `unit` follows it in the message, as in " heads".
inline int check_range(std::string_view argument, std::int64_t value, const char* unit,
                       std::int64_t min, std::int64_t max) {
  if (value < min || value > max) {
    throw_invalid_argument(argument, "{}{}, expected {} to {}", value, unit, min, max);
  }
  return static_cast<int>(value);
}

}  // namespace mixmla::api
