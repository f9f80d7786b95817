// Range checks on the values in index tensors. Host memory only: a GPU would have to synchronize.
#pragma once

#include "core/cache_ops.hpp"
#include "core/decode.hpp"

namespace mixmla::api {

void check_index_values(const core::DecodeParams& params);
void check_index_values(const core::CacheOpParams& params);

}  // namespace mixmla::api
