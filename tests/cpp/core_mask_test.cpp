// Mask and RowMask against the definition of a causal, sharded mask.
#include <gtest/gtest.h>

#include <cstdint>

#include "core/mask.hpp"

namespace mixmla::core {
namespace {

static_assert(sizeof(RowMask) == sizeof(int), "a GPU kernel keeps a RowMask in one register");

constexpr int kTokens = 5;

/// Calls `body(mask, request, is_visible)`, where `is_visible(token, position)` is the definition.
template <class Body>
void for_each_case(const Body& body) {
  for (const bool causal : {false, true}) {
    for (const int ranks : {1, 3}) {
      for (int rank = 0; rank < ranks; ++rank) {
        for (const int global_length : {0, 2, 5, 64, 66, 200}) {
          const int length = ceil_div(global_length - rank, ranks);
          const BasicRequest<1> request{0, kTokens, {{.length = length}}, global_length};
          body(Mask{causal, ranks, rank, nullptr}, request, [&](int token, int position) {
            const int query_position = global_length - kTokens + token;
            return position < length && (!causal || position * ranks + rank <= query_position);
          });
        }
      }
    }
  }
}

TEST(Mask, TileBitsMatchTheDefinition) {
  for_each_case([](const Mask& mask, const auto& request, const auto& is_visible) {
    for (int token = 0; token < kTokens; ++token) {
      const RowMask row_mask = mask.get_row_mask(request, token);
      for (int first = 0; first < 210; ++first) {
        std::uint64_t expected = 0;
        for (int i = 0; i < 64; ++i) expected |= std::uint64_t{is_visible(token, first + i)} << i;
        ASSERT_EQ(row_mask.get_tile_bits(first), expected);
        ASSERT_EQ(row_mask.get_tile_bits<std::uint32_t>(first),
                  static_cast<std::uint32_t>(expected));
        ASSERT_EQ(row_mask.shift_origin(first).get_tile_bits(0), expected);
        ASSERT_EQ(row_mask.is_tile_visible(first, 64), expected == UINT64_MAX);
        ASSERT_EQ(row_mask.is_visible(first), is_visible(token, first));
      }
    }
  });
}

TEST(Mask, KvRangeIsTheUnionOfRowMasksAndCommonMaskTheirIntersection) {
  for_each_case([](const Mask& mask, const auto& request, const auto& is_visible) {
    const auto contains = [](KvRange range, int i) { return range.begin <= i && i < range.end; };
    for (int first = 0; first < kTokens; ++first) {
      for (int position = 0; position < 210; ++position) {
        bool is_visible_to_any = false;
        bool is_visible_to_all = true;
        RowMask intersection;
        for (int last = first; last < kTokens; ++last) {
          is_visible_to_any |= is_visible(last, position);
          is_visible_to_all &= is_visible(last, position);
          intersection = intersection.intersect(mask.get_row_mask(request, last));
          ASSERT_EQ(contains(mask.get_kv_range(request, first, last), position), is_visible_to_any);
          ASSERT_EQ(mask.get_common_mask(request, first, last).is_visible(position),
                    is_visible_to_all);
          ASSERT_EQ(intersection.is_visible(position), is_visible_to_all);
        }
        ASSERT_TRUE(!is_visible_to_any || contains(mask.get_kv_range(request), position));
      }
    }
  });
}

}  // namespace
}  // namespace mixmla::core
