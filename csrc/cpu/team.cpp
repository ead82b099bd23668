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

// Counts one of `expected` arrivals. The last one gets true, and resets the counter.
bool arrive(Team::Counter& counter, int64_t expected) {
  if (counter.value.fetch_add(1, std::memory_order_acq_rel) + 1 != expected) return false;
  counter.value.store(0, std::memory_order_relaxed);
  return true;
}

}  // namespace

// Additions to one counter take turns. So a large team counts as a tree of two levels: neighbouring
// threads form a group, and the last of each group to arrive counts for all of it.
bool Thread::arrives_last() {
  constexpr int kGroupSize = 8;
  if (count_ <= kGroupSize) return arrive(team_.arrived, count_);
  const int64_t groups = std::min<int64_t>(ceil_div(count_, kGroupSize), Team::kMaxGroups);
  const int64_t group = index_ * groups / count_;
  return arrive(team_.arrived_in_group[group], split(count_, groups, group).size()) &&
         arrive(team_.arrived, groups);
}

// OpenMP's barrier makes a system call each time, and a decode step has hundreds of barriers. This
// one spins briefly, then yields, in case the thread that it waits for needs its core.
void Thread::barrier() {
  constexpr int kSpins = 512;
  const unsigned generation = team_.generation.load(std::memory_order_acquire);
  if (arrives_last()) {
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
