#include "api/cache.hpp"

#include <algorithm>
#include <format>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "core/formats/formats.hpp"

namespace mixmla {
namespace api {
namespace {

using core::Dims;
using core::FormatInfo;
using core::ScaleLocation;

std::string describe_dims(Dims dims) {
  return std::format("{}+{}", dims.latent_dim, dims.rope_dim);
}

const FormatInfo& validate_format(Format format) {
  if (std::to_underlying(format) >= core::kFormats.size()) {
    throw_invalid_argument("format", "{}, expected an enumerator of Format",
                           std::to_underlying(format));
  }
  return core::get_format_info(format);
}

void check_data_dtype(const TensorArg& data, const FormatInfo& info) {
  const DType storage = info.get_storage_dtype();
  const char* message_suffix = " for the cache's format";
  if (storage == info.element) {
    data.check_dtype({storage}, message_suffix);
  } else {
    data.check_dtype({storage, info.element}, message_suffix);
  }
}

/// Infers rope_dim from the row size.
Dims validate_dims(const TensorArg& data, const FormatInfo& info, int latent_dim) {
  for (const Dims dims : info.get_supported_dims()) {
    if (dims.latent_dim == latent_dim && info.count_storage_elements(dims) == data.columns()) {
      return dims;
    }
  }
  const auto row_sizes = std::views::transform(info.get_supported_dims(), [&](Dims dims) {
    return std::format("{} ({})", info.count_storage_elements(dims), describe_dims(dims));
  });
  throw_invalid_argument(data.name(),
                         "rows of {} elements with latent_dim={}, "
                         "expected one of {}'s row sizes (latent_dim+rope_dim): {:n:}",
                         data.columns(), latent_dim, info.name, row_sizes);
}

void validate_block_scales(const TensorArg& scale, const FormatInfo& info, core::Cache& cache) {
  const int block_count = info.count_block_scales(cache.get_dims());
  scale.check_dtype({DType::uint8, info.scale.dtype}, " for the cache's format");
  const bool is_by_slot = scale->rank == 2 && scale.size(0) >= cache.num_slots();
  const bool is_by_page = (scale->rank == 3 || (scale->rank == 4 && scale.size(2) == 1)) &&
                          scale.size(0) >= cache.num_pages && scale.size(1) >= cache.page_size;
  if (!(is_by_slot || is_by_page) || scale.columns() < block_count) {
    scale.throw_shape_error("at least [{}, {}] or [{}, {}, {}]", cache.num_slots(), block_count,
                            cache.num_pages, cache.page_size, block_count);
  }
  const Pages pages = validate_pages(scale);
  cache.scale = scale.data();
  cache.scale_page_stride = is_by_slot ? pages.row_stride * cache.page_size : pages.page_stride;
  cache.scale_row_stride = pages.row_stride;
  cache.scale_block_stride = scale.stride_bytes(scale->rank - 1);
}

}  // namespace

Pages validate_pages(const TensorArg& rows) {
  if (rows->rank < 2 || rows->rank > 4 || (rows->rank == 4 && rows.size(2) != 1)) {
    rows.throw_shape_error("[slots, row], [pages, page_size, row] or [pages, page_size, 1, row]");
  }
  // The stride of a dimension of size 1 is set so that the rows have a uniform stride, for which
  // the back ends have fast paths.
  const std::int64_t size = rows->rank == 2 ? 1 : rows.size(1);
  const std::int64_t row_bytes = rows.columns() * element_bytes(rows->dtype);
  const std::int64_t row_stride = rows.stride_bytes(size > 1 ? 1 : 0, row_bytes);
  return {rows.size(0), size, rows.stride_bytes(0, size * row_stride), row_stride};
}

core::Cache validate_cache(TensorArgList& args, const Cache& cache, Access access) {
  const TensorArg data = args.add("cache.data", cache.data, access == Access::write);
  const FormatInfo& info = validate_format(cache.format);
  check_data_dtype(data, info);
  const Pages pages = validate_pages(data);
  const Dims dims = validate_dims(data, info, cache.latent_dim);
  data.check_contiguous_rows().check_aligned(kRowAlignment);

  core::Cache result{};
  result.format = cache.format;
  result.latent_dim = dims.latent_dim;
  result.rope_dim = dims.rope_dim;
  result.num_pages = check_range(data.name(), pages.count, " pages", 0, kMaxSlots);
  result.page_size = check_range(data.name(), pages.size, " slots in a page", 1, kMaxPageSize);
  check_range(data.name(), result.num_slots(), " slots", 0, kMaxSlots);
  result.data = data.data();
  result.page_stride = pages.page_stride;
  result.row_stride = pages.row_stride;

  if (!info.has_scale_tensor()) {
    if (!cache.scale) return result;
    throw_invalid_argument("cache.scale", "a tensor, expected None for {}", info.name);
  }
  const bool is_per_tensor = info.scale.location == ScaleLocation::per_tensor;
  if (!cache.scale) {
    throw_invalid_argument("cache.scale", "None, expected {} for {}",
                           is_per_tensor ? "one float32 in a tensor" : "a tensor of block scales",
                           info.name);
  }
  const TensorArg scale = args.add("cache.scale", *cache.scale, access == Access::write);
  if (is_per_tensor) {
    result.scale = scale.validate_fp32_scalar();
  } else {
    validate_block_scales(scale, info, result);
  }
  return result;
}

}  // namespace api

std::vector<FormatProperties> get_formats() {
  std::vector<FormatProperties> formats;
  for (const core::FormatInfo& info : core::kFormats) {
    std::vector<std::array<int, 2>> supported_dims;
    for (const auto [latent_dim, rope_dim] : info.get_supported_dims()) {
      supported_dims.push_back({latent_dim, rope_dim});
    }
    formats.push_back(
        {.format = info.format,
         .name = info.name,
         .element_dtype = info.element,
         .storage_dtype = info.get_storage_dtype(),
         .has_per_tensor_scale = info.scale.location == core::ScaleLocation::per_tensor,
         .has_block_scale_tensor = info.scale.location == core::ScaleLocation::separate,
         .supported_dims = supported_dims});
  }
  return formats;
}

Format parse_format(std::string_view name) {
  const auto found = std::ranges::find(core::kFormats, name, &core::FormatInfo::name);
  if (found == core::kFormats.end()) {
    api::throw_invalid_argument(
        "format", "{:?}, expected {}", name,
        api::join_choices(std::views::transform(core::kFormats, &core::FormatInfo::name)));
  }
  return found->format;
}

RowLayout row_layout(Format format, int latent_dim, int rope_dim) {
  const core::FormatInfo& info = api::validate_format(format);
  const core::Dims dims{latent_dim, rope_dim};
  const auto supported = info.get_supported_dims();
  if (!std::ranges::contains(supported, dims)) {
    api::throw_invalid_argument(
        "latent_dim+rope_dim", "{}, expected {} for {}", api::describe_dims(dims),
        api::join_choices(std::views::transform(supported, api::describe_dims)), info.name);
  }
  const bool has_block_scale_tensor = info.scale.location == core::ScaleLocation::separate;
  return {info.get_storage_dtype(), info.count_storage_elements(dims),
          has_block_scale_tensor ? info.count_block_scales(dims) : 0};
}

int row_width(const Cache& cache) {
  api::TensorArgList args;
  return api::validate_cache(args, cache, api::Access::read).width();
}

}  // namespace mixmla
