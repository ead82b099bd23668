// The NUMA nodes that this process runs on.
//
// Threads, and the panels of each matrix, are dealt to the nodes in order and in proportion to their
// cores. So the thread whose share a panel is runs on the node whose memory holds it.
#pragma once

#include <sched.h>

#include <memory>
#include <optional>
#include <vector>

#include "cpu/range.h"

namespace octavo::cpu {

class Nodes {
 public:
  // The cores of each node. With fewer than two nodes, nothing is placed.
  using Cores = std::vector<std::vector<int>>;

  explicit Nodes(const Cores& cores = {});

  static std::shared_ptr<const Nodes> current();
  static void set(const Cores& cores);

  bool several() const { return masks_.size() > 1; }

  // The part of [0, total) that goes to the same node as `index`.
  Range part_with(int64_t index, int64_t total) const;

  // Keeps one thread of a team to its node's cores, among which the system may still move it. The
  // pool's threads stay there. Thread 0 is the caller's own, and is set free again.
  class Binding {
   public:
    Binding(const Nodes& nodes, int thread, int threads);
    ~Binding();

   private:
    std::optional<cpu_set_t> before_;
  };

 private:
  int node_of(int64_t index, int64_t total) const;
  int64_t start_of(int node, int64_t total) const;

  std::vector<cpu_set_t> masks_;
  std::vector<int64_t> cores_before_{0};  // Each node, and then the end.
};

}  // namespace octavo::cpu
