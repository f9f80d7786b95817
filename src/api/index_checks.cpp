#include "api/index_checks.hpp"

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "api/errors.hpp"
#include "mixmla/mixmla.hpp"

namespace mixmla::api {
namespace {

static_assert(kMaxLength == core::kMaxLength);

/// The valid range of a tensor's elements.
struct Bounds {
  const char* argument;
  std::int64_t min;
  std::int64_t max;
  const char* message_suffix;

  void check(std::int64_t value, std::initializer_list<std::int64_t> position) const {
    if (value < min || value > max) {
      throw_invalid_argument(argument, "{} at {}, expected {} to {}{}", value, position, min, max,
                             message_suffix);
    }
  }

  void check_all(const std::int32_t* values, int count) const {
    for (int i = 0; i < count; ++i) check(values[i], {i});
  }
};

Bounds get_slot_bounds(const core::Cache& cache) {
  return {"slots", -1, cache.num_slots() - 1, ": a slot of the cache, or -1 to skip"};
}

Bounds get_page_bounds(const char* argument, const core::Cache& cache) {
  return {argument, 0, cache.num_pages - 1, ": a page of the cache"};
}

void check_indptr(const std::int32_t* indptr, int batch, const Bounds& bounds) {
  bounds.check_all(indptr, batch + 1);
  for (int i = 1; i <= batch; ++i) {
    if (indptr[i] < indptr[i - 1]) {
      throw_invalid_argument(bounds.argument, "{} after {} at [{}], expected non-decreasing values",
                             indptr[i], indptr[i - 1], i);
    }
  }
}

void check_request_length(const char* argument, std::int64_t length, int request) {
  if (length > kMaxLength) {
    throw_invalid_argument(argument, "length {} for request {}, expected at most {}", length,
                           request, kMaxLength);
  }
}

void check_ragged(const core::Index& index, const core::Cache& cache) {
  check_indptr(index.indptr, index.batch,
               {"kv_indptr", 0, cache.num_slots(), ", the cache's number of slots"});
  for (int request = 0; request < index.batch; ++request) {
    const std::int32_t* bounds = index.indptr + request;
    check_request_length("kv_indptr", bounds[1] - bounds[0], request);
  }
}

void check_block_table(const core::Index& index, const core::Cache& cache) {
  const std::int64_t capacity = std::int64_t{index.num_entries} * cache.page_size;
  const Bounds lengths{"lengths", 0, std::min(capacity, kMaxLength),
                       ", the token capacity of a row of table"};
  const Bounds pages = get_page_bounds("table", cache);
  lengths.check_all(index.lengths, index.batch);
  for (int request = 0; request < index.batch; ++request) {
    const int page_count = core::ceil_div(index.lengths[request], cache.page_size);
    for (int i = 0; i < page_count; ++i) {
      pages.check(index.entries[request * index.entry_stride + i], {request, i});
    }
  }
}

void check_page_list(const core::Index& index, const core::Cache& cache) {
  const int page_size = cache.page_size;
  const Bounds last_page_len{"last_page_len", 0, page_size, ", the page size"};
  const Bounds pages = get_page_bounds("pages", cache);
  check_indptr(index.indptr, index.batch, {"indptr", 0, index.num_entries, ", the size of pages"});
  for (int request = 0; request < index.batch; ++request) {
    const int first = index.indptr[request];
    const int page_count = index.indptr[request + 1] - first;
    if (page_count == 0) continue;
    const int last_length = page_size > 1 ? index.lengths[request] : 1;
    last_page_len.check(last_length, {request});
    check_request_length("indptr", std::int64_t{page_count - 1} * page_size + last_length, request);
    const int end = first + page_count - (last_length == 0 ? 1 : 0);
    for (int i = first; i < end; ++i) pages.check(index.entries[i], {i});
  }
}

void check_top_k(const core::Index& index, const core::Cache& cache) {
  if (index.skip_out_of_range) return;
  const Bounds slots = get_slot_bounds(cache);
  for (int token = 0; token < index.batch; ++token) {
    for (int i = 0; i < index.num_entries; ++i) {
      slots.check(index.entries[token * index.entry_stride + i], {token, i});
    }
  }
}

void check_index(const core::Index& index, const core::Cache& cache) {
  switch (index.kind) {
    case core::Index::Kind::ragged:
      return check_ragged(index, cache);
    case core::Index::Kind::block_table:
      return check_block_table(index, cache);
    case core::Index::Kind::page_list:
      return check_page_list(index, cache);
    case core::Index::Kind::top_k:
      return check_top_k(index, cache);
  }
}

}  // namespace

void check_index_values(const core::DecodeParams& params) {
  if (params.q.indptr != nullptr) {
    if (params.q.indptr[0] != 0)
      throw_invalid_argument("q_indptr", "{} at [0], expected 0", params.q.indptr[0]);
    check_indptr(params.q.indptr, params.get_batch_size(),
                 {"q_indptr", 0, params.q.tokens, ", the number of tokens in q"});
  }
  if (params.mask.global_lengths != nullptr) {
    const Bounds lengths{"shard.global_lengths", 0, INT32_MAX, ""};
    lengths.check_all(params.mask.global_lengths, params.get_batch_size());
  }
  for (int i = 0; i < params.num_segments; ++i) {
    check_index(params.segments[i].index, params.segments[i].cache);
  }
}

void check_index_values(const core::CacheOpParams& params) {
  const Bounds slots = get_slot_bounds(params.cache);
  for (std::int64_t i = 0; i < params.rows.count; ++i) slots.check(params.slots[i], {i});
}

}  // namespace mixmla::api
