#include "cpu/team.h"

#include <omp.h>

#include <limits>
#include <thread>

#include "core/check.h"

namespace octavo::cpu {
namespace {

thread_local std::vector<Step>* recorded = nullptr;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void run(const Step* steps, size_t count, int64_t token_limit, int threads) {
  Team team{token_limit};
#pragma omp parallel num_threads(threads)
  {
    Thread thread(team, omp_get_thread_num(), omp_get_num_threads());
    for (size_t i = 0; i < count; ++i) {
      if (i) thread.barrier();
      steps[i](thread);
    }
  }
  const char* fault = team.fault;
  require(!fault, fault);
}

}  // namespace

// OpenMP's barrier makes a system call each time, and a decode step has hundreds of barriers. This
// one spins briefly, then yields, in case the thread that it waits for needs its core.
void Thread::barrier() {
  constexpr int kSpins = 512;
  const unsigned generation = team_.generation.load(std::memory_order_acquire);
  if (team_.arrived.fetch_add(1, std::memory_order_acq_rel) + 1 == count_) {
    team_.arrived.store(0, std::memory_order_relaxed);
    team_.next_task.store(0, std::memory_order_relaxed);
    team_.generation.store(generation + 1, std::memory_order_release);
    return;
  }
  for (int64_t spins = 0; team_.generation.load(std::memory_order_acquire) == generation; ++spins) {
    spins < kSpins ? relax() : std::this_thread::yield();
  }
}

void submit(Step step, int threads) {
  if (recorded) {
    recorded->push_back(std::move(step));
  } else {
    run(&step, 1, std::numeric_limits<int64_t>::max(), threads);
  }
}

void Recording::start() {
  require(!recorded, "this thread is recording already");
  recorded = &steps_;
}

void Recording::stop() {
  if (recorded == &steps_) recorded = nullptr;
}

void Recording::replay(int64_t tokens, int threads) const {
  require(tokens >= 0, "the number of tokens must be zero or more");
  run(steps_.data(), steps_.size(), tokens, threads);
}

}  // namespace octavo::cpu
