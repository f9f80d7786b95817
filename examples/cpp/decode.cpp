// One decode step on the CPU, for two requests in a paged fp8 cache. On a GPU the calls are the
// same: give each tensor device memory and its Device, and pass a stream.

#include <bit>
#include <cmath>
#include <cstdint>
#include <exception>
#include <iostream>
#include <mixmla/mixmla.hpp>
#include <print>
#include <vector>

int main() try {
  using mixmla::DType;
  using mixmla::Tensor;
  constexpr std::int64_t kPages = 4, kPageSize = 16, kWidth = 576, kLatentDim = 512;
  constexpr std::int64_t kBatch = 2, kHeads = 16;

  // Every value of a row equals its page index.
  std::vector<float> rows;
  for (int page = 0; page < kPages; ++page) rows.insert(rows.end(), kPageSize * kWidth, page);

  std::vector<std::uint8_t> codes(kPages * kPageSize * kWidth);
  float scale = 0;
  const mixmla::Cache cache{
      .data = Tensor::dense(codes.data(), DType::e4m3, {kPages, kPageSize, kWidth}),
      .format = mixmla::Format::fp8,
      .scale = Tensor::dense(&scale, DType::fp32, {1})};
  mixmla::quantize(cache, Tensor::dense(rows.data(), DType::fp32, {kPages * kPageSize, kWidth}));

  // Request 0 has 5 tokens in page 3. Request 1 has pages 0 and 3 in full.
  const std::int32_t table[] = {3, -1, 0, 3};
  const std::int32_t lengths[] = {5, 32};
  const mixmla::BlockTable index{Tensor::dense(table, DType::int32, {kBatch, 2}),
                                 Tensor::dense(lengths, DType::int32, {kBatch})};

  // A zero query gives uniform probabilities, so the result is the mean of the rows.
  const std::vector<std::uint16_t> q_values(kBatch * kHeads * kWidth);
  const mixmla::Query q{Tensor::dense(q_values.data(), DType::bf16, {kBatch, kHeads, kWidth})};
  const mixmla::DecodeOptions options{.softmax_scale = 1 / std::sqrt(192.0F)};

  std::vector<std::uint8_t> memory(mixmla::workspace_bytes(q, cache, index, options));
  const Tensor workspace = Tensor::dense(memory.data(), DType::uint8, {std::ssize(memory)});
  mixmla::prepare_workspace(workspace);

  std::vector<std::uint16_t> out(kBatch * kHeads * kLatentDim);
  const mixmla::Output output{Tensor::dense(out.data(), DType::bf16, {kBatch, kHeads, kLatentDim})};
  mixmla::decode(q, cache, index, options, output, workspace);

  for (int request = 0; request < kBatch; ++request) {
    const std::uint32_t bf16_bits = out[request * kHeads * kLatentDim];
    std::println("request {}: {}", request, std::bit_cast<float>(bf16_bits << 16));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
