// Where the values of a quantised weight lie, and their way into float32.
//
// The weight is the A operand of mma: that is the one which may be sparse, and a token then costs
// an eighth of an instruction, not a sixteenth. A slab is [2 units][32 lanes][words], so a lane
// gets its share of a unit in one load. With g = lane / 4 and c = 2 * (lane % 4), of each square of
// 16 x 16 stored values a lane has four pairs, which become its four registers:
//
//   pair 0: row 2g,     columns c and c + 1        pair 2: row 2g,     columns c + 8 and c + 9
//   pair 1: row 2g + 1, columns c and c + 1        pair 3: row 2g + 1, columns c + 8 and c + 9
//
// So mma's rows g and g + 8 are neighbours in the weight: a gate and its up row meet in one lane.
// A pair's codes lie 16 bits apart, and the pairs fill each word from its lowest bits.
//
// A sparse unit is one square, of the values that are kept. After the units comes a word for each
// lane, as mma.sp takes it: lane 4g + q has the places, 2 bits each, of the values kept from
// columns 16q to 16q + 15, with row 2g in its lower half and row 2g + 1 in its upper.
#pragma once

#include "core/gemm_ops.h"
#include "gpu/device/kernel.h"

namespace octavo::gpu {

template <Codes C>
using CodesTag = std::integral_constant<Codes, C>;

// Calls body(CodesTag<codes>).
template <class Body>
void with_codes(Codes codes, Body body) {
  switch (codes) {
    case Codes::uint4: return body(CodesTag<Codes::uint4>{});
    case Codes::uint8: return body(CodesTag<Codes::uint8>{});
    case Codes::e4m3: return body(CodesTag<Codes::e4m3>{});
    case Codes::sparse_uint4: return body(CodesTag<Codes::sparse_uint4>{});
    case Codes::sparse_uint8: return body(CodesTag<Codes::sparse_uint8>{});
  }
}

// The entries of FragmentWeight::scales for a lane's two rows.
using ScaleWords = Pack<uint32_t, 2>;

// One lane's share of a unit. The slab may be in global or in shared memory.
template <Codes C>
struct Unit {
  static constexpr bool kSparse = is_sparse(C);
  static constexpr int kBits = bits_of(C), kSquares = kSparse ? 1 : 2;
  static constexpr int kWords = kSquares * kBits / 4, kPairsPerWord = 16 / kBits;

  Pack<uint32_t, kWords> words;

  static OCTAVO_DEVICE Unit load(const uint32_t* slab, int unit, int lane) {
    return {reinterpret_cast<const Pack<uint32_t, kWords>*>(slab)[32 * unit + lane]};
  }

  static OCTAVO_DEVICE uint32_t places(const uint32_t* slab, int lane) {
    return slab[64 * kWords + lane];
  }

  // A pair's codes, at bits 0 and 16. Other codes lie above them. Pairs count on through squares.
  OCTAVO_DEVICE uint32_t pair(int index) const {
    return words[index / kPairsPerWord] >> index % kPairsPerWord * kBits;
  }
};

// For kernels without tensor cores: calls visit(row, column, value) for a lane's share of a unit.
// `row` is 0 or 1, `column` counts from the slab's first, and `value` lacks only its row's scale.
template <Codes C, class Visit>
OCTAVO_DEVICE void for_each_value(const uint32_t* slab, int unit, int lane, ScaleWords scales,
                                  Visit visit) {
  using U = Unit<C>;
  const U codes = U::load(slab, unit, lane);
#pragma unroll
  for (int i = 0; i < 8 * U::kSquares; ++i) {
    const int row = i / 2 % 2, eight = i / 4, within = lane % 4 * 2 + i % 2;
    int column = 8 * eight + within;
    if constexpr (U::kSparse) {
      const uint32_t places = U::places(slab, lane / 4 * 4 + 2 * unit + eight);
      column = column / 2 * 4 + (places >> (16 * row + 2 * within) & 3);
    }
    const int code = codes.pair(i / 2) >> i % 2 * 16 & ((1 << U::kBits) - 1);
    const float value = C == Codes::e4m3 ? widen(E4M3{static_cast<uint8_t>(code)})
                                         : code - static_cast<int>(scales[row] & 0xFF);
    visit(row, unit * kUnitColumns + column, value * bit_cast<float>(scales[row] & ~0xFFu));
  }
}

}  // namespace octavo::gpu
