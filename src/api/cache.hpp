#pragma once

#include "api/tensor_arg.hpp"
#include "core/cache.hpp"
#include "mixmla/mixmla.hpp"

namespace mixmla::api {

enum class Access : bool { read, write };

core::Cache validate_cache(TensorArgList& args, const Cache& cache, Access access);

/// The paged shape of a cache's data, its scales or unencoded rows. Strides are in bytes.
struct Pages {
  std::int64_t count;
  std::int64_t size;
  std::int64_t page_stride;
  std::int64_t row_stride;
};

/// Accepts [slots, row], [pages, page_size, row] or [pages, page_size, 1, row].
Pages validate_pages(const TensorArg& rows);

}  // namespace mixmla::api
