// Exposes the simulator's MFMA instructions to simulated_tests.py.
#include <cstdint>

#include "hip/hip_runtime.h"

/// `a` and `b` are [64 lanes][lane_elements] of bf16 or fp16, and `c` is [64 lanes][4].
extern "C" [[gnu::visibility("default")]] void run_mfma(bool is_fp16, int lane_elements,
                                                        const std::uint16_t* a,
                                                        const std::uint16_t* b,
                                                        simulator::Fp32x4* c) {
  using enum simulator::OperandType;
  const auto multiply = lane_elements == 8 ? (is_fp16 ? simulator::multiply_matrices<fp16, 8>
                                                      : simulator::multiply_matrices<bf16, 8>)
                                           : (is_fp16 ? simulator::multiply_matrices<fp16, 4>
                                                      : simulator::multiply_matrices<bf16, 4>);
  simulator::run_grid(1, simulator::kWaveSize, [&] {
    const int lane = static_cast<int>(threadIdx.x);
    c[lane] = multiply(a + lane * lane_elements, b + lane * lane_elements, c[lane]);
  });
}
