// Takes the place of csrc/gpu/device/ptx.h: what each instruction does, in plain C++.
#pragma once

#include <algorithm>

#include "gpu/device/numeric.h"
#include "layouts.h"

namespace emulator {

inline char* shared_pointer(uint32_t address) {
  return shared_memory + static_cast<int32_t>(address);
}

// Eight lanes' 16-byte accesses take one pass if they fall in different banks.
inline void count_conflicts(const uint32_t (&addresses)[8]) {
  int uses[8] = {};
  for (const uint32_t address : addresses) ++uses[address / 16 % 8];
  bank_conflicts += *std::max_element(uses, uses + 8) - 1;
}

template <bool transposed>
struct LoadMatrices {
  uint32_t row;
  uint16_t values[8];

  static void run(LoadMatrices* const* lanes) {
    expect(warp_width == 32, "ldmatrix needs a warp of 32");
    uint32_t rows[4][8];
    for (int l = 0; l < 32; ++l) {
      expect(lanes[l]->row % 16 == 0, "an ldmatrix row is misaligned");
      rows[l / 8][l % 8] = lanes[l]->row;
#pragma GCC unroll 8
      for (int v = 0; v < 8; ++v) {
        const Place from = ldmatrix(l, v, transposed);
        std::memcpy(&lanes[l]->values[v], shared_pointer(lanes[from.row]->row) + 2 * from.column,
                    2);
      }
    }
    for (const auto& matrix : rows) count_conflicts(matrix);
  }

  [[gnu::noinline]] static void into(uint32_t (&m)[4], uint32_t row) {
    LoadMatrices operands{row, {}};
    warp_wide<LoadMatrices, run>(operands);
    std::memcpy(m, operands.values, sizeof m);
  }
};

template <class T>
struct Mma {
  float* d;
  T a[8], b[4];

  static void run(Mma* const* lanes) {
    expect(warp_width == 32, "mma needs a warp of 32");
    using Row = float __attribute__((vector_size(32)));
    float a[16][16];
    Row b[16], product[16];
    for (int l = 0; l < 32; ++l) {
#pragma GCC unroll 8
      for (int v = 0; v < 8; ++v) a[mma_a(l, v).row][mma_a(l, v).column] = widen(lanes[l]->a[v]);
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v) b[mma_b(l, v).column][mma_b(l, v).row] = widen(lanes[l]->b[v]);
    }
    for (int m = 0; m < 16; ++m) {
      Row sum{};
      for (int k = 0; k < 16; ++k) sum += a[m][k] * b[k];
      product[m] = settings.faulty_mma && m == 1 ? -sum : sum;
    }
    for (int l = 0; l < 32; ++l) {
#pragma GCC unroll 4
      for (int v = 0; v < 4; ++v) lanes[l]->d[v] += product[mma_c(l, v).row][mma_c(l, v).column];
    }
  }
};

template <class T, int selector>
struct SparseMma {
  float* d;
  T a[8], b[8];
  uint32_t places;

  static void run(SparseMma* const* lanes) {
    expect(warp_width == 32, "mma.sp needs a warp of 32");
    using Row = float __attribute__((vector_size(32)));
    Row b[32], product[16] = {};
    int columns[16][16];
    for (int l = 0; l < 32; ++l) {
      for (int v = 0; v < 8; ++v) b[mma_b(l, v).column][mma_b(l, v).row] = widen(lanes[l]->b[v]);
      for (int v = 0; v < 16 && l % 4 / 2 == selector; ++v) {
        const Place kept = sparse_place(l, v);
        int* column = &columns[kept.row][kept.column];
        *column = kept.column / 2 * 4 + (lanes[l]->places >> 2 * v & 3);
        expect(v % 2 == 0 || column[-1] < *column, "the places of mma.sp must ascend");
      }
    }
    for (int l = 0; l < 32; ++l) {
      for (int v = 0; v < 8; ++v) {
        const Place kept = mma_a(l, v);
        product[kept.row] += widen(lanes[l]->a[v]) * b[columns[kept.row][kept.column]];
      }
    }
    for (int l = 0; l < 32; ++l) {
      for (int v = 0; v < 4; ++v) lanes[l]->d[v] += product[mma_c(l, v).row][mma_c(l, v).column];
    }
  }
};

}  // namespace emulator

namespace octavo::gpu {

constexpr bool kHasMma = true;

inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(static_cast<const char*>(pointer) - emulator::shared_memory);
}

template <class T>
T* settled(T* pointer) {
  return pointer;
}

inline void* shared_pointer(uint32_t address) { return emulator::shared_pointer(address); }

inline int fresh_lane() { return threadIdx.x % 32; }

inline void copy_async(uint32_t target, const void* source, bool wanted = true) {
  emulator::start_copy(emulator::shared_pointer(target), wanted ? source : nullptr, 16);
}
inline void copy_8_async(uint32_t target, const void* source, bool wanted) {
  emulator::start_copy(emulator::shared_pointer(target), wanted ? source : nullptr, 8);
}
inline void commit_copies() { emulator::commit_copies(); }
template <int pending>
void await_copies() {
  emulator::await_copies(pending);
}

inline void load_matrices(uint32_t (&m)[4], uint32_t row) {
  emulator::LoadMatrices<false>::into(m, row);
}
inline void load_matrices_transposed(uint32_t (&m)[4], uint32_t row) {
  emulator::LoadMatrices<true>::into(m, row);
}

template <class T>
uint32_t narrow_pair(float first, float second) {
  return narrow<T>(first).bits | uint32_t{narrow<T>(second).bits} << 16;
}

template <class T>
[[gnu::noinline]] void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::Mma<T> operands;
  const uint32_t b[] = {b0, b1};
  operands.d = d;
  std::memcpy(operands.a, a, sizeof a);
  std::memcpy(operands.b, b, sizeof b);
  emulator::warp_wide<emulator::Mma<T>, emulator::Mma<T>::run>(operands);
}

template <class T, int selector>
[[gnu::noinline]] void sparse_mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[4],
                                  uint32_t places) {
  using Instruction = emulator::SparseMma<T, selector>;
  Instruction operands{d, {}, {}, places};
  std::memcpy(operands.a, a, sizeof a);
  std::memcpy(operands.b, b, sizeof b);
  emulator::warp_wide<Instruction, Instruction::run>(operands);
}

template <class T>
[[gnu::noinline]] uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto of = [&](uint32_t pair) { return widen(T{static_cast<uint16_t>(pair >> shift)}); };
    return fmaf(of(a), of(b), of(c));
  };
  return narrow_pair<T>(half(0), half(16));
}

inline uint32_t and_xor(uint32_t a, uint32_t b, uint32_t c) { return (a & b) ^ c; }

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (choice >> 4 * i & 7) & 0xFF) << 8 * i;
  return picked;
}

}  // namespace octavo::gpu
