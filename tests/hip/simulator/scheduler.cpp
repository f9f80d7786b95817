// This file is never instrumented. ThreadSanitizer sees each wave as a thread, and no
// synchronization except barriers, atomics, and the start and end of the grid.
#include "scheduler.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

// Null without ThreadSanitizer.
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_destroy_fiber(void* fiber);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}

// swapcontext makes a system call, which would take twenty times as long.
#ifndef __x86_64__
#error "the simulator's context switch is for x86-64"
#endif
extern "C" void switch_stack(void** saved_stack_pointer, void* next_stack_pointer);
asm(R"(
  .pushsection .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace simulator {

dim3 thread_index, block_index, grid_size;

namespace {

/// Not a power of two, so that the lanes' frames do not share cache sets.
constexpr std::size_t kStackBytes = 48 * 1024 + 448;
constexpr int kMaxBlockWaves = 8;
constexpr unsigned kMaxResidentBlocks = 8;
constexpr unsigned kSwitchWithoutSync = 1;

bool has_thread_sanitizer() { return __tsan_create_fiber != nullptr; }

enum class State : std::uint8_t { runnable, at_barrier, exited };

struct Lane {
  void* stack_pointer;
  State state;
  Collective collective;
  int barrier_count;  ///< calls of sync_block_unless_deleted
};

struct Wave {
  std::array<Lane, kWaveSize> lanes;
  std::array<Registers, kWaveSize> registers;
  State state;
  void* sanitizer_fiber;
  std::byte stacks[kWaveSize][kStackBytes];
};

struct Block {
  dim3 index;
  int num_waves;
  void* shared_memory;
  Wave waves[kMaxBlockWaves];

  std::span<Wave> get_waves() { return {waves, waves + num_waves}; }
};

struct {
  const std::function<void()>* kernel;
  Block* block;
  Wave* wave;
  int lane;
  bool has_polled;
  void* scheduler_stack_pointer;
} running;

/// Switches directly to the wave's next runnable lane, or to the scheduler after the last.
void switch_to_next_lane(void** saved_stack_pointer) {
  auto& lanes = running.wave->lanes;
  do {
    ++running.lane;
    ++thread_index.x;
  } while (running.lane < kWaveSize && lanes[running.lane].state != State::runnable);
  if (running.lane == kWaveSize && saved_stack_pointer == &running.scheduler_stack_pointer) return;
  switch_stack(saved_stack_pointer, running.lane < kWaveSize ? lanes[running.lane].stack_pointer
                                                             : running.scheduler_stack_pointer);
}

void suspend_lane(State state, Collective collective = nullptr) {
  Lane& lane = running.wave->lanes[running.lane];
  lane.state = state;
  lane.collective = collective;
  switch_to_next_lane(&lane.stack_pointer);
}

void run_lane() {
  (*running.kernel)();
  suspend_lane(State::exited);
}

/// Runs `action` as the wave's thread in ThreadSanitizer.
void run_as_wave(const Wave& wave, const auto& action) {
  void* const host_fiber = has_thread_sanitizer() ? __tsan_get_current_fiber() : nullptr;
  if (host_fiber != nullptr) __tsan_switch_to_fiber(wave.sanitizer_fiber, kSwitchWithoutSync);
  action();
  if (host_fiber != nullptr) __tsan_switch_to_fiber(host_fiber, kSwitchWithoutSync);
}

void start_block(Block& block, dim3 index, int block_threads) {
  block.index = index;
  block.num_waves = (block_threads + kWaveSize - 1) / kWaveSize;
  block.shared_memory = nullptr;
  if (block.num_waves > kMaxBlockWaves) fail("a block has more than kMaxBlockWaves waves");
  int thread = 0;
  for (Wave& wave : block.get_waves()) {
    wave.state = State::runnable;
    wave.sanitizer_fiber = has_thread_sanitizer() ? __tsan_create_fiber(0) : nullptr;
    for (int lane = 0; lane < kWaveSize; ++lane, ++thread) {
      // switch_stack pops six registers and returns to run_lane, with a call's stack alignment.
      const auto end = reinterpret_cast<std::uintptr_t>(wave.stacks[lane] + kStackBytes);
      auto** const top = reinterpret_cast<void**>(end / 16 * 16);
      top[-2] = reinterpret_cast<void*>(run_lane);
      wave.lanes[lane] = {top - 8, thread < block_threads ? State::runnable : State::exited,
                          nullptr, 0};
    }
  }
}

/// Runs the wave's lanes to their next collective instruction, and executes it. Returns false if
/// they have all reached a barrier or exited instead.
bool step_wave(Block& block, Wave& wave) {
  running.lane = -1;
  thread_index.x = static_cast<unsigned>((&wave - block.waves) * kWaveSize - 1);
  switch_to_next_lane(&running.scheduler_stack_pointer);

  Collective collective = nullptr;
  std::uint64_t active_lanes = 0;
  for (int i = 0; i < kWaveSize; ++i) {
    const Lane& lane = wave.lanes[i];
    if (lane.state != State::runnable) continue;
    if (active_lanes != 0 && lane.collective != collective) {
      fail("the lanes of a wave execute different collective instructions");
    }
    collective = lane.collective;
    active_lanes |= std::uint64_t{1} << i;
  }
  if (active_lanes != 0) collective(wave.registers, active_lanes);
  return active_lanes != 0;
}

/// Runs the wave until it reaches a barrier, exits or has polled.
void run_wave(Block& block, Wave& wave) {
  running.block = &block;
  running.wave = &wave;
  running.has_polled = false;
  block_index = block.index;
  while (step_wave(block, wave)) {
    if (running.has_polled) return;
  }
  wave.state = wave.lanes[0].state;
  for (const Lane& lane : wave.lanes) {
    if (lane.state != wave.state) fail("only some lanes of a wave reach a barrier");
  }
  if (has_thread_sanitizer()) {
    __tsan_release(wave.state == State::exited ? static_cast<void*>(&running) : &block);
  }
}

/// Completes the block's barrier if no wave can run. Returns false if all waves have exited.
bool update_block(Block& block) {
  const auto count_waves = [&](State state) {
    return std::ranges::count(block.get_waves(), state, &Wave::state);
  };
  if (count_waves(State::runnable) > 0) return true;
  if (count_waves(State::at_barrier) == 0) return false;
  if (count_waves(State::exited) > 0) fail("only some waves of a block reach a barrier");
  for (Wave& wave : block.get_waves()) {
    wave.state = State::runnable;
    for (Lane& lane : wave.lanes) lane.state = State::runnable;
    if (has_thread_sanitizer()) run_as_wave(wave, [&] { __tsan_acquire(&block); });
  }
  return true;
}

/// Reuses blocks, to avoid page faults in new stacks. ThreadSanitizer would report that as a race,
/// so with it a block is kept until the grid has finished.
class BlockPool {
 public:
  std::unique_ptr<Block> acquire() {
    if (blocks_.empty() || has_thread_sanitizer()) return std::make_unique_for_overwrite<Block>();
    std::unique_ptr<Block> block = std::move(blocks_.back());
    blocks_.pop_back();
    return block;
  }

  void release(std::unique_ptr<Block> block) {
    if (!has_thread_sanitizer()) std::free(block->shared_memory);
    blocks_.push_back(std::move(block));
  }

  void finish_grid() {
    if (!has_thread_sanitizer()) return;
    __tsan_acquire(&running);
    for (const auto& block : std::exchange(blocks_, {})) {
      std::free(block->shared_memory);
      for (const Wave& wave : block->get_waves()) __tsan_destroy_fiber(wave.sanitizer_fiber);
    }
  }

 private:
  std::vector<std::unique_ptr<Block>> blocks_;
};

}  // namespace

void run_grid(dim3 grid, int block_threads, const std::function<void()>& kernel) {
  static std::mutex mutex;
  static std::mt19937 random;
  static BlockPool pool;
  const std::scoped_lock lock(mutex);
  running.kernel = &kernel;
  grid_size = grid;

  std::vector<unsigned> pending(std::size_t{grid.x} * grid.y * grid.z);
  if (pending.empty()) fail("a grid has no blocks");
  std::ranges::iota(pending, 0U);
  std::ranges::shuffle(pending, random);
  const std::size_t max_resident = 1 + random() % kMaxResidentBlocks;
  std::vector<std::unique_ptr<Block>> resident;
  while (!pending.empty() || !resident.empty()) {
    for (; !pending.empty() && resident.size() < max_resident; pending.pop_back()) {
      const unsigned index = pending.back();
      start_block(*resident.emplace_back(pool.acquire()),
                  {index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y},
                  block_threads);
    }
    std::swap(resident[random() % resident.size()], resident.back());
    Block& block = *resident.back();
    Wave& wave = block.waves[random() % block.num_waves];
    if (wave.state != State::runnable) continue;
    run_as_wave(wave, [&] { run_wave(block, wave); });
    if (update_block(block)) continue;
    pool.release(std::move(resident.back()));
    resident.pop_back();
  }
  pool.finish_grid();
}

void* get_shared_memory(std::size_t bytes) {
  Block& block = *running.block;
  if (block.shared_memory == nullptr) {
    block.shared_memory = std::memset(std::malloc(bytes), 0xff, bytes);
    // The other waves have not accessed it yet, and must be ordered after its allocation.
    if (has_thread_sanitizer()) __tsan_release(&block.shared_memory);
  }
  if (has_thread_sanitizer()) __tsan_acquire(&block.shared_memory);
  return block.shared_memory;
}

void sync_block() { suspend_lane(State::at_barrier); }

void sync_block_unless_deleted() {
  static const char* const deleted = std::getenv("MIXMLA_SIMULATOR_DELETED_BARRIER");
  const int ordinal = running.wave->lanes[running.lane].barrier_count++;
  if (deleted == nullptr || ordinal != std::atoi(deleted)) sync_block();
}

void note_poll() { running.has_polled = true; }

Registers& get_registers() { return running.wave->registers[running.lane]; }

void execute(Collective collective) { suspend_lane(State::runnable, collective); }

void fail(const char* message) {
  std::fprintf(stderr, "simulator: %s\n", message);
  std::abort();
}

}  // namespace simulator
