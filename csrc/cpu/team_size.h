// How many threads to use while other work takes some of the cores.
//
// A thread that loses its core holds up its whole team at the next barrier, so a team with more
// threads than free cores is slower than a smaller one. No result depends on a team's size, so
// sizes are simply tried: fewer threads when some were kept from running, and all of them again
// from time to time. A trial's size stays if it kept more cores at work.
#pragma once

#include <optional>

namespace octavo::cpu {

// Where a team's time went, in seconds. The last two are summed over its threads.
struct Usage {
  double wall = 0;
  double working = 0;  // On a core, and not waiting at a barrier.
  double delayed = 0;  // Ready to run, with no core.
};

class TeamSize {
 public:
  // The size for a parallel region that starts at `now`, in seconds.
  int choose(int limit, double now);
  // Takes note of the region that has just ended.
  void observe(Usage usage, double now);

 private:
  struct Outcome {
    int size;
    double cores_at_work;
  };

  void end_trial(double cores_at_work, double now);

  int limit_ = 0, size_ = 0;
  Usage window_;
  std::optional<Outcome> before_trial_;
  double last_end_ = 0, next_trial_ = 0, pause_ = 0;
};

}  // namespace octavo::cpu
