// Runs a grid on one host thread, with one fiber per lane.
//
// Blocks start in random order, a random number of them are resident at a time, and their waves run
// from barrier to barrier in random order. A wave's lanes run one after the other, from one
// collective instruction to the next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "hip/hip_runtime_api.h"

namespace simulator {

inline constexpr int kWaveSize = 64;

/// Of the running lane.
extern dim3 thread_index, block_index, grid_size;

void run_grid(dim3 grid, int block_threads, const std::function<void()>& kernel);

/// Returns the running block's LDS, which starts filled with NaN.
void* get_shared_memory(std::size_t bytes);

void sync_block();

/// Does nothing in each lane's n-th call, from 0, if MIXMLA_SIMULATOR_DELETED_BARRIER is n.
void sync_block_unless_deleted();

/// Lets other waves run after this wave's next collective instruction.
void note_poll();

/// A lane's operands and result in a collective instruction.
struct alignas(16) Registers {
  std::uint32_t a[4];
  std::uint32_t b[4];
  std::uint32_t result[4];
};

/// `active_lanes` has a bit for each lane that executes the instruction.
using Collective = void (*)(std::span<Registers, kWaveSize> lanes, std::uint64_t active_lanes);

Registers& get_registers();

/// Suspends the running lane until its wave has executed `collective`.
void execute(Collective collective);

[[noreturn]] void fail(const char* message);

}  // namespace simulator
