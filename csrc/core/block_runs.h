// Reads GGUF's blocks as they are stored, 16 weights at a time. This is all the code that knows
// where a type keeps its bits: a CPU packs its panels with it, and a GPU's kernels call it.
#pragma once

#include "core/block_types.h"

#if defined(__HIP__)
#define OCTAVO_ANYWHERE inline __attribute__((host, device, always_inline))
#elif defined(__CUDACC__)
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

constexpr uint64_t kEightBytes = 0x0101010101010101;

// The signs of eight magnitudes. With `parity`, the last is not stored: it makes their number even.
class Signs {
 public:
  constexpr Signs(uint32_t bits = 0, bool parity = false) {
    const uint64_t seven = (bits & 127) * 0x0002040810204081 & kEightBytes;
    ones_ = seven | ((parity ? seven * kEightBytes : uint64_t{bits} << 49) & uint64_t{1} << 56);
    flips_ = ones_ * 255 ^ 128 * kEightBytes;
  }

  // 128 plus each byte, or 128 minus it.
  constexpr uint64_t apply(uint64_t magnitudes) const { return (magnitudes ^ flips_) + ones_; }

 private:
  uint64_t ones_ = 0, flips_ = 0;
};

// A stored block. `Bytes` gives byte(i), and where a type has them, half(i) and word(i). It also
// makes signs(bits, parity), which a CPU looks up.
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

// 128 plus eight times eight entries of -1, 0 or 1, all moved up or `down` by one.
OCTAVO_ANYWHERE uint64_t shifted(uint64_t entries, uint64_t down) {
  return ((entries & 3 * kEightBytes) << 3 ^ 0x90 * kEightBytes) - (15 + 2 * down) * kEightBytes;
}

// Digit `place` of four base-3 fractions, each a byte.
OCTAVO_ANYWHERE uint32_t trits(uint32_t fractions, int place) {
  constexpr uint32_t kEven = 0x00FF00FF;
  const uint32_t power = 0x511B090301 >> 8 * place & 255;
  const uint32_t even = ((fractions & kEven) * power & kEven) * 3 >> 8 & kEven;
  return even | (((fractions >> 8 & kEven) * power & kEven) * 3 & ~kEven);
}

// Codes 4 * w to 4 * w + 3 of run r.
template <BlockType Type, class Block>
OCTAVO_ANYWHERE uint32_t codes(Block b, uint32_t r, uint32_t w) {
  using T = BlockType;
  // Which 32 weights of the block they are among, and their place there.
  [[maybe_unused]] const uint32_t unit = r / 2, k = r % 2 * 16 + 4 * w;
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
  } else {
    static_assert(Type == T::tq1_0);
    const int place = r < 10 ? unit : r < 15 ? r - 10 : w;
    return trits(b.word(r < 10 ? k : r < 15 ? 32 + 4 * w : 48), place) + 127 * kEachByte;
  }
}

// Codes 8 * i to 8 * i + 7 of a block whose type has a `grid`, which is read as words.
template <BlockType Type, class Block>
OCTAVO_ANYWHERE uint64_t grid_codes(Block b, uint32_t i, const uint32_t* grid) {
  using T = BlockType;
  constexpr bool kFours = Type == T::iq3_xxs || Type == T::iq3_s;
  const uint32_t unit = i / 4;
  uint32_t first, second = 0, rest;  // Its entry of the grid, or its two, and its signs or shift.
  if constexpr (Type == T::iq1_s) {
    const uint32_t high = b.half(34 + 2 * unit);
    first = b.byte(2 + i) | (high >> i % 4 * 3 & 7) << 8, rest = high >> 15;
  } else if constexpr (Type == T::iq1_m) {
    const uint32_t high = b.field(32 + 2 * unit, i % 4 * 4, 4);
    first = b.byte(i) | (high & 7) << 8, rest = high >> 3;
  } else if constexpr (Type == T::iq2_xxs) {
    first = b.byte(2 + 8 * unit + i % 4), rest = b.word(6 + 8 * unit) >> i % 4 * 7;
  } else if constexpr (Type == T::iq2_xs) {
    first = b.half(2 + 2 * i) & 511, rest = b.half(2 + 2 * i) >> 9;
  } else if constexpr (Type == T::iq2_s) {
    first = b.byte(2 + i) | b.field(66 + unit, i % 4 * 2, 2) << 8, rest = b.byte(34 + i);
  } else if constexpr (Type == T::iq3_xxs) {
    first = b.byte(2 + 2 * i), second = b.byte(3 + 2 * i),
    rest = b.word(66 + 4 * unit) >> i % 4 * 7;
  } else {
    static_assert(Type == T::iq3_s);
    first = b.byte(2 + 2 * i) | b.field(66 + unit, i % 4 * 2, 1) << 8;
    second = b.byte(3 + 2 * i) | b.field(66 + unit, i % 4 * 2 + 1, 1) << 8;
    rest = b.byte(74 + i);
  }
  const uint32_t* entry = grid + (kFours ? first : 2 * first);
  const uint64_t eight = entry[0] | uint64_t{kFours ? grid[second] : entry[1]} << 32;
  if constexpr (Type == T::iq1_s || Type == T::iq1_m) return shifted(eight, rest);
  return b.signs(rest, Type != T::iq2_s && Type != T::iq3_s).apply(eight);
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
OCTAVO_ANYWHERE CodeRun read_run(Bytes block, uint32_t r, [[maybe_unused]] const uint32_t* grid) {
  const StoredBlock<Bytes> b{block};
  CodeRun run{};
  if constexpr (format_of(Type).grid_bytes > 0) {
    const uint64_t low = runs::grid_codes<Type>(b, 2 * r, grid);
    const uint64_t high = runs::grid_codes<Type>(b, 2 * r + 1, grid);
    run.codes[0] = low, run.codes[1] = low >> 32, run.codes[2] = high, run.codes[3] = high >> 32;
  } else {
    run.codes[0] = runs::codes<Type>(b, r, 0), run.codes[1] = runs::codes<Type>(b, r, 1);
    run.codes[2] = runs::codes<Type>(b, r, 2), run.codes[3] = runs::codes<Type>(b, r, 3);
  }
  runs::read_scales<Type>(run, b, r);
  return run;
}

}  // namespace octavo
