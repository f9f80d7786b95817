// Distributes the rows of append, gather and quantize over threads.
#include <algorithm>
#include <cstdint>

#include "core/formats/formats.hpp"
#include "cpu/backend.hpp"
#include "cpu/isa.hpp"
#include "cpu/threads.hpp"

namespace mixmla::cpu {
namespace {

std::int64_t count_values(const core::CacheOpParams& call) {
  return call.rows.count * call.cache.width();
}

void for_each_row(const core::CacheOpParams& call,
                  void (*kernel)(const core::CacheOpParams&, std::int64_t)) {
#pragma omp parallel for if (should_parallelize(count_values(call)))
  for (std::int64_t row = 0; row < call.rows.count; ++row) kernel(call, row);
}

std::uint32_t compute_tensor_amax(const core::CacheOpParams& call) {
  const auto compute_row_amax = get_kernels().compute_row_amax;
  std::uint32_t amax_bits = 0;
#pragma omp parallel for reduction(max : amax_bits) if (should_parallelize(count_values(call)))
  for (std::int64_t row = 0; row < call.rows.count; ++row) {
    amax_bits = std::max(amax_bits, compute_row_amax(call, row));
  }
  return amax_bits;
}

}  // namespace

void append(const core::CacheOpParams& call) { for_each_row(call, get_kernels().append_row); }

void gather(const core::CacheOpParams& call) { for_each_row(call, get_kernels().gather_row); }

void quantize(const core::CacheOpParams& call) {
  core::visit(call.cache.format, [&]<class Traits>(Traits) {
    if constexpr (Traits::kScaleLocation == core::ScaleLocation::per_tensor) {
      *static_cast<float*>(call.cache.scale) =
          Traits::Rule::compute_scale(compute_tensor_amax(call));
    }
  });
  append(call);
}

}  // namespace mixmla::cpu
