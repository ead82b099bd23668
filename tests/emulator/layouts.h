// Which element of a matrix each lane holds, as the emulated instructions have it. A layout that
// was wrong both here and in a kernel would pass every test, so check_layouts.cpp holds these
// against CuTe's. `value` counts a lane's elements through its registers.
#pragma once

namespace emulator {

struct Place {
  int row, column;
};

// mma.m16n8k16: A is (m, k), B is (n, k), and the accumulator is (m, n).
constexpr Place mma_a(int lane, int value) {
  return {lane / 4 + value / 2 % 2 * 8, lane % 4 * 2 + value % 2 + value / 4 * 8};
}
constexpr Place mma_b(int lane, int value) {
  return {lane / 4, lane % 4 * 2 + value % 2 + value / 2 * 8};
}
constexpr Place mma_c(int lane, int value) {
  return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2};
}

// mma.sp.m16n8k32 has mma_a for the values that are kept, and mma_b with 8 values to a lane. This
// is the kept value whose place a lane gives in its 2-bit field `value`, if the selector picks it.
constexpr Place sparse_place(int lane, int value) {
  return {lane / 4 + value / 8 * 8, lane % 2 * 8 + value % 8};
}

// ldmatrix.x4: the row is the lane that gave its address.
constexpr Place ldmatrix(int lane, int value, bool transposed) {
  const int matrix = value / 2 * 8, across = lane / 4, along = lane % 4 * 2 + value % 2;
  return transposed ? Place{matrix + along, across} : Place{matrix + across, along};
}

}  // namespace emulator
