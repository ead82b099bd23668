// Reads GGUF's blocks as they are stored, 16 weights at a time. This is all the code that knows
// where a type keeps its bits: a CPU packs its panels with it, and a GPU's kernels call it.
#pragma once

#include "core/block_types.h"

#if defined(__CUDACC__) || defined(__HIP__)
#define OCTAVO_ANYWHERE __host__ __device__ inline __attribute__((always_inline))
#else
#define OCTAVO_ANYWHERE inline __attribute__((always_inline))
#endif

namespace octavo {

constexpr int kRun = 16;

// Neighbouring weights of one group. block_types.h says what the fields add up to.
struct CodeRun {
  uint32_t codes[kRun / 4];  // A byte each.
  uint16_t scale, minimum;   // The bits of the block's float16s.
  int scale_byte, minimum_byte;
};

// A stored block. `Bytes` gives byte(i), and where a type has them, half(i) and word(i).
template <class Bytes>
struct StoredBlock : Bytes {
  // `count` bits, from bit `first` on of the bytes from `i` on. They must lie within one byte.
  OCTAVO_ANYWHERE uint32_t field(uint32_t i, uint32_t first, int count) const {
    return this->byte(i + first / 8) >> first % 8 & ((1 << count) - 1);
  }
  // Of each byte of a word, `count` bits from bit `first` on.
  OCTAVO_ANYWHERE uint32_t fields(uint32_t i, uint32_t first, int count) const {
    return this->word(i) >> first & ((1 << count) - 1) * 0x01010101u;
  }
};

namespace runs {

constexpr uint32_t kEachByte = 0x01010101;

// The lowest four bits, one to a byte.
OCTAVO_ANYWHERE uint32_t spread(uint32_t bits) { return (bits & 15) * 0x00204081 & kEachByte; }

// 128 plus four magnitudes, each negated if its bit of `signs` is set.
OCTAVO_ANYWHERE uint32_t with_signs(uint32_t magnitudes, uint32_t signs) {
  const uint32_t negative = spread(signs);
  return ((magnitudes | 128 * kEachByte) ^ negative * 255) + negative;
}

// Seven signs, and the eighth that makes an even number of them negative.
OCTAVO_ANYWHERE uint32_t with_parity(uint32_t signs) {
  signs &= 127;
  return signs | (0x6996 >> ((signs ^ signs >> 4) & 15) & 1) << 7;
}

// 128 plus eight times four entries of -1, 0 or 1, all moved up or down by one.
OCTAVO_ANYWHERE uint32_t shifted(uint32_t entries, bool down) {
  const uint32_t from_zero = ((entries & 3 * kEachByte) + kEachByte) & 3 * kEachByte;
  return (from_zero << 3) + (down ? 119 : 121) * kEachByte;
}

// Digit `place` of four base-3 fractions, each a byte.
OCTAVO_ANYWHERE uint32_t trits(uint32_t fractions, int place) {
  constexpr uint32_t kEven = 0x00FF00FF;
  const uint32_t power = 0x511B090301 >> 8 * place & 255;
  const uint32_t even = ((fractions & kEven) * power & kEven) * 3 >> 8 & kEven;
  return even | (((fractions >> 8 & kEven) * power & kEven) * 3 & ~kEven);
}

// Codes 4 * w to 4 * w + 3 of run r. `grid` is the type's table, as words.
template <BlockType Type, class Block>
OCTAVO_ANYWHERE uint32_t codes(Block b, uint32_t r, uint32_t w, const uint32_t* grid) {
  using T = BlockType;
  // Which 32 and which 8 weights of the block they are among, and their place in the 32.
  [[maybe_unused]] const uint32_t unit = r / 2, eight = 2 * r + w / 2, k = r % 2 * 16 + 4 * w;
  if constexpr (Type == T::q4_0 || Type == T::q4_1 || Type == T::iq4_nl) {
    return b.fields((Type == T::q4_1 ? 4 : 2) + 4 * w, 4 * r, 4);
  } else if constexpr (Type == T::q5_0 || Type == T::q5_1) {
    constexpr int kHigh = Type == T::q5_1 ? 4 : 2;
    return b.fields(kHigh + 4 + 4 * w, 4 * r, 4) | spread(b.field(kHigh, k, 4)) << 4;
  } else if constexpr (Type == T::q8_0) {
    return b.word(2 + k) ^ 128 * kEachByte;
  } else if constexpr (Type == T::q2_k || Type == T::tq2_0) {
    return b.fields((Type == T::q2_k ? 16 : 0) + unit / 4 * 32 + k, unit % 4 * 2, 2);
  } else if constexpr (Type == T::q3_k) {
    return b.fields(32 + unit / 4 * 32 + k, unit % 4 * 2, 2) | b.fields(k, unit, 1) << 2;
  } else if constexpr (Type == T::q4_k) {
    return b.fields(16 + unit / 2 * 32 + k, unit % 2 * 4, 4);
  } else if constexpr (Type == T::q5_k) {
    return b.fields(48 + unit / 2 * 32 + k, unit % 2 * 4, 4) | b.fields(16 + k, unit, 1) << 4;
  } else if constexpr (Type == T::q6_k) {
    return b.fields(unit / 4 * 64 + unit % 2 * 32 + k, unit / 2 % 2 * 4, 4) |
           b.fields(128 + unit / 4 * 32 + k, unit % 4 * 2, 2) << 4;
  } else if constexpr (Type == T::iq4_xs) {
    return b.fields(8 + 16 * unit + 4 * w, r % 2 * 4, 4);
  } else if constexpr (Type == T::mxfp4) {
    return b.fields(1 + 4 * w, 4 * r, 4);
  } else if constexpr (Type == T::nvfp4) {
    return b.fields(4 + 8 * r + w % 2 * 4, w / 2 * 4, 4);
  } else if constexpr (Type == T::tq1_0) {
    const int place = r < 10 ? unit : r < 15 ? r - 10 : w;
    return trits(b.word(r < 10 ? k : r < 15 ? 32 + 4 * w : 48), place) + 127 * kEachByte;
  } else if constexpr (Type == T::iq1_s) {
    const uint32_t high = b.half(34 + 2 * unit);
    const uint32_t entry = b.byte(2 + eight) | (high >> eight % 4 * 3 & 7) << 8;
    return shifted(grid[2 * entry + w % 2], high >> 15);
  } else if constexpr (Type == T::iq1_m) {
    const uint32_t high = b.field(32, 4 * eight, 4), entry = b.byte(eight) | (high & 7) << 8;
    return shifted(grid[2 * entry + w % 2], high >> 3);
  } else if constexpr (Type == T::iq2_xxs) {
    const uint32_t signs = with_parity(b.word(6 + 8 * unit) >> eight % 4 * 7);
    return with_signs(grid[2 * b.byte(2 + 8 * unit + eight % 4) + w % 2], signs >> w % 2 * 4);
  } else if constexpr (Type == T::iq2_xs) {
    const uint32_t both = b.half(2 + 2 * eight);
    return with_signs(grid[2 * (both & 511) + w % 2], with_parity(both >> 9) >> w % 2 * 4);
  } else if constexpr (Type == T::iq2_s) {
    const uint32_t entry = b.byte(2 + eight) | b.field(66, 2 * eight, 2) << 8;
    return with_signs(grid[2 * entry + w % 2], b.byte(34 + eight) >> w % 2 * 4);
  } else if constexpr (Type == T::iq3_xxs) {
    const uint32_t signs = with_parity(b.word(66 + 4 * unit) >> eight % 4 * 7);
    return with_signs(grid[b.byte(2 + 4 * r + w)], signs >> w % 2 * 4);
  } else {
    static_assert(Type == T::iq3_s);
    const uint32_t entry = b.byte(2 + 4 * r + w) | b.field(66, 4 * r + w, 1) << 8;
    return with_signs(grid[entry], b.byte(74 + eight) >> w % 2 * 4);
  }
}

// Sets the terms of run r's scale and minimum.
template <BlockType Type, class Block>
OCTAVO_ANYWHERE void read_scales(CodeRun& run, Block b, uint32_t r) {
  using T = BlockType;
  constexpr uint16_t kMinus = 0x8000;
  constexpr int kLast = format_of(Type).bytes - 2;
  constexpr bool kScaleIsLast =
      Type == T::q3_k || Type == T::q6_k || Type == T::tq1_0 || Type == T::tq2_0;
  [[maybe_unused]] const uint32_t unit = r / 2;
  if constexpr (Type != T::mxfp4) run.scale = b.half(kScaleIsLast ? kLast : 0);
  run.scale_byte = run.minimum_byte = 1;
  if constexpr (Type == T::q4_1 || Type == T::q5_1) {
    run.minimum = b.half(2);
  } else if constexpr (Type == T::q2_k) {
    run.scale = b.half(80), run.minimum = b.half(82) ^ kMinus;
    run.scale_byte = b.byte(r) & 15, run.minimum_byte = b.byte(r) >> 4;
  } else if constexpr (Type == T::q3_k) {
    const int low = b.field(96 + r % 8, r / 8 * 4, 4), high = b.field(104 + r % 4, r / 4 * 2, 2);
    run.scale_byte = (low | high << 4) - 32;
  } else if constexpr (Type == T::q4_k || Type == T::q5_k) {
    const int i = unit % 4, s = b.byte(4 + i), m = b.byte(8 + i), rest = b.byte(12 + i);
    run.minimum = b.half(2) ^ kMinus;
    run.scale_byte = unit < 4 ? s & 63 : s >> 6 << 4 | (rest & 15);
    run.minimum_byte = unit < 4 ? m & 63 : m >> 6 << 4 | rest >> 4;
  } else if constexpr (Type == T::q6_k) {
    run.scale_byte = static_cast<int8_t>(b.byte(192 + r));
  } else if constexpr (Type == T::iq4_xs) {
    run.scale_byte = static_cast<int>(b.field(4, 4 * unit, 4) | b.field(2, 2 * unit, 2) << 4) - 32;
  } else if constexpr (Type == T::mxfp4) {
    run.scale_byte = b.byte(0);
  } else if constexpr (Type == T::nvfp4) {  // It has no sign, and its NaN counts as zero.
    run.scale_byte = b.byte(r) == 127 ? 0 : b.byte(r) & 127;
  } else if constexpr (Type == T::iq1_s) {
    run.scale_byte = 2 * (b.half(34 + 2 * unit) >> 12 & 7) + 1;
  } else if constexpr (Type == T::iq1_m) {  // Its float16 is the top four bits of four others.
    run.scale = b.byte(49) >> 4 | (b.byte(51) & 240) | b.byte(53) >> 4 << 8 | b.byte(55) >> 4 << 12;
    run.scale_byte = 2 * (b.half(48 + r / 4 * 2) >> r % 4 * 3 & 7) + 1;
  } else if constexpr (Type == T::iq2_xxs) {
    run.scale_byte = 2 * (b.byte(9 + 8 * unit) >> 4) + 1;
  } else if constexpr (Type == T::iq2_xs || Type == T::iq2_s) {
    run.scale_byte = 2 * b.field(kLast - 6, 4 * r, 4) + 1;
  } else if constexpr (Type == T::iq3_xxs) {
    run.scale_byte = 2 * (b.byte(69 + 4 * unit) >> 4) + 1;
  } else if constexpr (Type == T::iq3_s) {
    run.scale_byte = 2 * b.field(106, 4 * unit, 4) + 1;
  }
}

}  // namespace runs

// Weights kRun * r and on of a block.
template <BlockType Type, class Bytes>
OCTAVO_ANYWHERE CodeRun read_run(Bytes block, uint32_t r, const uint32_t* grid) {
  const StoredBlock<Bytes> b{block};
  CodeRun run{};
  run.codes[0] = runs::codes<Type>(b, r, 0, grid), run.codes[1] = runs::codes<Type>(b, r, 1, grid);
  run.codes[2] = runs::codes<Type>(b, r, 2, grid), run.codes[3] = runs::codes<Type>(b, r, 3, grid);
  runs::read_scales<Type>(run, b, r);
  return run;
}

}  // namespace octavo
