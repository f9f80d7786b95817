// decode on the simulator through the public API, for the sanitizers. Every buffer has its exact
// size.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <random>
#include <vector>

#include "core/numeric_types.hpp"
#include "mixmla/mixmla.hpp"

namespace mixmla {
namespace {

constexpr int kWidth = 576;
constexpr int kLatentDim = 512;
constexpr int kBlockColumns = 32;
constexpr int kPageSize = 48;
constexpr int kPages = 3;
constexpr int kSlots = kPages * kPageSize;
constexpr float kSoftmaxScale = 0.02F;

/// One query token per request, against an mxfp4 cache. Entry i of request r is page (r + i) % 3.
struct Problem {
  std::vector<std::int32_t> lengths;
  int heads = 16;
  bool batch_invariant = false;
  std::uint8_t min_scale_code = 126;
};

class DecodeChecker {
 public:
  explicit DecodeChecker(const Problem& problem)
      : problem_(problem),
        batch_(std::ssize(problem.lengths)),
        q_(batch_ * problem.heads * kWidth),
        out_(batch_ * problem.heads * kLatentDim) {
    std::mt19937 random;
    std::normal_distribution<float> normal;
    std::ranges::generate(codes_, [&] { return random(); });
    std::ranges::generate(scales_, [&] { return problem.min_scale_code + random() % 3; });
    std::ranges::generate(q_, [&] { return core::Bf16::encode(normal(random)); });
  }

  void check_decode() {
    run_decode();
    for (int row = 0; row < batch_ * problem_.heads; ++row) {
      double error = 0;
      double norm = 0;
      const std::vector<double> expected = compute_expected(row);
      for (int column = 0; column < kLatentDim; ++column) {
        error +=
            std::pow(core::Bf16::decode(out_[row * kLatentDim + column]) - expected[column], 2);
        norm += std::pow(expected[column], 2);
      }
      ASSERT_LE(std::sqrt(error), 1e-2 * std::sqrt(norm)) << "row " << row;
    }
  }

 private:
  void run_decode() {
    const int entries = std::ranges::max(problem_.lengths) / kPageSize + 1;
    std::vector<std::int32_t> table(batch_ * entries);
    for (int i = 0; i < batch_ * entries; ++i) table[i] = (i / entries + i % entries) % kPages;
    const Cache cache{
        Tensor::dense(codes_.data(), DType::uint8, {kPages, kPageSize, kWidth / 2}), Format::mxfp4,
        Tensor::dense(scales_.data(), DType::e8m0, {kPages, kPageSize, kWidth / kBlockColumns}),
        kLatentDim};
    const Query q{Tensor::dense(q_.data(), DType::bf16, {batch_, problem_.heads, kWidth}), {}};
    const BlockTable index{Tensor::dense(table.data(), DType::int32, {batch_, entries}),
                           Tensor::dense(problem_.lengths.data(), DType::int32, {batch_})};
    DecodeOptions options{};
    options.softmax_scale = kSoftmaxScale;
    options.batch_invariant = problem_.batch_invariant;
    std::vector<std::uint8_t> buffer(workspace_bytes(q, cache, index, options), 0xff);
    const Tensor workspace = Tensor::dense(buffer.data(), DType::uint8, {std::ssize(buffer)});
    prepare_workspace(workspace, nullptr);
    decode(q, cache, index, options,
           {Tensor::dense(out_.data(), DType::bf16, {batch_, problem_.heads, kLatentDim}), {}},
           workspace, nullptr);
  }

  double get_value(int slot, int column) const {
    const int element = slot * kWidth + column;
    return core::E2m1::decode(codes_[element / 2] >> element % 2 * 4) *
           core::E8m0::decode(scales_[element / kBlockColumns]);
  }

  std::vector<double> compute_expected(int row) const {
    const int request = row / problem_.heads;
    std::vector<int> slot_counts(kSlots);
    for (int position = 0; position < problem_.lengths[request]; ++position) {
      ++slot_counts[(request * kPageSize + position) % kSlots];
    }
    std::vector<double> expected(kLatentDim);
    double row_sum = 0;
    for (int slot = 0; slot < kSlots; ++slot) {
      if (slot_counts[slot] == 0) continue;
      double score = 0;
      for (int column = 0; column < kWidth; ++column) {
        score += core::Bf16::decode(q_[row * kWidth + column]) * get_value(slot, column);
      }
      const double prob = slot_counts[slot] * std::exp(score * kSoftmaxScale);
      row_sum += prob;
      for (int column = 0; column < kLatentDim; ++column) {
        expected[column] += get_value(slot, column) * prob;
      }
    }
    for (double& value : expected) value = row_sum > 0 ? value / row_sum : 0;
    return expected;
  }

  Problem problem_;
  std::int64_t batch_;
  std::vector<std::uint8_t> codes_ = std::vector<std::uint8_t>(kSlots * kWidth / 2);
  std::vector<std::uint8_t> scales_ = std::vector<std::uint8_t>(kSlots * kWidth / kBlockColumns);
  std::vector<std::uint16_t> q_;
  std::vector<std::uint16_t> out_;
};

void check_decode(const Problem& problem) { DecodeChecker(problem).check_decode(); }

TEST(SimulatedDecode, SplitRequests) { check_decode({.lengths = {1500, 0, 1, 700}}); }

TEST(SimulatedDecode, PartialRowBlocks) { check_decode({.lengths = {600, 129}, .heads = 21}); }

TEST(SimulatedDecode, MoreRequestsThanLanes) {
  std::vector<std::int32_t> lengths(70);
  lengths[3] = lengths[69] = 200;
  check_decode({.lengths = lengths, .heads = 1});
}

TEST(SimulatedDecode, BatchInvariant) {
  check_decode({.lengths = {5000, 30}, .heads = 9, .batch_invariant = true});
}

TEST(SimulatedDecode, ScalesThatNeedTheFallback) {
  check_decode({.lengths = {260, 5}, .heads = 2, .min_scale_code = 40});
}

}  // namespace
}  // namespace mixmla
