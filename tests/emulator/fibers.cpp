// ucontext gives each fiber its stack, once. Switching is by _longjmp, which makes no system call.
#include "fibers.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

int warp_width = 32;
Settings settings;
std::vector<LaunchRecord> launches;
alignas(1024) char shared_memory[kSharedCapacity];

namespace {

constexpr int kMaxThreads = 1024, kStackBytes = (64 << 10) + 192;  // Odd, to spread over the cache.
constexpr int kPoison = 0xFF;                                      // NaN in every float type.
constexpr int kGuardBytes = 1024;

enum class State { ready, in_warp, at_barrier, done };

struct Copy {
  void* target;
  const void* source;
  int bytes, group;
};

struct Fiber {
  jmp_buf context;
  std::unique_ptr<char[]> stack;
  State state;
  void (*instruction)(void* const*);
  std::vector<Copy> copies;
  int open_group;
};

Fiber fibers[kMaxThreads];
void* operands_of[kMaxThreads];
jmp_buf scheduler;
const std::function<void()>* body;
const char* failure;
bool in_fiber, backwards;

Fiber& current() { return fibers[threadIdx.x]; }

void suspend(State state) {
  current().state = state;
  if (!_setjmp(current().context)) _longjmp(scheduler, 1);
}

void fiber_main() {
  (*body)();
  current().state = State::done;
  _longjmp(scheduler, 1);
}

// Where each fiber starts from, for every block that it is part of.
jmp_buf entries[kMaxThreads];

void fiber_entry() {
  if (!_setjmp(entries[threadIdx.x])) _longjmp(scheduler, 1);
  fiber_main();
}

void create(int thread) {
  threadIdx.x = thread;
  current().stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = current().stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_entry, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void raise_failure() {
  if (!failure) return;
  throw std::runtime_error("emulated block " + std::to_string(blockIdx.x) + ": " + failure);
}

void resume(int thread) {
  threadIdx.x = thread;
  in_fiber = true;
  if (!_setjmp(scheduler)) _longjmp(current().context, 1);
  in_fiber = false;
  raise_failure();
}

// Runs a warp until each of its lanes is done or at a barrier.
void run_warp(int first) {
  Fiber *begin = fibers + first, *end = begin + warp_width;
  while (true) {
    for (int i = 0; i < warp_width; ++i) {
      const int thread = first + (backwards ? warp_width - 1 - i : i);
      if (fibers[thread].state == State::ready) resume(thread);
    }
    if (std::none_of(begin, end, [](Fiber& f) { return f.state == State::in_warp; })) return;
    for (Fiber* lane = begin; lane < end; ++lane) {
      expect(lane->state == State::in_warp && lane->instruction == begin->instruction,
             "not every lane reached a warp-wide instruction");
      lane->state = State::ready;
    }
    begin->instruction(operands_of + first);
  }
}

// Returns whether the block reached a barrier.
bool run_block(int threads, int shared_bytes) {
  std::memset(shared_memory, kPoison, shared_bytes + kGuardBytes);
  for (int thread = 0; thread < threads; ++thread) {
    Fiber& fiber = fibers[thread];
    if (!fiber.stack) create(thread);
    std::memcpy(fiber.context, entries[thread], sizeof(jmp_buf));
    fiber.state = State::ready;
    fiber.copies.clear();
    fiber.open_group = 0;
  }
  backwards = !backwards;
  bool busy = false;
  for (int waiting = threads; waiting > 0 && !(busy && settings.idle);) {
    for (int first = 0; first < threads; first += warp_width) {
      run_warp(backwards ? threads - warp_width - first : first);
    }
    waiting = 0;
    for (Fiber* fiber = fibers; fiber < fibers + threads; ++fiber) {
      if (fiber->state == State::at_barrier) fiber->state = State::ready, ++waiting;
    }
    expect(waiting == 0 || waiting == threads, "not every thread reached a barrier");
    busy |= waiting > 0;
  }
  const char* guard = shared_memory + shared_bytes;
  expect(std::count(guard, guard + kGuardBytes, static_cast<char>(kPoison)) == kGuardBytes,
         "a write went past the end of shared memory");
  return busy;
}

}  // namespace

void run(dim3 blocks, int threads, int shared_bytes, const std::function<void()>& kernel) {
  body = &kernel, failure = nullptr, backwards = false;
  gridDim = blocks, blockDim = dim3(threads), threadIdx = dim3(0, 0, 0);
  expect(threads > 0 && threads <= kMaxThreads && threads % warp_width == 0,
         "a block must be whole warps, and at most 1,024 threads");
  const int64_t count = int64_t{blocks.x} * blocks.y * blocks.z;
  LaunchRecord& record = launches.emplace_back(LaunchRecord{count, 0});
  for (int64_t turn = 0; turn < count; ++turn) {
    const int64_t block = settings.last_block_first ? count - 1 - turn : turn;
    blockIdx = dim3(block % blocks.x, block / blocks.x % blocks.y, block / blocks.x / blocks.y);
    record.busy += run_block(threads, shared_bytes);
  }
}

void expect(bool condition, const char* message) {
  if (condition) return;
  failure = message;
  in_fiber ? suspend(State::done) : raise_failure();
}

void barrier() { suspend(State::at_barrier); }

void converge(void (*instruction)(void* const*), void* operands) {
  current().instruction = instruction;
  operands_of[threadIdx.x] = operands;
  suspend(State::in_warp);
}

void start_copy(void* target, const void* source, int bytes) {
  expect((reinterpret_cast<uintptr_t>(target) | reinterpret_cast<uintptr_t>(source)) % bytes == 0,
         "an asynchronous copy is misaligned");
  std::memset(target, kPoison, bytes);
  current().copies.push_back({target, source, bytes, current().open_group});
}

void commit_copies() { ++current().open_group; }

void await_copies(int pending) {
  std::vector<Copy>& copies = current().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current().open_group - pending; ++copy) {
    copy->source ? std::memcpy(copy->target, copy->source, copy->bytes)
                 : std::memset(copy->target, 0, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace emulator
