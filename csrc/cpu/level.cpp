#include "cpu/level.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace octavo::cpu {
namespace {

struct NamedLevel {
  Level level;
  const char* name;
};

// The levels that this machine can run, slowest first. A machine may lack one in the middle of the
// enum, so each has a test of its own.
std::vector<NamedLevel> detect_levels() {
  std::vector<NamedLevel> levels{{Level::portable, "portable"}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor that has these two has F16C as well.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (avx2) levels.push_back({Level::avx2, "avx2"});
  if (avx512) levels.push_back({Level::avx512, "avx512"});
  if (avx512_vnni) levels.push_back({Level::avx512_vnni, "avx512_vnni"});
#endif
  return levels;
}

const std::vector<NamedLevel> supported = detect_levels();
std::atomic<const NamedLevel*> current{&supported.back()};

}  // namespace

Level current_level() { return current.load()->level; }

std::string current_level_name() { return current.load()->name; }

std::vector<std::string> supported_levels() {
  std::vector<std::string> names;
  for (const auto& each : supported) names.push_back(each.name);
  return names;
}

void set_level(const std::string& name) {
  const auto names = supported_levels();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) {
    std::string message = "this machine has no CPU level '" + name + "'; set OCTAVO_CPU_LEVEL to";
    for (const auto& known : names) message += (known == names[0] ? " " : " or ") + known;
    throw std::invalid_argument(message);
  }
  current = &supported[found - names.begin()];
}

}  // namespace octavo::cpu
