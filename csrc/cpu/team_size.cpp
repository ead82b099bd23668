#include "cpu/team_size.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace octavo::cpu {
namespace {

constexpr double kWindow = 0.1;  // Many of the system's time slices.
// In a shorter region, waking the threads would pass for a lack of cores.
constexpr double kShortestRegion = 0.5e-3;
constexpr double kForgetAfter = 1;  // Of idleness.
constexpr double kShortestPause = 0.4, kLongestPause = 1.6;
// The system may start two threads on one core, and part them a little later.
constexpr double kLeastGain = 1.1;
constexpr double kNoise = 0.1;  // Cores.

}  // namespace

int TeamSize::choose(int limit, double now) {
  if (limit != limit_ || now - last_end_ > kForgetAfter) {
    *this = {};
    size_ = limit_ = limit;
  }
  return size_;
}

void TeamSize::observe(Usage usage, double now) {
  last_end_ = now;
  if (usage.wall < kShortestRegion) return;
  window_.wall += usage.wall, window_.working += usage.working, window_.delayed += usage.delayed;
  if (window_.wall < kWindow) return;

  const auto [wall, working, delayed] = std::exchange(window_, {});
  const double cores_at_work = working / wall;
  if (before_trial_) return end_trial(cores_at_work, now);
  if (now < next_trial_) return;
  const int fewer = std::max<int>(size_ - std::ceil(delayed / wall - kNoise), 1);
  const int next = fewer < size_ && fewer > kLeastGain * cores_at_work ? fewer : limit_;
  if (next != size_) before_trial_ = {std::exchange(size_, next), cores_at_work};
}

void TeamSize::end_trial(double cores_at_work, double now) {
  const Outcome before = *std::exchange(before_trial_, std::nullopt);
  const bool failed = cores_at_work < before.cores_at_work;
  if (failed) size_ = before.size;
  pause_ = failed ? std::clamp(2 * pause_, kShortestPause, kLongestPause) : 0;
  next_trial_ = now + pause_;
}

}  // namespace octavo::cpu
