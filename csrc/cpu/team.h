// The team of threads that runs CPU kernels, and recordings of kernels for it to replay.
//
// A kernel is a body that every thread of a team runs on the caller's buffers. It opens no parallel
// region of its own, so a recorded forward pass replays as one region with barriers between ops.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <vector>

#include "core/tensor.h"
#include "cpu/buffer.h"
#include "cpu/level.h"
#include "cpu/numa.h"
#include "cpu/range.h"

namespace octavo::cpu {

// What the threads of one parallel region share. Each busy counter has a cache line to itself.
struct Team {
  struct alignas(kCacheLine) Counter {
    std::atomic<int> value{0};
  };
  // How many tasks have left a thread's share: from its front, and in the high half from its back.
  // Barriers alternate between the two, so that one can be cleared while the other is in use.
  struct alignas(kCacheLine) Progress {
    std::atomic<uint64_t> taken[2] = {};
  };
  static constexpr int kMaxGroups = 16;

  int64_t token_limit;
  const Nodes& nodes;
  std::vector<Progress> progress;
  Buffer& buffer;
  alignas(kCacheLine) std::atomic<int64_t> reserved{0};  // Of the buffer, in this region.
  std::mutex buffer_lock{};
  std::atomic<const char*> fault{nullptr};
  alignas(kCacheLine) std::atomic<int64_t> next_task{0};
  alignas(kCacheLine) std::atomic<unsigned> generation{0};
  std::atomic<int> sleepers{0};
  std::atomic<double> woken_at{0};
  Counter arrived{};  // At the barrier: threads, or in a large team their groups.
  Counter arrived_in_group[kMaxGroups]{};
};

// One thread of a team, as a kernel sees it.
class Thread {
 public:
  Thread(Team& team, int index, int count) : team_(team), index_(index), count_(count) {}

  const LevelInfo* level = nullptr;  // That of the op that is running.

  int count() const { return count_; }
  const Nodes& nodes() const { return team_.nodes; }

  // How many of a tensor's rows hold tokens: a replay may use fewer than were recorded.
  int64_t tokens(int64_t rows) const { return std::min(rows, team_.token_limit); }

  // This thread's part of `total` equal tasks.
  Range share(int64_t total) const { return split(total, count_, index_); }

  // For unequal tasks: the number of the next one that no thread has taken since the last barrier.
  int64_t claim() { return team_.next_task.fetch_add(1, std::memory_order_relaxed); }

  // For equal tasks on unequal cores. Calls body(tasks, more) for runs of this thread's share, with
  // `more` if the next run is likely to follow on, and then for the ends of its slower neighbours'.
  // Runs are whole grains where they can be. A kernel may call it once between two barriers.
  template <class Body>
  void balance(int64_t total, int64_t grain, Body body) {
    constexpr int kNeighbours = 4;
    if (count_ == 1 || total <= grain * count_) return body(share(total), false);
    for (int step = 0; step < std::min(count_, kNeighbours + 1); ++step) {
      const int owner = (index_ + step) % count_;
      for (Run run; (run = take(owner, total, grain)).tasks.size();) body(run.tasks, run.more);
    }
  }

  // Memory that all the team's threads see. They must ask for one size between two barriers.
  char* shared_buffer(int64_t size);

  // Reports bad data. The caller of the op gets `message` as an exception once the team is done.
  void fail(const char* message) { team_.fault.store(message, std::memory_order_relaxed); }

  // Waits until every thread of the team has called it.
  void barrier();

  // The seconds that this thread has waited at barriers, on its core and off it.
  double spun() const { return spun_; }
  double slept() const { return slept_; }
  // Adds a wait for another process, which is neither work nor the lack of a core.
  void add_wait(double spun, double slept) { spun_ += spun, slept_ += slept; }

 private:
  struct Run {
    Range tasks;
    bool more;
  };

  Run take(int owner, int64_t total, int64_t grain);
  bool arrives_last();
  void wait_for_release();

  Team& team_;
  int index_, count_;
  unsigned generation_ = 0;
  double spun_ = 0, slept_ = 0;
};

using Step = std::function<void(Thread&)>;

// Runs a step on up to `threads` of torch's pool, or appends it to the recording that this thread
// has started.
void submit(Step step, int threads);

// Makes a new tensor of zeros resident, each part on the NUMA node whose threads will read it.
void first_touch(const Tensor& zeros, int threads);

// The CPU's counterpart of a CUDA graph. Like one, it does not own the tensors that it refers to.
class Recording {
 public:
  ~Recording() { stop(); }

  void start();
  void stop();
  void replay(int64_t tokens, int threads) const;

 private:
  std::vector<Step> steps_;
};

}  // namespace octavo::cpu
