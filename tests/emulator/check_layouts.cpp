// Holds the emulator's fragment layouts against CuTe's. Exits with the number that differ.
#include <cutlass/layout/matrix.h>
#include <cutlass/util/host_reorder.h>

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

// CuTe has no mma.sp, but a warp of sparse wgmma holds A and its places in the same way. It counts
// the columns before pruning, and a bit of the places for each.
template <class Layout>
void compare_sparse(const char* name, Layout layout, emulator::Place (*ours)(int, int)) {
  bool same = true;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; 2 * value < size<1>(layout); ++value) {
      same &= layout(lane, 2 * value) == ours(lane, value).row + 64 * 2 * ours(lane, value).column;
    }
  }
  report(name, same);
}

// CUTLASS's own mma.sp kernels load a lane's places as one word from what reorder_meta writes, and
// select the second pair of lanes for the second 16 rows.
void compare_reordered_places() {
  uint16_t plain[32][2], words[32][2];
  for (int i = 0; i < 64; ++i) plain[i / 2][i % 2] = i;
  using Interleaved = cutlass::layout::ColumnMajorInterleaved<2>;
  cutlass::reorder_meta(cutlass::TensorRef<uint16_t, Interleaved>(words[0], Interleaved(64)),
                        cutlass::TensorRef<uint16_t, cutlass::layout::RowMajor>(plain[0], 2),
                        {32, 1, 2});
  bool same = true;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 16; ++value) {
      const emulator::Place kept = emulator::sparse_place(lane, value);
      same &= words[lane][value / 8] == plain[lane % 4 / 2 * 16 + kept.row][kept.column / 8];
    }
  }
  report("mma.sp places, by reorder_meta", same);
}

}  // namespace

int main() {
  compare_mma<SM80_16x8x16_F32F16F16F32_TN>();
  compare_mma<SM80_16x8x16_F32BF16BF16F32_TN>();
  compare_ldmatrix<SM75_U32x4_LDSM_N>("ldmatrix", false);
  compare_ldmatrix<SM75_U16x8_LDSM_T>("ldmatrix.trans", true);
  using Sparse =
      MMA_Traits<SM90::GMMA::SPARSE::GMMA_64x8x32_F32F16F16_RS<GMMA::Major::K, GMMA::Major::K>>;
  compare_sparse("mma.sp A", Sparse::ALayout{}, emulator::mma_a);
  compare_sparse("mma.sp places", Sparse::ELayout{}, emulator::sparse_place);
  compare_reordered_places();
  return failures;
}
