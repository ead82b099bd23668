#include "cpu/level.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "core/block_types.h"

namespace octavo::cpu {
namespace {

using L = Level;

// Without dot products of its own, a level widens bfloat16 weights like any other floats.
template <L level, L base, L integers = level, L bfloats = base>
constexpr LevelInfo describe(const char* name) {
  LevelInfo info{level, name, base, float_product<base>, integer_product<integers>, nullptr};
  if constexpr (bfloats != base) info.bfloats = bfloat_product<bfloats>;
  return info;
}

// The levels of this build, slowest first.
constexpr LevelInfo kBuilt[] = {
    describe<L::portable, L::portable>("portable"),
#if defined(__x86_64__)
    describe<L::avx2, L::avx2>("avx2"),
#if defined(OCTAVO_NEW_LEVELS)
    describe<L::avx_vnni, L::avx2>("avx_vnni"),
#endif
    describe<L::avx512, L::avx512>("avx512"),
    describe<L::avx512_vnni, L::avx512>("avx512_vnni"),
#if defined(OCTAVO_NEW_LEVELS)
    describe<L::avx512_bf16, L::avx512, L::avx512_vnni, L::avx512_bf16>("avx512_bf16"),
    describe<L::amx, L::avx512, L::amx, L::amx>("amx"),
#endif
#elif defined(__aarch64__) && defined(OCTAVO_NEW_LEVELS)
    describe<L::neon_dot, L::portable>("neon_dot"),
    describe<L::neon_i8mm, L::portable>("neon_i8mm"),
    describe<L::neon_bf16, L::portable, L::neon_i8mm, L::neon_bf16>("neon_bf16"),
#endif
};

std::vector<LevelInfo> detect_levels() {
  std::vector<LevelInfo> levels;
  for (const LevelInfo& each : kBuilt) {
    if (machine_runs(each.level)) levels.push_back(each);
  }
  return levels;
}

const std::vector<LevelInfo> supported = detect_levels();
std::atomic<const LevelInfo*> current{&supported.back()};

}  // namespace

Product LevelInfo::product(const Linear& op) const {
  if (is_integer(op.encoding) || rounds_for_blocks(op.encoding)) return integers(op);
  return bfloats && op.encoding == Encoding::bfloat ? bfloats(op) : floats(op);
}

const LevelInfo& current_level() { return *current; }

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
