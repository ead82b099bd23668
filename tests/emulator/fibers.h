// Runs a GPU's threads as fibers on one CPU thread, a block at a time.
//
// Each warp runs as far as it can before the next one starts, and the order of warps and of lanes
// turns around from block to block, so that a missing barrier gives a wrong answer. Threads that
// disagree about a barrier or a warp-wide instruction raise an error.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

extern int warp_width;
extern char shared_memory[];
constexpr int kSharedCapacity = 228 << 10;

// What tests may change. `__init__.py` describes them.
struct Settings {
  bool last_block_first, idle, faulty_mma;
};
extern Settings settings;

struct LaunchRecord {
  int64_t blocks;
  int64_t busy;  // Those that reached a barrier, and so had work.
};
extern std::vector<LaunchRecord> launches;

void run(dim3 blocks, int threads, int shared_bytes, const std::function<void()>& kernel);

// Stops the launch, which then throws std::runtime_error.
void expect(bool condition, const char* message);

void barrier();

// Waits for the whole warp; then `instruction` runs once, on every lane's operands.
void converge(void (*instruction)(void* const* lanes), void* operands);

// An asynchronous copy spoils its target at once and lands as late as it may: the worst that
// hardware is allowed to do. A null source gives zeros.
void start_copy(void* target, const void* source, int bytes);
void commit_copies();
void await_copies(int pending);

}  // namespace emulator
