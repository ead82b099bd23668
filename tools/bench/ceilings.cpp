// The machine's limits on all its threads. targets.py builds this for the machine, and runs it.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cpu/simd/dot_tile.h"

using namespace octavo::cpu;

template <class Body>
double best_seconds(Body body) {
  double best = 1e9;
  for (int run = 0; run < 7; ++run) {
    const double start = omp_get_wtime();
#pragma omp parallel
    body(omp_get_thread_num(), omp_get_num_threads());
    best = std::min(best, omp_get_wtime() - start);
  }
  return best;
}

// A full tile of sums, with operands that stay in the L1 cache. `add` adds `terms` to each.
template <class TileType, class Add>
void print_peak(const char* name, int terms, Add add) {
  constexpr int kRounds = 5'000'000;
  const double seconds = best_seconds([&](int, int) {
    TileType tile;
    for (int round = 0; round < kRounds; ++round) add(tile);
    for (const auto& row : tile.sums) {
      for (const auto& sum : row) [[maybe_unused]]
        volatile auto kept = sum;
    }
  });
  const double products = 1.0 * kRounds * terms * TileType::kRows * TileType::kVecs * kLanes;
  std::printf("%s: %.0f GOP/s\n", name, 2 * products * omp_get_max_threads() / seconds / 1e9);
}

constexpr int kPanels = kAccumulators / kTileRows / kPanelVecs;

// Values that the compiler knows nothing of.
template <class T>
const T* unknown() {
  alignas(64) static T zeros[256];
  T* pointer = zeros;
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <class Dot>
void print_dot_peak(const char* name) {
  using Input = typename Dot::Input;
  print_peak<DotTile<Dot, kTileRows, kPanels>>(
      name, 8 / sizeof(Input), [](auto& tile) OCTAVO_INLINE {
        const Pairs* weights = unknown<Pairs>();
        tile.template add_words<2>(unknown<Input>(), 8,
                                   [&](int i, int v) { return weights[4 * i + v]; });
      });
}

int main() {
  constexpr size_t kBytes = 512 << 20, kLine = 64;
  auto* data = static_cast<char*>(std::aligned_alloc(2 << 20, kBytes));
  madvise(data, kBytes, MADV_HUGEPAGE);
  std::memset(data, 1, kBytes);
  double fastest = 1e9;
  for (const size_t streams : {1, 2, 4, 8}) {
    const double seconds = best_seconds([&](size_t thread, size_t threads) {
      const size_t length = kBytes / threads / streams;
      const volatile char* own = data + thread * streams * length;
      for (size_t i = 0; i < length; i += kLine) {
        for (size_t s = 0; s < streams; ++s) own[s * length + i];
      }
    });
    fastest = std::min(fastest, seconds);
  }
  std::printf("read: %.1f GB/s\n", kBytes / fastest / 1e9);

  print_peak<Tile<kTileRows, kPanels>>("float32", 1, [](auto& tile) OCTAVO_INLINE {
    const float* x = unknown<float>();
    tile.add(x, 1, [&](int panel, int lane) { return load(x + panel * octavo::kPanel + lane); });
  });
  print_dot_peak<BestDot<8, true>>("int8");
  print_dot_peak<BestDot<4, false>>("int4");
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  print_dot_peak<BFloatDot>("bfloat16");
#endif
}
