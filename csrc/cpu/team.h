// The team of threads that runs CPU kernels, and recordings of kernels for it to replay.
//
// A kernel is a body that every thread of a team runs on the caller's buffers. It opens no parallel
// region of its own, so a recorded forward pass replays as one region with barriers between ops.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace octavo::cpu {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Part `index` of [0, total) cut into `parts` near-equal parts.
constexpr Range split(int64_t total, int64_t parts, int64_t index) {
  return {ceil_div(total * index, parts), ceil_div(total * (index + 1), parts)};
}

// What the threads of one parallel region share. Each busy counter has a cache line to itself.
struct Team {
  struct alignas(64) Counter {
    std::atomic<int> value{0};
  };
  static constexpr int kMaxGroups = 16;

  int64_t token_limit;
  std::atomic<const char*> fault{nullptr};
  alignas(64) std::atomic<int64_t> next_task{0};
  alignas(64) std::atomic<unsigned> generation{0};
  Counter arrived{};  // At the barrier: threads, or in a large team their groups.
  Counter arrived_in_group[kMaxGroups]{};
};

// One thread of a team, as a kernel sees it.
class Thread {
 public:
  Thread(Team& team, int index, int count) : team_(team), index_(index), count_(count) {}

  int count() const { return count_; }

  // How many of a tensor's rows hold tokens: a replay may use fewer than were recorded.
  int64_t tokens(int64_t rows) const { return std::min(rows, team_.token_limit); }

  // This thread's part of `total` equal tasks.
  Range share(int64_t total) const { return split(total, count_, index_); }

  // For unequal tasks: the number of the next one that no thread has taken since the last barrier.
  int64_t claim() { return team_.next_task.fetch_add(1, std::memory_order_relaxed); }

  // Reports bad data. The caller of the op gets `message` as an exception once the team is done.
  void fail(const char* message) { team_.fault.store(message, std::memory_order_relaxed); }

  // Waits until every thread of the team has called it.
  void barrier();

 private:
  bool arrives_last();

  Team& team_;
  int index_, count_;
};

using Step = std::function<void(Thread&)>;

// Runs a step on torch's thread pool, or appends it to the recording that this thread has started.
void submit(Step step, int threads);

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
