// Collectives between the ranks of one machine, through memory that all of them have mapped.
//
// Each rank has a ring of slots that only it writes, and a counter of the rounds that it has done.
// A tensor passes in rounds of one slot each, so any size fits, and what is in passage stays in the
// cache. Every collective is a `Step`, so a recorded forward pass remains one parallel region.
#pragma once

#include <atomic>

#include "core/tensor.h"
#include "cpu/team.h"

namespace octavo::cpu {

// One rank's view of its group. It must outlive its steps, and does not own the memory.
//
// Tensors are contiguous float32, with a row for each token. All ranks must run the same
// collectives in the same order. A group either runs collectives, or sends and receives.
class SharedGroup {
 public:
  // `memory` is zeroed float32 of [ranks, 1 + slots, floats in a slot]: a rank's counter comes
  // before its slots. A rank that has waited `timeout` seconds fails that step and all later ones.
  SharedGroup(const Tensor& memory, int rank, double timeout);

  // Replaces `x` with its sum over the ranks, added in their order.
  Step all_reduce(const Tensor& x);
  // Fills `out`, which is [ranks, *x.shape], with every rank's `x`.
  Step all_gather(const Tensor& out, const Tensor& x);
  // Both are [ranks, floats]. Row r of `x` goes to rank r, and row r of `out` comes from it.
  Step all_to_all(const Tensor& out, const Tensor& x);
  // From rank 0 of a pair to rank 1. The sender waits only while its ring is full.
  Step send(const Tensor& x);
  Step receive(const Tensor& x);

 private:
  struct Counter;

  Counter& counter(int rank) const;
  float* slot(int rank, uint32_t round) const;
  template <class Body>
  void for_each_round(const Tensor& x, Thread& thread, Body body);
  void exchange(const float* own, Range part, uint32_t round, Thread& thread);
  void meet(uint32_t round, Thread& thread);
  void finish(uint32_t round, Thread& thread);
  void await(int rank, uint32_t round, Thread& thread);
  void sleep(Counter& other, uint32_t round);

  Tensor memory_;
  int rank_, ranks_;
  uint32_t slots_;
  double timeout_;
  std::atomic<bool> broken_{false};
};

}  // namespace octavo::cpu
