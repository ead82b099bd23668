#include "cpu/level.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace octavo::cpu {
namespace {

constexpr const char* kNames[] = {"portable", "avx2", "avx512", "avx512_vnni"};

Level best_level() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor that has these two has F16C as well.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Level::portable;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx512) return Level::avx2;
  return __builtin_cpu_supports("avx512vnni") ? Level::avx512_vnni : Level::avx512;
#else
  return Level::portable;
#endif
}

std::atomic<Level> current{best_level()};

}  // namespace

Level current_level() { return current; }

std::string current_level_name() { return kNames[static_cast<int>(current_level())]; }

std::vector<std::string> supported_levels() {
  return {kNames, kNames + static_cast<int>(best_level()) + 1};
}

void set_level(const std::string& name) {
  const auto names = supported_levels();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) {
    std::string message = "this machine has no CPU level '" + name + "'; set OCTAVO_CPU_LEVEL to";
    for (const auto& known : names) message += (known == names[0] ? " " : " or ") + known;
    throw std::invalid_argument(message);
  }
  current = static_cast<Level>(found - names.begin());
}

}  // namespace octavo::cpu
