// Holds the emulator's fragment layouts against CuTe's. Exits with the number that differ.
#include <cstdio>
#include <cute/tensor.hpp>

#include "layouts.h"

namespace {

using namespace cute;
int failures = 0;

void report(const char* name, bool same) {
  std::printf("%s: %s\n", name, same ? "same" : "DIFFERENT");
  failures += !same;
}

// CuTe maps (lane, value) to a column-major index into a matrix of `rows` rows.
template <class Layout>
void compare(const char* name, Layout layout, int rows, emulator::Place (*ours)(int, int)) {
  bool same = true;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < size<1>(layout); ++value) {
      same &= layout(lane, value) == ours(lane, value).row + rows * ours(lane, value).column;
    }
  }
  report(name, same);
}

template <class Atom>
void compare_mma() {
  compare("mma A", typename MMA_Traits<Atom>::ALayout{}, 16, emulator::mma_a);
  compare("mma B", typename MMA_Traits<Atom>::BLayout{}, 8, emulator::mma_b);
  compare("mma C", typename MMA_Traits<Atom>::CLayout{}, 16, emulator::mma_c);
}

// CuTe numbers the bits that move, on the side of the rows and on the side of the registers.
template <class Atom>
void compare_ldmatrix(const char* name, bool transposed) {
  const typename Copy_Traits<Atom>::SrcLayout source;
  const typename Copy_Traits<Atom>::DstLayout target;
  bool same = true;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const emulator::Place from = emulator::ldmatrix(lane, value, transposed);
      same &= target(lane, 16 * value) == source(from.row, 16 * from.column);
    }
  }
  report(name, same);
}

}  // namespace

int main() {
  compare_mma<SM80_16x8x16_F32F16F16F32_TN>();
  compare_mma<SM80_16x8x16_F32BF16BF16F32_TN>();
  compare_ldmatrix<SM75_U32x4_LDSM_N>("ldmatrix", false);
  compare_ldmatrix<SM75_U16x8_LDSM_T>("ldmatrix.trans", true);
  return failures;
}
