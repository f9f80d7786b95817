// The row dimensions that the library supports. Buffer sizes and kernel instantiations follow
// kDims.
#pragma once

#include <algorithm>
#include <array>

namespace mixmla::released::core {

/// A row's latent columns are both key and value; the RoPE columns after them are key only.
struct Dims {
  int latent_dim;
  int rope_dim;

  constexpr int get_width() const { return latent_dim + rope_dim; }
  friend constexpr bool operator==(const Dims&, const Dims&) = default;
};

inline constexpr auto kDims = std::to_array<Dims>({{512, 64}, {512, 0}, {256, 64}, {256, 32}});

inline constexpr int kMaxLatentDim = std::ranges::max(kDims, {}, &Dims::latent_dim).latent_dim;
inline constexpr int kMaxWidth = std::ranges::max(kDims, {}, &Dims::get_width).get_width();

}  // namespace mixmla::released::core
