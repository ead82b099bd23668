// The machine's limits, against which docs/guide/performance.md states its figures:
//   g++ -O2 -march=native -fopenmp tools/bench/ceilings.cpp -o ceilings && ./ceilings
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#if defined(__AVX512F__)
using Vec = float __attribute__((vector_size(64)));
#else
using Vec = float __attribute__((vector_size(32)));
#endif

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

int main() {
  constexpr size_t kBytes = 512 << 20, kLine = 64;
  auto* data = static_cast<char*>(std::aligned_alloc(2 << 20, kBytes));
  madvise(data, kBytes, MADV_HUGEPAGE);
  std::memset(data, 1, kBytes);
  for (const size_t streams : {1, 2, 4, 8}) {
    const double seconds = best_seconds([&](size_t thread, size_t threads) {
      const size_t length = kBytes / threads / streams;
      const volatile char* own = data + thread * streams * length;
      for (size_t i = 0; i < length; i += kLine) {
        for (size_t s = 0; s < streams; ++s) own[s * length + i];
      }
    });
    std::printf("read, %zu streams a thread: %.1f GB/s\n", streams, kBytes / seconds / 1e9);
  }

  constexpr int kChains = 12, kRounds = 10'000'000;
  const double seconds = best_seconds([](int thread, int) {
    Vec sums[kChains] = {}, x = Vec{} + 0.5f / (thread + 1);
    for (int i = 0; i < kChains; ++i) sums[i] += static_cast<float>(i);
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Vec& sum : sums) sum = sum * x + x;
    }
    for (const Vec& sum : sums) [[maybe_unused]]
      volatile Vec kept = sum;
  });
  const double operations = 2.0 * kChains * kRounds * sizeof(Vec) / 4 * omp_get_max_threads();
  std::printf("float32: %.0f GFLOP/s\n", operations / seconds / 1e9);
}
