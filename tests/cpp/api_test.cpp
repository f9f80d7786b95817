// The public C++ API, on the CPU and on a GPU. The Python tests cover accuracy and every error;
// these run each path through the library under the sanitizers.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <memory_resource>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "api_tensor_factory.hpp"
#include "mixmla/mixmla.hpp"

namespace mixmla::testing {
namespace {

using ::testing::Each;
using ::testing::FloatNear;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;

constexpr std::int64_t kPages = 8;
constexpr std::int64_t kPageSize = 48;
constexpr std::int64_t kSlots = kPages * kPageSize;
constexpr std::uint16_t kPoison = 0xFFFF;

/// Every value of a page's rows. All formats hold these exactly, fp8 at scale 0.5.
constexpr std::array<float, kPages> kPageValues{1, 2, 0.5, 3, -1, 1.5, -2, 4};

float decode_16_bits(std::uint16_t bits, DType dtype) {
  if (dtype == DType::bf16) return std::bit_cast<float>(std::uint32_t{bits} << 16);
  // An fp16 is an fp32 with a shorter exponent and mantissa.
  const std::uint32_t shifted = (bits & 0x8000U) << 16 | (bits & 0x7FFFU) << 13;
  return std::bit_cast<float>(shifted) * 0x1p112F;
}

/// A call of `decode`, whose arguments a test may modify. Its query is zero, so out is the mean of
/// the visible rows and lse the logarithm of their number.
struct DecodeCall {
  void run() const { decode(q, cache, index, options, output, workspace); }

  Query q;
  Cache cache;
  Index index;
  DecodeOptions options;
  Output output;
  Tensor workspace;
};

/// Counts its live allocations. `tensors` owns their memory.
struct CountingAllocator : std::pmr::memory_resource {
  explicit CountingAllocator(TensorFactory& tensors) : tensors(tensors) {}

  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    ++live_count;
    return tensors.make_filled(DType::uint8, {static_cast<std::int64_t>(bytes)}, std::uint8_t{0xFF})
        .data;
  }
  void do_deallocate(void* /*pointer*/, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    --live_count;
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  TensorFactory& tensors;
  int live_count = 0;
};

class Api : public ::testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (!is_available(GetParam())) GTEST_SKIP() << "no CUDA device";
  }

  Tensor make_page_rows(int width) {
    std::vector<float> values;
    for (const float value : kPageValues) values.insert(values.end(), kPageSize * width, value);
    return tensors_.make_tensor(DType::fp32, {kSlots, width}, values);
  }

  Cache make_poisoned_cache(Format format, int latent_dim = 512, int rope_dim = 64) {
    const RowLayout row = row_layout(format, latent_dim, rope_dim);
    const Tensor::Extents shape{kPages, kPageSize, row.elements};
    const bool is_16_bit = row.dtype == DType::bf16 || row.dtype == DType::fp16;
    Cache cache{.data = is_16_bit ? tensors_.make_filled(row.dtype, shape, kPoison)
                                  : tensors_.make_filled(row.dtype, shape, std::uint8_t{0xFF}),
                .format = format,
                .latent_dim = latent_dim};
    if (format == Format::fp8) cache.scale = tensors_.make_filled(DType::fp32, {1}, 0.5F);
    if (row.block_scales > 0) {
      cache.scale =
          tensors_.make_filled(DType::e8m0, {kSlots, row.block_scales}, std::uint8_t{0xFF});
    }
    return cache;
  }

  Cache make_full_cache(Format format, int latent_dim = 512, int rope_dim = 64) {
    const Cache cache = make_poisoned_cache(format, latent_dim, rope_dim);
    std::vector<std::int32_t> slots(kSlots);
    std::iota(slots.begin(), slots.end(), 0);
    append(cache, make_page_rows(latent_dim + rope_dim), tensors_.make_int32(slots));
    return cache;
  }

  Output make_poisoned_output(DType dtype, std::int64_t tokens, int heads, int columns) {
    return {tensors_.make_filled(dtype, {tokens, heads, columns}, kPoison),
            tensors_.make_filled(DType::fp32, {tokens, heads}, NAN)};
  }

  Tensor make_workspace(std::size_t bytes) {
    const auto size = static_cast<std::int64_t>(bytes);
    const Tensor workspace = tensors_.make_filled(DType::uint8, {size}, std::uint8_t{0xFF});
    prepare_workspace(workspace);
    return workspace;
  }

  DecodeCall make_call(const Cache& cache, const Index& index, int tokens, int heads,
                       const DecodeOptions& options = {.softmax_scale = 1}) {
    const DType dtype = cache.format == Format::fp16 ? DType::fp16 : DType::bf16;
    const Query q{tensors_.make_filled(dtype, {tokens, heads, row_width(cache)}, std::uint16_t{0})};
    return {q,
            cache,
            index,
            options,
            make_poisoned_output(dtype, tokens, heads, cache.latent_dim),
            make_workspace(workspace_bytes(q, cache, index, options))};
  }

  /// Request 0 has pages 0 and 1, and half of page 2. Request 1 is empty.
  Ragged make_ragged_index() { return {tensors_.make_int32({0, 120, 120})}; }
  static constexpr float kRaggedMean = (48 * 1 + 48 * 2 + 24 * 0.5) / 120;

  void expect_token(const Output& output, int token, float mean, int visible_row_count) {
    const std::int64_t heads = output.out.shape[1];
    const std::int64_t count = heads * output.out.shape[2];
    const auto bits = tensors_.copy_to_host<std::uint16_t>(output.out);
    for (const std::uint16_t each : std::span(bits).subspan(token * count, count)) {
      ASSERT_NEAR(decode_16_bits(each, output.out.dtype), mean, std::abs(mean) / 128);
    }
    if (!output.lse) FAIL() << "the output has no lse";
    const auto lse = tensors_.copy_to_host<float>(*output.lse);
    EXPECT_THAT(std::vector(lse.begin() + token * heads, lse.begin() + (token + 1) * heads),
                Each(FloatNear(std::log(static_cast<float>(visible_row_count)), 2e-3F)));
  }

  /// `corrupt` modifies a valid call.
  template <class Error = std::invalid_argument, class Corrupt>
  void expect_error(const std::string& message, Corrupt corrupt) {
    const DecodeCall valid_call =
        make_call(make_full_cache(Format::bf16), make_ragged_index(), 2, 4);
    DecodeCall call = valid_call;
    corrupt(call);
    EXPECT_THAT([&] { call.run(); }, ThrowsMessage<Error>(StartsWith(message)));
    EXPECT_THAT(tensors_.copy_to_host<std::uint16_t>(valid_call.output.out), Each(kPoison));
  }

  TensorFactory tensors_{GetParam()};
};

TEST_P(Api, DecodesEveryFormatThroughEveryIndex) {
  std::vector<std::int32_t> top_k(2 * 130, -1);
  std::iota(top_k.begin() + 10, top_k.begin() + 130, 0);
  const std::array<Index, 4> indexes{
      make_ragged_index(),
      BlockTable{tensors_.make_tensor(DType::int32, {2, 3}, std::vector{1, 0, 2, -1, -1, -1}),
                 tensors_.make_int32({120, 0})},
      PageList{tensors_.make_int32({0, 3, 3}), tensors_.make_int32({1, 0, 2}),
               tensors_.make_int32({24, 0})},
      TopK{tensors_.make_tensor(DType::int32, {2, 130}, top_k)}};
  for (const FormatProperties& format : get_formats()) {
    const Cache cache = make_full_cache(parse_format(format.name));
    for (const Index& index : indexes) {
      for (const int heads : {3, 65}) {
        SCOPED_TRACE(::testing::Message() << format.name << ", " << index.index() << ", " << heads);
        const DecodeCall call = make_call(cache, index, 2, heads);
        call.run();
        expect_token(call.output, 0, kRaggedMean, 120);
        expect_token(call.output, 1, 0, 0);
      }
    }
  }
}

TEST_P(Api, DecodesEveryWidthWithAndWithoutBatchInvariance) {
  for (const auto& width : {std::array{512, 0}, std::array{256, 64}, std::array{256, 32}}) {
    for (const Format format : {Format::bf16, Format::fp8, Format::mxfp4}) {
      for (const bool invariant : {false, true}) {
        const DecodeCall call = make_call(make_full_cache(format, width[0], width[1]),
                                          Ragged{tensors_.make_int32({0, kSlots})}, 1, 16,
                                          {.softmax_scale = 1, .batch_invariant = invariant});
        call.run();
        expect_token(call.output, 0, 9.0F / kPages, kSlots);
      }
    }
  }
}

TEST_P(Api, MasksRaggedQueriesAndClearsTheirPadding) {
  DecodeCall call =
      make_call(make_full_cache(Format::fp8), Ragged{tensors_.make_int32({47, 49, 60})}, 4, 5,
                {.softmax_scale = 1, .q_indptr = tensors_.make_int32({0, 2, 3})});
  call.q = {tensors_.make_filled(DType::bf16, {4, 5, 512}, std::uint16_t{0}),
            tensors_.make_filled(DType::bf16, {4, 5, 64}, std::uint16_t{0})};
  call.run();
  expect_token(call.output, 0, 1, 1);
  expect_token(call.output, 1, 1.5, 2);
  expect_token(call.output, 2, 2, 11);
  expect_token(call.output, 3, 0, 0);
}

TEST_P(Api, OneWorkspaceServesCallsOfEverySize) {
  const Tensor workspace = make_workspace(workspace_bytes(GetParam()));
  const Cache cache = make_full_cache(Format::mxfp4);
  for (const int heads : {1, 128, 16, 256}) {
    DecodeCall call = make_call(cache, make_ragged_index(), 2, heads);
    call.workspace = workspace;
    call.run();
    expect_token(call.output, 0, kRaggedMean, 120);
  }
}

TEST_P(Api, DecodesWithTheDefaultWorkspaceAndRetainsNoTemporary) {
  const Cache cache = make_full_cache(Format::fp8);
  for (const bool invariant : {false, true}) {
    const DecodeCall call = make_call(cache, make_ragged_index(), 2, 16,
                                      {.softmax_scale = 1, .batch_invariant = invariant});
    CountingAllocator allocator(tensors_);
    decode(call.q, call.cache, call.index, call.options, call.output, allocator);
    EXPECT_EQ(allocator.live_count, 0);
    expect_token(call.output, 0, kRaggedMean, 120);
  }
}

TEST_P(Api, GathersQuantizedRows) {
  const Tensor slots =
      tensors_.make_tensor(DType::int64, {2}, std::vector<std::int64_t>{kSlots - 1, -1});
  for (const FormatProperties& format : get_formats()) {
    const Cache cache = make_poisoned_cache(parse_format(format.name));
    const Tensor rows = tensors_.make_filled(DType::fp32, {2, 576}, NAN);
    quantize(cache, make_page_rows(576));
    gather(cache, slots, rows);
    const auto values = tensors_.copy_to_host<float>(rows);
    EXPECT_THAT(std::vector(values.begin(), values.begin() + 576), Each(FloatNear(4, 1e-6F)));
    EXPECT_THAT(std::vector(values.begin() + 576, values.end()), Each(0.0F));
  }
}

TEST_P(Api, MergesPartsByTheirLse) {
  std::vector<std::uint16_t> outs(512, 0x0000);
  outs.insert(outs.end(), 512, 0x4080);  // 4
  outs.insert(outs.end(), 512, kPoison);
  const std::vector lses{0.0F, std::log(3.0F), -INFINITY};
  const Output output = make_poisoned_output(DType::bf16, 1, 1, 512);
  merge({tensors_.make_tensor(DType::bf16, {3, 1, 1, 512}, outs),
         tensors_.make_tensor(DType::fp32, {3, 1, 1}, lses)},
        output);
  expect_token(output, 0, 3, 4);
}

TEST_P(Api, ThrowsTypeErrorForAWrongDtype) {
  expect_error<TypeError>("q: got dtype float32, expected bfloat16",
                          [](DecodeCall& call) { call.q.values.dtype = DType::fp32; });
  expect_error<TypeError>("kv_indptr: got dtype int64, expected int32", [this](DecodeCall& call) {
    call.index = Ragged{tensors_.make_filled(DType::int64, {3}, std::int64_t{0})};
  });
  expect_error<TypeError>("lse: got dtype bfloat16, expected float32",
                          [](DecodeCall& call) { call.output.lse->dtype = DType::bf16; });
}

TEST_P(Api, RejectsInvalidViews) {
  expect_error("q: got a null pointer", [](DecodeCall& call) { call.q.values.data = nullptr; });
  expect_error("q: got 6 dimensions", [](DecodeCall& call) { call.q.values.rank = 6; });
  expect_error("q: got shape [-2, 4, 576]", [](DecodeCall& call) { call.q.values.shape[0] = -2; });
  expect_error("q: got strides [-1, 576, 1]",
               [](DecodeCall& call) { call.q.values.strides[0] = -1; });
  expect_error("q: got an address", [](DecodeCall& call) {
    call.q.values.data = static_cast<char*>(call.q.values.data) + 1;
  });
  expect_error("format: got 9",
               [](DecodeCall& call) { call.cache.format = static_cast<Format>(9); });
}

TEST_P(Api, RejectsOutputsWithAWrongShapeOrOverlap) {
  expect_error("out: got shape [1, 4, 512], expected [2, 4, 512]",
               [](DecodeCall& call) { call.output.out.shape[0] = 1; });
  expect_error("lse: got strides [1, 2]",
               [](DecodeCall& call) { call.output.lse->strides = {1, 2}; });
  expect_error("out: got memory that overlaps q",
               [](DecodeCall& call) { call.output.out.data = call.q.values.data; });
  expect_error("lse: got memory that overlaps out",
               [](DecodeCall& call) { call.output.lse->data = call.output.out.data; });
  expect_error("workspace: got memory that overlaps lse",
               [](DecodeCall& call) { call.output.lse->data = call.workspace.data; });
}

TEST_P(Api, RejectsAWorkspaceOneByteShort) {
  expect_error("workspace: got ", [](DecodeCall& call) { --call.workspace.shape[0]; });
}

TEST_P(Api, RejectsMissingAndUnexpectedArguments) {
  expect_error("softmax_scale: got 0", [](DecodeCall& call) { call.options = {}; });
  expect_error("cache.scale: got a tensor, expected None for bf16",
               [](DecodeCall& call) { call.cache.scale = call.output.lse; });
  expect_error("q: got device",
               [](DecodeCall& call) { call.q.values.device = {Device::Kind::cuda, 7}; });
}

TEST_P(Api, RejectsBadInputToTheOtherCalls) {
  const Cache cache = make_poisoned_cache(Format::fp8);
  const Tensor rows = tensors_.make_filled(DType::fp32, {2, 576}, 1.0F);
  const Tensor slot = tensors_.make_int32({0});
  const auto throws_message = [](const char* message) {
    return ThrowsMessage<std::invalid_argument>(StartsWith(message));
  };
  EXPECT_THAT([&] { append(cache, rows, slot); },
              throws_message("rows: got shape [2, 576], expected [1, "));
  EXPECT_THAT([&] { gather(cache, rows, slot); }, throws_message("slots: got dtype float32"));
  EXPECT_THAT([&] { quantize(cache, rows); },
              throws_message("rows: got shape [2, 576], expected 384 rows"));
  EXPECT_THAT([&] { merge({rows, rows}, {rows}); }, throws_message("outs: got shape [2, 576]"));
  EXPECT_THAT(tensors_.copy_to_host<std::uint8_t>(cache.data), Each(0xFF));
}

TEST_P(Api, ASlotOutOfRangeIsRejectedOnTheCpuAndGivesNanOnAGpu) {
  const Ragged index{tensors_.make_int32({0, 48, kSlots + 1})};
  if (GetParam().kind == Device::Kind::cpu) {
    expect_error("kv_indptr: got 385 at [2]", [&](DecodeCall& call) { call.index = index; });
    return;
  }
  DecodeCall call = make_call(make_full_cache(Format::bf16), index, 2, 1);
  call.output.lse = tensors_.make_filled(DType::fp32, {2, 1}, 0.0F);
  call.run();
  expect_token(call.output, 0, 1, 48);
  EXPECT_TRUE(std::isnan(tensors_.copy_to_host<float>(*call.output.lse)[1]));
}

INSTANTIATE_TEST_SUITE_P(Cpu, Api, ::testing::Values(Device{}));
INSTANTIATE_TEST_SUITE_P(Cuda, Api, ::testing::Values(Device{Device::Kind::cuda, 0}));

}  // namespace
}  // namespace mixmla::testing
