// Tests the CPU back end against scalar code. cpu.cmake runs these tests once for each instruction
// set, and once on an emulated CPU without AVX.
#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/formats/formats.hpp"
#include "cpu/backend.hpp"
#include "cpu/isa.hpp"

namespace mixmla {
namespace {

constexpr int kLatent = 512;
constexpr int kWidth = 576;
constexpr int kBlocks = 18;
constexpr float kSoftmaxScale = 0.1F;

template <class T>
std::uint8_t* get_bytes(std::vector<T>& values) {
  return reinterpret_cast<std::uint8_t*>(values.data());
}

template <class T>
T load(const std::uint8_t* src, int index) {
  T value{};
  std::memcpy(&value, src + index * sizeof value, sizeof value);
  return value;
}

std::vector<float> make_normal_values(int count) {
  std::mt19937 engine(count);
  std::normal_distribution<float> distribution;
  std::vector<float> values(count);
  std::generate(values.begin(), values.end(), [&] { return distribution(engine); });
  return values;
}

/// A cache with a page size of 1.
class Pool {
 public:
  Pool(Format format, int num_slots)
      : format_(format),
        num_slots_(num_slots),
        row_bytes_(core::get_format_info(format).get_row_bytes({kLatent, kWidth - kLatent})),
        data_(num_slots * row_bytes_),
        scales_(num_slots * kBlocks) {}

  core::Cache get_cache() {
    void* const scale = format_ == Format::fp8 ? static_cast<void*>(&fp8_scale_) : scales_.data();
    return {format_,    kLatent, kWidth - kLatent, num_slots_, 1, data_.data(), row_bytes_,
            row_bytes_, scale,   kBlocks,          kBlocks,    1};
  }

  core::CacheOpParams make_cache_op(std::vector<float>& rows) {
    return {get_cache(),
            {DType::fp32, get_bytes(rows), num_slots_, num_slots_, 0, sizeof(float) * kWidth},
            {DType::int32, nullptr}};
  }

  /// With enough slots, every code occurs in every lane.
  void fill_with_random_bytes() {
    std::mt19937 engine(1);
    const auto draw_byte = [&] { return static_cast<std::uint8_t>(engine()); };
    std::generate(data_.begin(), data_.end(), draw_byte);
    std::generate(scales_.begin(), scales_.end(), draw_byte);
    if (format_ != Format::fp8_block) return;
    for (int slot = 0; slot < num_slots_; ++slot) {
      const std::vector<float> scales{0.3F, -7, 0x1p-30F, 0x1p119F};
      std::memcpy(&data_[slot * row_bytes_ + 512], scales.data(), 16);
    }
  }

  float get_value(int slot, int column) const {
    const std::uint8_t* const row = &data_[slot * row_bytes_];
    switch (format_) {
      case Format::bf16:
        return core::Bf16::decode(load<std::uint16_t>(row, column));
      case Format::fp16:
        return core::Fp16::decode(load<std::uint16_t>(row, column));
      case Format::fp8:
        return core::FormatTraits<Format::fp8>::dequantize(row[column], fp8_scale_);
      case Format::mxfp4:
        return core::FormatTraits<Format::mxfp4>::dequantize(row[column / 2] >> column % 2 * 4,
                                                             scales_[slot * kBlocks + column / 32]);
      case Format::fp8_block:
        break;
    }
    if (column >= 512) return core::Bf16::decode(load<std::uint16_t>(row + 528, column - 512));
    return core::FormatTraits<Format::fp8_block>::dequantize(row[column],
                                                             load<float>(row + 512, column / 128));
  }

 private:
  Format format_;
  int num_slots_;
  int row_bytes_;
  std::vector<std::uint8_t> data_;
  std::vector<std::uint8_t> scales_;
  float fp8_scale_ = 0.3F;
};

struct SegmentSpec {
  Format format;
  std::vector<int> lengths;
  float magnitude = 1;  ///< the standard deviation of its values
};

/// A ragged index over a cache of random rows.
struct Segment {
  explicit Segment(const SegmentSpec& spec)
      : indptr(spec.lengths.size() + 1),
        pool(spec.format, std::reduce(spec.lengths.begin(), spec.lengths.end())) {
    std::partial_sum(spec.lengths.begin(), spec.lengths.end(), indptr.begin() + 1);
    std::vector<float> rows = make_normal_values(indptr.back() * kWidth);
    for (float& value : rows) value *= spec.magnitude;
    cpu::quantize(pool.make_cache_op(rows));
  }

  core::KvSegment get_kv_segment() {
    const int batch = static_cast<int>(indptr.size()) - 1;
    const core::Index index{
        core::Index::Kind::ragged, batch, indptr.data(), nullptr, nullptr, 0, 0};
    return {pool.get_cache(), index, {index, pool.get_cache()}};
  }

  std::vector<std::int32_t> indptr;
  Pool pool;
};

/// A causal decode call on random data, with a workspace of exactly the required size.
class Problem {
 public:
  Problem(Format format, const std::vector<int>& lengths, int heads)
      : Problem({{format, lengths}}, heads, 1) {}

  Problem(const std::vector<SegmentSpec>& specs, int heads, int tokens_per_request)
      : segments_(specs.begin(), specs.end()) {
    const int tokens = static_cast<int>(specs[0].lengths.size()) * tokens_per_request;
    lse_.resize(tokens * heads);
    out_.resize(tokens * heads * kLatent);
    for (const float value : make_normal_values(tokens * heads * kWidth))
      q_.push_back(core::Bf16::encode(value));

    const core::HeadRows latent{get_bytes(q_), 2 * kWidth * heads, 2 * kWidth};
    const core::HeadRows rope{latent.data + 2 * kLatent, latent.token_stride, latent.head_stride};
    call.q = {DType::bf16, tokens, heads, latent, rope, nullptr, nullptr, tokens_per_request};
    call.num_segments = 0;
    for (Segment& segment : segments_)
      call.segments.at(call.num_segments++) = segment.get_kv_segment();
    call.mask = {true, 1, 0, nullptr};
    call.out = {DType::bf16, {get_bytes(out_), 2 * kLatent * heads, 2 * kLatent}, lse_.data(), {}};
    call.softmax_scale = kSoftmaxScale;
    workspace_.resize(cpu::get_workspace_bytes(call) + kAlignment);
  }

  std::vector<std::uint16_t> decode() {
    std::memset(workspace_.data(), 0xFF, workspace_.size());
    std::fill(out_.begin(), out_.end(), 0xFFFF);
    void* start = workspace_.data();
    std::size_t bytes = workspace_.size();
    cpu::decode(call, std::align(kAlignment, 0, start, bytes));
    return out_;
  }

  void expect_accurate() {
    decode();
    for (int row = 0; row < static_cast<int>(lse_.size()); ++row) expect_accurate_row(row);
  }

  cpu::DecodeParams call{};

 private:
  static constexpr std::size_t kAlignment = 256;

  void expect_accurate_row(int row) const {
    const int token = row / call.q.heads;
    const int request = token / call.q.per_request;
    int num_masked = call.q.per_request - 1 - token % call.q.per_request;
    std::vector<double> acc_o(kLatent);
    double row_sum = 0;
    for (const auto& [indptr, pool] : segments_) {
      for (int slot = indptr[request]; slot < indptr[request + 1] - num_masked; ++slot) {
        double logit = 0;
        for (int i = 0; i < kWidth; ++i) {
          logit += double{core::Bf16::decode(q_[row * kWidth + i])} * pool.get_value(slot, i);
        }
        const double prob = std::exp(logit * kSoftmaxScale);
        row_sum += prob;
        for (int i = 0; i < kLatent; ++i) acc_o[i] += prob * pool.get_value(slot, i);
      }
      num_masked = 0;  // the mask applies to the first segment only
    }
    ASSERT_NEAR(std::exp(double{lse_[row]}), row_sum, 1e-4 * row_sum) << "row " << row;
    for (int i = 0; i < kLatent; ++i) {
      const double expected = row_sum == 0 ? 0 : acc_o[i] / row_sum;
      ASSERT_NEAR(core::Bf16::decode(out_[row * kLatent + i]), expected,
                  0x1p-8 * std::abs(expected) + 2e-5)
          << "row " << row << ", column " << i;
    }
  }

  std::vector<Segment> segments_;
  std::vector<std::uint16_t> q_;
  std::vector<std::uint16_t> out_;
  std::vector<float> lse_;
  std::vector<std::uint8_t> workspace_;
};

class Cpu : public testing::Test {
 protected:
  void SetUp() override {
    try {
      cpu::get_kernels();
    } catch (const std::invalid_argument& error) {
      GTEST_SKIP() << error.what();
    }
  }

  void TearDown() override { omp_set_num_threads(initial_threads_); }

 private:
  int initial_threads_ = omp_get_max_threads();
};

class CpuFormat : public Cpu, public testing::WithParamInterface<Format> {};

INSTANTIATE_TEST_SUITE_P(, CpuFormat,
                         testing::Values(Format::bf16, Format::fp16, Format::fp8, Format::mxfp4,
                                         Format::fp8_block),
                         [](const auto& info) { return std::to_string(info.index); });

TEST_P(CpuFormat, GatherMatchesTheCodecsOnRandomBytes) {
  constexpr int kNumSlots = 2000;
  Pool pool(GetParam(), kNumSlots);
  pool.fill_with_random_bytes();
  std::vector<float> rows(kNumSlots * kWidth);
  cpu::gather(pool.make_cache_op(rows));
  for (int i = 0; i < kNumSlots * kWidth; ++i) {
    const float expected = pool.get_value(i / kWidth, i % kWidth);
    const bool both_nan = std::isnan(expected) && std::isnan(rows[i]);
    ASSERT_TRUE(both_nan || core::float_as_uint(rows[i]) == core::float_as_uint(expected))
        << rows[i] << ", expected " << expected << ", in column " << i % kWidth;
  }
}

TEST_P(CpuFormat, DecodeIsAccurate) { Problem(GetParam(), {1, 0, 167, 96}, 16).expect_accurate(); }

TEST_P(CpuFormat, CausalMaskIsAccurateAcrossTileBoundaries) {
  Problem({{GetParam(), {2, 35, 98, 192}}}, 3, 6).expect_accurate();
}

// The second cache is fp8 with a scale of its own, and every combination of empty segments occurs.
TEST_P(CpuFormat, TwoSegmentsShareOneSoftmax) {
  Problem problem(
      {{GetParam(), {130, 0, 5, 0, 1, 700}}, {Format::fp8, {200, 97, 0, 0, 3, 500}, 0.75F}}, 3, 2);
  for (const int threads : {1, 5}) {
    for (const bool batch_invariant : {false, true}) {
      SCOPED_TRACE(testing::Message() << threads << " threads, invariant " << batch_invariant);
      omp_set_num_threads(threads);
      problem.call.batch_invariant = batch_invariant;
      problem.expect_accurate();
    }
  }
}

TEST_F(Cpu, EveryRegisterBlockSizeIsAccurate) {
  for (const int heads : {1, 3, 5, 8, 11, 20, 23, 47, 70}) {
    SCOPED_TRACE(heads);
    Problem(Format::bf16, {9, 11, 23, 99, 107}, heads).expect_accurate();
  }
}

TEST_F(Cpu, WorkspaceSizeIsIndependentOfThreadCount) {
  omp_set_num_threads(1);
  Problem problem(Format::fp8, {3, 2000, 0, 150}, 2);
  for (const int threads : {1, 2, 3, 8, 100}) {
    SCOPED_TRACE(threads);
    omp_set_num_threads(threads);
    problem.expect_accurate();
  }
}

TEST_F(Cpu, ResultIsBitwiseEqualWithFewerThreadsThanRequested) {
  omp_set_num_threads(4);
  Problem problem(Format::mxfp4, {1000, 300}, 4);
  const std::vector<std::uint16_t> expected = problem.decode();
  // A nested parallel region gets one thread, whatever it requests.
#pragma omp parallel num_threads(2)
#pragma omp single
  EXPECT_EQ(problem.decode(), expected);
}

TEST_F(Cpu, InvariantResultIsIndependentOfThreadCount) {
  Problem problem(Format::bf16, {1000, 0, 300}, 4);
  problem.call.batch_invariant = true;
  omp_set_num_threads(1);
  problem.expect_accurate();
  const std::vector<std::uint16_t> expected = problem.decode();
  omp_set_num_threads(3);
  EXPECT_EQ(problem.decode(), expected);
}

TEST_F(Cpu, MergeScalesPartsByTheirLse) {
  constexpr int kColumns = 520;
  std::vector<float> outs(3 * kColumns, 0);
  std::fill_n(&outs[kColumns], kColumns, NAN);
  std::fill_n(&outs[2 * kColumns], kColumns, 4);
  std::vector<float> lses{0, -INFINITY, std::log(3.0F)};
  std::vector<float> out(kColumns);
  float lse = 0;
  cpu::merge({.dtype = DType::fp32,
              .parts = 3,
              .tokens = 1,
              .heads = 1,
              .columns = kColumns,
              .outs = {get_bytes(outs), 0, 0},
              .outs_stride = sizeof(float) * kColumns,
              .lses = {get_bytes(lses), 0, 0},
              .lses_stride = sizeof(float),
              .sinks = nullptr,
              .out = {get_bytes(out), 0, 0},
              .lse = &lse});
  EXPECT_FLOAT_EQ(lse, std::log(4.0F));
  for (const float value : out) ASSERT_FLOAT_EQ(value, 3);
}

}  // namespace
}  // namespace mixmla
