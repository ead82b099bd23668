#include "cpu/numa.h"

#include "core/check.h"

namespace octavo::cpu {
namespace {

std::shared_ptr<const Nodes> nodes_in_use = std::make_shared<Nodes>();

}  // namespace

Nodes::Nodes(const Cores& cores) {
  for (const auto& node : cores) {
    require(!node.empty(), "a NUMA node must have a core");
    cpu_set_t& mask = masks_.emplace_back();
    CPU_ZERO(&mask);
    for (const int core : node) CPU_SET(core, &mask);
    cores_before_.push_back(cores_before_.back() + node.size());
  }
}

std::shared_ptr<const Nodes> Nodes::current() { return std::atomic_load(&nodes_in_use); }

void Nodes::set(const Cores& cores) {
  std::atomic_store(&nodes_in_use, std::make_shared<const Nodes>(cores));
}

int64_t Nodes::start_of(int node, int64_t total) const {
  return ceil_div(total * cores_before_[node], cores_before_.back());
}

int Nodes::node_of(int64_t index, int64_t total) const {
  int node = 0;
  while (start_of(node + 1, total) <= index) ++node;
  return node;
}

Range Nodes::part_with(int64_t index, int64_t total) const {
  if (!several()) return {0, total};
  const int node = node_of(index, total);
  return {start_of(node, total), start_of(node + 1, total)};
}

// A refusal by the system is ignored: the thread then runs anywhere, which is only slower.
Nodes::Binding::Binding(const Nodes& nodes, int thread, int threads) {
  if (!nodes.several() || threads == 1) return;
  const cpu_set_t& wanted = nodes.masks_[nodes.node_of(thread, threads)];
  static thread_local cpu_set_t bound;
  if (thread == 0) {
    cpu_set_t mask;
    if (sched_getaffinity(0, sizeof mask, &mask) != 0) return;
    before_ = mask;
  } else if (CPU_EQUAL(&bound, &wanted)) {
    return;
  }
  sched_setaffinity(0, sizeof wanted, &wanted);
  bound = wanted;
}

Nodes::Binding::~Binding() {
  if (before_) sched_setaffinity(0, sizeof *before_, &*before_);
}

}  // namespace octavo::cpu
