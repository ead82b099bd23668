#include "cpu/team.h"

#include <linux/futex.h>
#include <omp.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <limits>

#include "core/check.h"
#include "cpu/team_size.h"

namespace octavo::cpu {
namespace {

constexpr int64_t kAllTokens = std::numeric_limits<int64_t>::max();

thread_local std::vector<Step>* recorded = nullptr;

double seconds(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` takes no time on these cores.
#endif
}

Usage run_on(int threads, const Step* steps, size_t count, int64_t token_limit) {
  static thread_local Buffer buffer;
  const auto nodes = Nodes::current();
  Team team{token_limit, *nodes, std::vector<Team::Progress>(threads), buffer};
  const double start = seconds();
  double working = 0, delayed = 0;
#pragma omp parallel num_threads(threads) reduction(+ : working, delayed)
  {
    const double cpu_before = seconds(CLOCK_THREAD_CPUTIME_ID);
    Thread thread(team, omp_get_thread_num(), omp_get_num_threads());
    const Nodes::Binding binding(*nodes, omp_get_thread_num(), thread.count());
    for (size_t i = 0; i < count; ++i) {
      if (i) thread.barrier();
      steps[i](thread);
    }
    const double cpu = seconds(CLOCK_THREAD_CPUTIME_ID) - cpu_before;
    working += cpu - thread.spun();
    delayed += seconds() - start - cpu - thread.slept();
  }
  const char* fault = team.fault;
  require(!fault, fault);
  return {seconds() - start, working, delayed};
}

void run(const Step* steps, size_t count, int64_t token_limit, int threads) {
  static thread_local TeamSize size;  // OpenMP gives each calling thread a pool of its own.
  const Usage usage = run_on(size.choose(threads, seconds()), steps, count, token_limit);
  size.observe(usage, seconds());
}

// Counts one of `expected` arrivals. The last one gets true, and resets the counter.
bool arrive(Team::Counter& counter, int64_t expected) {
  if (counter.value.fetch_add(1, std::memory_order_acq_rel) + 1 != expected) return false;
  counter.value.store(0, std::memory_order_relaxed);
  return true;
}

}  // namespace

// Takes half of what is left of a share: its owner from the front, and others from the back.
Thread::Run Thread::take(int owner, int64_t total, int64_t grain) {
  const Range share = split(total, count_, owner);
  const bool own = owner == index_;
  std::atomic<uint64_t>& taken = team_.progress[owner].taken[generation_ % 2];
  for (uint64_t seen = taken.load(std::memory_order_relaxed);;) {
    const Range left{share.begin + static_cast<uint32_t>(seen),
                     share.end - static_cast<uint32_t>(seen >> 32)};
    if (!left.size()) return {left, false};
    const int64_t half =
        own ? round_up(ceil_div(left.size(), 2), grain) : left.size() / 2 / grain * grain;
    const int64_t cut = std::min(left.begin + half, left.end);
    const Range tasks = own ? Range{left.begin, cut} : Range{cut, left.end};
    const uint64_t now = seen + (static_cast<uint64_t>(tasks.size()) << (own ? 0 : 32));
    if (taken.compare_exchange_weak(seen, now, std::memory_order_relaxed)) {
      return {tasks, tasks.end < left.end};
    }
  }
}

char* Thread::shared_buffer(int64_t size) {
  if (size > team_.reserved.load(std::memory_order_acquire)) {  // Seldom: all would queue here.
    const std::lock_guard lock(team_.buffer_lock);
    team_.buffer.reserve(size);
    team_.reserved.store(size, std::memory_order_release);
  }
  return team_.buffer.data();
}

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

// OpenMP's barrier makes a system call each time, and a decode step has hundreds of barriers.
void Thread::barrier() {
  team_.progress[index_].taken[(generation_ + 1) % 2].store(0, std::memory_order_relaxed);
  if (arrives_last()) {
    team_.next_task.store(0, std::memory_order_relaxed);
    team_.generation = generation_ + 1;
    if (team_.sleepers) {
      team_.woken_at = seconds();
      syscall(SYS_futex, &team_.generation, FUTEX_WAKE_PRIVATE, count_);
    }
  } else {
    wait_for_release();
  }
  ++generation_;
}

// Spins, and then sleeps, so that a thread without a core can have this one. Yielding instead would
// hand any other process a whole time slice at each barrier.
void Thread::wait_for_release() {
  constexpr int kUntimedSpins = 32;
  constexpr double kSpinSeconds = 100e-6;
  const auto released = [&] { return team_.generation != generation_; };
  for (int spins = 0; spins < kUntimedSpins; ++spins, relax()) {
    if (released()) return;
  }
  const double start = seconds();
  double now = start;
  for (; !released() && now < start + kSpinSeconds; now = seconds()) relax();
  spun_ += std::min(now - start, kSpinSeconds);
  if (released()) return;

  ++team_.sleepers;
  while (!released())
    syscall(SYS_futex, &team_.generation, FUTEX_WAIT_PRIVATE, generation_, nullptr);
  --team_.sleepers;
  slept_ += std::max(team_.woken_at - now, 0.0);
}

void submit(Step step, int threads) {
  if (recorded) {
    recorded->push_back(std::move(step));
  } else {
    run(&step, 1, kAllTokens, threads);
  }
}

void first_touch(const Tensor& zeros, int threads) {
  Expect("zeros", zeros).vector(DType::u8, kAny);
  const Step touch = [&, page = getpagesize()](Thread& thread) {
    const Range bytes = thread.share(zeros.shape[0]);
    for (int64_t i = bytes.begin; i < bytes.end; i += page) *zeros.at<volatile char>(i) = 0;
  };
  run_on(threads, &touch, 1, kAllTokens);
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
