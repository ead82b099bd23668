#include "cpu/shared_group.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <climits>
#include <ctime>

#include "core/check.h"

namespace octavo::cpu {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr int64_t kLine = kCacheLine / sizeof(float);  // Threads share no cache line of a slot.
constexpr double kSpinSeconds = 300e-6;
constexpr timespec kNap{0, 100'000'000};

long futex(std::atomic<uint32_t>& word, int operation, uint32_t value, const timespec* timeout) {
  return syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

// Counters wrap around.
bool is_past(uint32_t rounds, uint32_t round) { return static_cast<int32_t>(rounds - round) > 0; }

void check_rows(const Tensor& x) {
  Expect("x", x).dtype(DType::f32).shape({kAny, kAny}).contiguous();
}

}  // namespace

struct SharedGroup::Counter {
  std::atomic<uint32_t> rounds;
  std::atomic<uint32_t> sleepers;  // Threads of other ranks that must be woken when it moves.
};

SharedGroup::SharedGroup(const Tensor& memory, int rank, double timeout)
    : memory_(memory),
      rank_(rank),
      ranks_(memory.shape[0]),
      slots_(memory.shape[1] - 1),
      timeout_(timeout) {
  Expect("memory", memory).dtype(DType::f32).shape({kAny, kAny, kAny}).contiguous();
  require(ranks_ >= 2 && rank >= 0 && rank < ranks_, "the rank must be one of two or more");
  require(memory.shape[1] > 2 && (slots_ & (slots_ - 1)) == 0,
          "the number of slots must be a power of two, from 2 on");
  require(memory.shape[2] > 0 && memory.shape[2] % kLine == 0, "a slot must be whole cache lines");
}

SharedGroup::Counter& SharedGroup::counter(int rank) const { return *memory_.at<Counter>(rank); }

float* SharedGroup::slot(int rank, uint32_t round) const {
  return memory_.at<float>(rank, 1 + round % slots_);
}

// Calls `body(round, start, part)`: the round carries `x` from element `start` on, and `part` of
// the slot is this thread's. The body must `finish` the round.
template <class Body>
void SharedGroup::for_each_round(const Tensor& x, Thread& thread, Body body) {
  const int64_t total = thread.tokens(x.shape[0]) * x.shape[1], room = memory_.shape[2];
  uint32_t round = counter(rank_).rounds.load(std::memory_order_relaxed);
  for (int64_t start = 0; start < total; start += room, ++round) {
    const int64_t size = std::min(room, total - start);
    const Range lines = thread.share(ceil_div(size, kLine));
    body(round, start,
         Range{std::min(lines.begin * kLine, size), std::min(lines.end * kLine, size)});
  }
}

// Tells the other ranks once every thread of this one is done with the round.
void SharedGroup::finish(uint32_t round, Thread& thread) {
  thread.barrier();
  if (!thread.share(1).size() || broken_) return;
  Counter& own = counter(rank_);
  own.rounds = round + 1;
  if (own.sleepers) futex(own.rounds, FUTEX_WAKE, INT_MAX, nullptr);
}

// Ranks in step arrive within microseconds, so this polls at first. Then it sleeps, in case the
// other needs this core.
void SharedGroup::await(int rank, uint32_t round, Thread& thread) {
  Counter& other = counter(rank);
  const auto is_over = [&] { return broken_ || is_past(other.rounds, round); };
  const auto start = std::chrono::steady_clock::now();
  const auto waited = [&] { return Seconds(std::chrono::steady_clock::now() - start).count(); };
  double spun = 0;
  while (!is_over() && spun < kSpinSeconds) spun = waited();
  if (!is_over()) sleep(other, round);
  thread.add_wait(std::min(spun, kSpinSeconds), waited() - spun);
  if (broken_) thread.fail("another rank did not join a collective in time: it is dead or frozen");
}

// The deadline counts naps, not the clock, so that Ctrl-Z is no timeout.
void SharedGroup::sleep(Counter& other, uint32_t round) {
  ++other.sleepers;
  double slept = 0;
  for (uint32_t seen; !broken_ && !is_past(seen = other.rounds, round);) {
    if (futex(other.rounds, FUTEX_WAIT, seen, &kNap) && errno == ETIMEDOUT) {
      slept += kNap.tv_nsec * 1e-9;
    }
    if (slept > timeout_) broken_ = true;
  }
  --other.sleepers;
}

// Afterwards the round's slots hold every rank's data. This rank's slot is free to write: whoever
// finished the round before had read the one before that, and the ring has two slots or more.
void SharedGroup::exchange(const float* own, Range part, uint32_t round, Thread& thread) {
  if (!broken_) std::copy(own + part.begin, own + part.end, slot(rank_, round) + part.begin);
  meet(round, thread);
}

// Finishes a round, and waits until every other rank has.
void SharedGroup::meet(uint32_t round, Thread& thread) {
  finish(round, thread);
  for (int rank = 0; rank < ranks_; ++rank) {
    if (rank != rank_) await(rank, round, thread);
  }
}

Step SharedGroup::all_reduce(const Tensor& x) {
  check_rows(x);
  return [this, x](Thread& thread) {
    for_each_round(x, thread, [&](uint32_t round, int64_t start, Range part) {
      float* sum = x.at<float>() + start;
      exchange(sum, part, round, thread);
      for (int rank = 1; rank < ranks_; ++rank) {
        const float *earlier = rank == 1 ? slot(0, round) : sum, *next = slot(rank, round);
#pragma omp simd
        for (int64_t i = part.begin; i < part.end; ++i) sum[i] = earlier[i] + next[i];
      }
    });
  };
}

Step SharedGroup::all_gather(const Tensor& out, const Tensor& x) {
  check_rows(x);
  Expect("out", out).dtype(DType::f32).shape({ranks_, x.shape[0], x.shape[1]}).contiguous();
  return [this, out, x](Thread& thread) {
    for_each_round(x, thread, [&](uint32_t round, int64_t start, Range part) {
      exchange(x.at<float>() + start, part, round, thread);
      for (int rank = 0; rank < ranks_; ++rank) {
        float* piece = out.at<float>(rank) + start;
        std::copy_n(slot(rank, round) + part.begin, part.size(), piece + part.begin);
      }
    });
  };
}

// A slot is divided into a lane for each rank.
Step SharedGroup::all_to_all(const Tensor& out, const Tensor& x) {
  Expect("x", x).dtype(DType::f32).shape({ranks_, kAny}).contiguous();
  Expect("out", out).like(x).contiguous();
  const int64_t lane = memory_.shape[2] / ranks_ / kLine * kLine;
  require(lane > 0, "a slot must have a cache line for each rank");
  return [this, out, x, lane](Thread& thread) {
    uint32_t round = counter(rank_).rounds.load(std::memory_order_relaxed);
    for (int64_t start = 0; start < x.shape[1]; start += lane, ++round) {
      const int64_t size = std::min(lane, x.shape[1] - start);
      const Range ranks = thread.share(ranks_);
      for (int64_t rank = ranks.begin; rank < ranks.end && !broken_; ++rank) {
        std::copy_n(x.at<float>(rank, start), size, slot(rank_, round) + rank * lane);
      }
      meet(round, thread);
      for (int64_t rank = ranks.begin; rank < ranks.end; ++rank) {
        std::copy_n(slot(rank, round) + rank_ * lane, size, out.at<float>(rank, start));
      }
    }
  };
}

Step SharedGroup::send(const Tensor& x) {
  check_rows(x);
  require(ranks_ == 2 && rank_ == 0, "only the first rank of a pair sends");
  return [this, x](Thread& thread) {
    for_each_round(x, thread, [&](uint32_t round, int64_t start, Range part) {
      await(1, round - slots_, thread);
      const float* own = x.at<float>() + start;
      if (!broken_) std::copy_n(own + part.begin, part.size(), slot(0, round) + part.begin);
      finish(round, thread);
    });
  };
}

Step SharedGroup::receive(const Tensor& x) {
  check_rows(x);
  require(ranks_ == 2 && rank_ == 1, "only the second rank of a pair receives");
  return [this, x](Thread& thread) {
    for_each_round(x, thread, [&](uint32_t round, int64_t start, Range part) {
      await(0, round, thread);
      std::copy_n(slot(0, round) + part.begin, part.size(), x.at<float>() + start + part.begin);
      finish(round, thread);
    });
  };
}

}  // namespace octavo::cpu
