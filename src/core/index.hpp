// An index turns (request, position) into a place in the cache. Its contents are the caller's, and
// on a GPU nobody has checked them, so every look-up here is bounded.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/cache.hpp"
#include "core/divisor.hpp"
#include "core/macros.hpp"

namespace mixmla::core {

/// The most tokens that one request may hold.
inline constexpr int kMaxLength = 1 << 30;

/// The tokens of one request.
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

  /// A bound on every extent's length, from shapes alone.
  int max_length(const Cache& cache) const {
    if (kind == Kind::top_k) return num_entries;
    const std::int64_t pages = kind == Kind::ragged ? cache.num_pages : num_entries;
    return static_cast<int>(std::min(pages * cache.page_size, std::int64_t{kMaxLength}));
  }
};

/// An index applied to a cache. The kinds differ only in numbers that are worked out here, once, so
/// a look-up is a few instructions without a branch.
///
/// A request is a run of units, all full but the last. With an indptr a unit is an entry; otherwise
/// the request's row is its only unit. An entry is a page or a slot.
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
    const auto slots = static_cast<int>(std::min<std::int64_t>(cache.num_slots(), INT32_MAX));
    (paged ? entry_tokens_ : page_entries_) = Divisor(cache.page_size);
    entry_limit_ = paged ? cache.num_pages : slots;
    skips_ = !paged;
    if (indptr_ != nullptr) {
      unit_limit_ = index.kind == Kind::ragged ? slots : index.num_entries;
      unit_tokens_ = entry_tokens_.value();
    } else {
      unit_tokens_ = index.max_length(cache);
    }
  }

  MIXMLA_INLINE KvRange get_kv_range(int request) const {
    const int begin = indptr_ != nullptr ? indptr_[request] : 0;
    const int end = indptr_ != nullptr ? indptr_[request + 1] : 1;
    const std::uint32_t last_tokens = lengths_ != nullptr ? lengths_[request] : unit_tokens_;

    // Unsigned, a negative number is too large.
    const std::uint32_t first_unit = begin;
    const std::uint32_t end_unit = end;
    const std::uint64_t length =
        std::uint64_t{end_unit - first_unit - 1} * unit_tokens_ + last_tokens;
    const bool in_range = (first_unit < end_unit) & (end_unit <= unit_limit_) &
                          (last_tokens <= unit_tokens_) & (length <= kMaxLength);
    return {.first = first_unit + multiply_stride(entry_stride_, request),
            .length = in_range ? static_cast<int>(length) : 0,
            .out_of_range = !in_range && begin != end};
  }

  MIXMLA_INLINE RowLocation locate(const KvRange& kv_range, int position) const {
    const bool wanted = position < kv_range.length;
    const std::int64_t element = kv_range.first + position / entry_tokens_;
    const int entry = wanted && entries_ != nullptr ? entries_[element] : static_cast<int>(element);
    const bool in_range = static_cast<std::uint32_t>(entry) < entry_limit_;
    const RowLocation::Kind found =
        in_range ? RowLocation::Kind::row : RowLocation::Kind::out_of_range;
    const bool skipped = !wanted || (skips_ && entry == -1);
    return {.kind = skipped ? RowLocation::Kind::skipped : found,
            .page = entry / page_entries_,
            .offset = entry % page_entries_ + position % entry_tokens_};
  }

 private:
  const std::int32_t* indptr_ = nullptr;
  const std::int32_t* lengths_ = nullptr;
  const std::int32_t* entries_ = nullptr;
  std::int64_t entry_stride_ = 0;
  bool skips_ = false;  ///< whether an entry of -1 is skipped
  std::uint32_t unit_limit_ = 1;
  std::uint32_t unit_tokens_ = 0;
  std::uint32_t entry_limit_ = 0;
  Divisor entry_tokens_;  ///< the page size for pages, 1 for slots
  Divisor page_entries_;  ///< the other way round
};

}  // namespace mixmla::core
