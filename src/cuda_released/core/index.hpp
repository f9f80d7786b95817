// An index maps (request, position) to a row of the cache. On a GPU its contents are not validated,
// so every lookup is bounds-checked.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/macros.hpp"
#include "cuda_released/core/cache.hpp"
#include "cuda_released/core/divisor.hpp"
#include "cuda_released/core/math.hpp"

namespace mixmla::released::core {

/// The maximum KV length of one request.
inline constexpr int kMaxLength = 1 << 30;

/// One request's tokens in an index.
struct KvRange {
  std::int64_t first = 0;  ///< ragged: its first slot; otherwise its first element of `entries`
  int length = 0;          ///< 0 when out of range
  bool out_of_range = false;
};

/// The caller's arrays. Those that a kind does not use are null.
struct Index {
  enum class Kind : std::uint8_t { ragged, block_table, page_list, top_k };

  Kind kind;
  int batch;                    ///< requests; for top_k, query tokens: each is a request
  const std::int32_t* indptr;   ///< ragged, page_list: [batch + 1]
  const std::int32_t* lengths;  ///< block_table; page_list: last_page_len, unless pages hold 1
  const std::int32_t* entries;  ///< block_table, page_list: pages; top_k: slots
  std::int64_t entry_stride;    ///< block_table, top_k: elements from one request to the next
  int num_entries;              ///< block_table, top_k: per request; page_list: in all

  /// Returns an upper bound on every request's KV length, from shapes alone.
  int max_length(const Cache& cache) const {
    if (kind == Kind::top_k) return num_entries;
    const std::int64_t pages = kind == Kind::ragged ? cache.num_pages : num_entries;
    return static_cast<int>(std::min(pages * cache.page_size, std::int64_t{kMaxLength}));
  }
};

/// An index bound to a cache. The constructor reduces all index kinds to the same constants, so a
/// lookup is a few instructions without a branch.
///
/// An entry is a page or a slot. A request is a sequence of units, all full except the last: with
/// an indptr each unit is an entry, and without one the request's table row is its only unit.
class Lookup {
 public:
  Lookup() = default;

  Lookup(const Index& index, const Cache& cache)
      : indptr_(index.indptr),
        lengths_(index.lengths),
        entries_(index.entries),
        entry_stride_(index.entry_stride) {
    using Kind = Index::Kind;
    const bool paged = index.kind == Kind::block_table || index.kind == Kind::page_list;
    const auto num_slots = static_cast<int>(std::min<std::int64_t>(cache.num_slots(), INT32_MAX));
    (paged ? tokens_per_entry_ : entries_per_page_) = Divisor(cache.page_size);
    entry_limit_ = paged ? cache.num_pages : num_slots;
    allows_skips_ = !paged;
    if (indptr_ != nullptr) {
      unit_limit_ = index.kind == Kind::ragged ? num_slots : index.num_entries;
      tokens_per_unit_ = tokens_per_entry_.value();
    } else {
      tokens_per_unit_ = index.max_length(cache);
    }
  }

  MIXMLA_INLINE KvRange get_kv_range(int request) const {
    const int begin = indptr_ != nullptr ? indptr_[request] : 0;
    const int end = indptr_ != nullptr ? indptr_[request + 1] : 1;
    const std::uint32_t last_tokens = lengths_ != nullptr ? lengths_[request] : tokens_per_unit_;

    // The unsigned comparisons also reject negative values.
    const std::uint32_t first_unit = begin;
    const std::uint32_t end_unit = end;
    const std::uint64_t length =
        std::uint64_t{end_unit - first_unit - 1} * tokens_per_unit_ + last_tokens;
    const bool in_range = (first_unit < end_unit) & (end_unit <= unit_limit_) &
                          (last_tokens <= tokens_per_unit_) & (length <= kMaxLength);
    return {.first = first_unit + multiply_stride(entry_stride_, request),
            .length = in_range ? static_cast<int>(length) : 0,
            .out_of_range = !in_range && begin != end};
  }

  MIXMLA_INLINE RowLocation locate(const KvRange& kv_range, int position) const {
    const bool in_request = position < kv_range.length;
    const std::int64_t element = kv_range.first + position / tokens_per_entry_;
    const int entry =
        in_request && entries_ != nullptr ? entries_[element] : static_cast<int>(element);
    const bool in_range = static_cast<std::uint32_t>(entry) < entry_limit_;
    const RowLocation::Kind kind =
        in_range ? RowLocation::Kind::row : RowLocation::Kind::out_of_range;
    const bool skipped = !in_request || (allows_skips_ && entry == -1);
    return {.kind = skipped ? RowLocation::Kind::skipped : kind,
            .page = entry / entries_per_page_,
            .offset = entry % entries_per_page_ + position % tokens_per_entry_};
  }

 private:
  const std::int32_t* indptr_ = nullptr;
  const std::int32_t* lengths_ = nullptr;
  const std::int32_t* entries_ = nullptr;
  std::int64_t entry_stride_ = 0;
  bool allows_skips_ = false;  ///< whether an entry of -1 is skipped
  std::uint32_t unit_limit_ = 1;
  std::uint32_t tokens_per_unit_ = 0;
  std::uint32_t entry_limit_ = 0;
  Divisor tokens_per_entry_;  ///< tokens in an entry: page_size for pages, 1 for slots
  Divisor entries_per_page_;  ///< entries in a page: 1 for pages, page_size for slots
};

}  // namespace mixmla::released::core
