// Which levels this machine can run, by what its processor and Linux report.
#include "cpu/level.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace octavo::cpu {

// Bits are given by number, since the headers of the oldest systems that build this lack the names.
#if defined(__x86_64__)

bool machine_runs(Level level) {
  __builtin_cpu_init();
  const auto leaf_7 = [](unsigned subleaf) {
    struct {
      unsigned eax, ebx, ecx, edx;
    } r{};
    __get_cpuid_count(7, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
    return r;
  };
  constexpr unsigned kAvxVnni = 1 << 4, kAvx512Bf16 = 1 << 5;  // Of subleaf 1's eax.
  constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25;       // Of subleaf 0's edx.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  const auto has_bfloat = [&] {
    return machine_runs(Level::avx512_vnni) && leaf_7(1).eax & kAvx512Bf16;
  };

  switch (level) {
    // Every processor that has these two has F16C as well.
    case Level::avx2: return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    case Level::avx_vnni: return machine_runs(Level::avx2) && leaf_7(1).eax & kAvxVnni;
    case Level::avx512:
      return machine_runs(Level::avx2) && __builtin_cpu_supports("avx512f") &&
             __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
             __builtin_cpu_supports("avx512vl");
    case Level::avx512_vnni:
      return machine_runs(Level::avx512) && __builtin_cpu_supports("avx512vnni");
    // Intel's cores multiply vectors of bfloat16 no faster than those of float32.
    case Level::avx512_bf16: return has_bfloat() && !__builtin_cpu_is("intel");
    // Linux keeps tile registers only for a process that has asked.
    case Level::amx:
      return has_bfloat() && (leaf_7(0).edx & kAmx) == kAmx &&
             syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
    default: return level == Level::portable;
  }
}

#elif defined(__aarch64__)

// Apple's cores multiply bfloat16 more slowly than float32.
static bool is_apple() {
  constexpr unsigned long kReadsIds = 1 << 11, kApple = 0x61;  // Of AT_HWCAP; an implementer.
  unsigned long id = 0;
  if (getauxval(AT_HWCAP) & kReadsIds) asm volatile("mrs %0, midr_el1" : "=r"(id));
  return (id >> 24 & 0xFF) == kApple;
}

bool machine_runs(Level level) {
  constexpr unsigned long kDot = 1 << 20;                    // Of AT_HWCAP.
  constexpr unsigned long kI8mm = 1 << 13, kBf16 = 1 << 14;  // Of AT_HWCAP2.
  switch (level) {
    case Level::neon_dot: return getauxval(AT_HWCAP) & kDot;
    case Level::neon_i8mm: return machine_runs(Level::neon_dot) && getauxval(AT_HWCAP2) & kI8mm;
    case Level::neon_bf16:
      return machine_runs(Level::neon_i8mm) && getauxval(AT_HWCAP2) & kBf16 && !is_apple();
    default: return level == Level::portable;
  }
}

#else

bool machine_runs(Level level) { return level == Level::portable; }

#endif

}  // namespace octavo::cpu
