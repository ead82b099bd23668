// Products with 8- and 4-bit weights, by integer dot products.
//
// A row of x is first rotated if the encoding says so, and rounded to integers, with a
// scale for each row and block of K. A group of the weights is one or more blocks, and adds to an
// output
//
//   weight scale * (sum over blocks of input scale * sum(code * input) - zero point * sum(x))
//
// The inner sum is exact and blocks are added in order, so a row's bits do not depend on its batch.
// Integer sums fill the registers; the float sums that they go into stay in L1.
//
// A cache line of codes is one 32-bit word for each of a panel's outputs. Shifts and masks cut a
// word into slices as wide as the inputs, and each slice meets one broadcast word of inputs.
#pragma once

#include "cpu/products/blocked.h"
#include "cpu/simd/dot_tile.h"
#include "cpu/simd/hadamard.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

// In every lane, the largest magnitude of some inputs. It is never zero.
inline OCTAVO_INLINE Vec peak_of(const float* x, int64_t size) {
  // Compared as integers, NaN is the largest magnitude, and so reaches the outputs.
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Ints peaks = (Ints)splat(1e-30f);
  for (int64_t i = 0; i < size; i += kLanes) peaks = larger(peaks, (Ints)abs(load(x + i)));
  return (Vec)across_lanes(peaks, larger);
}

// A block's scale in every lane, and its inputs as rounded, added up lane by lane.
struct Rounded {
  Vec scale;
  Ints sums;
};

// Rounds a block so that `peak` would be the largest Input.
template <class Input>
inline OCTAVO_INLINE Rounded round_block(Input* target, const float* x, int64_t size, Vec peak) {
  constexpr float kLimit = std::numeric_limits<Input>::max(), kRound = 0x1.8p23f;
  const Vec inverse = splat(kLimit / peak[0]);
  Words sums{};
  for (int64_t i = 0; i < size; i += kLanes) {
    Words rounded = (Words)fma(load(x + i), inverse, splat(kRound)) - (Words)splat(kRound);
    sums += rounded;
    // A word's even codes are one slice and its odd codes the next.
    if constexpr (sizeof(Input) == 2)
      rounded = permute(rounded, [](int l) { return l % 4 % 3 ? l ^ 3 : l; });
    store_narrow(target + i, (Ints)rounded);
  }
  return {peak * (1 / kLimit), (Ints)sums};
}

// Calls body(a, b) with both as compile-time constants.
template <class Body>
inline OCTAVO_INLINE void with_constants(bool a, bool b, Body body) {
  constexpr std::true_type yes;
  constexpr std::false_type no;
  a ? (b ? body(yes, yes) : body(yes, no)) : (b ? body(no, yes) : body(no, no));
}

// The scales and zero points of a vector of outputs, from the header of their group.
struct GroupScales {
  Vec scale, zero;

  GroupScales(Words header, float code_offset)
      : scale((Vec)(header & ~0xFFu)), zero(__builtin_convertvector((Ints)(header & 0xFF), Vec)) {
    if (code_offset) zero -= code_offset;
  }

  // Adds the group to one row's `total`, given the sum of its blocks.
  OCTAVO_INLINE void add_to(float* total, Vec blocks, float minus_inputs) const {
    store(total, fma(fma(zero, splat(minus_inputs), blocks), scale, load(total)));
  }
};

// A step is a group of the weights. A prepared row is its rounded inputs, and then for each group
// the scale of each block and minus the sum of its inputs.
template <int Bits, class Dot>
class Integers {
  using Input = typename Dot::Input;
  static constexpr int kLineDepth = 32 / Bits, kSliceDepth = 4 / sizeof(Input);
  static constexpr int kSlices = kLineDepth / kSliceDepth;
  // Lines in one turn of the inner loop. With 512-bit vectors, instruction issue is what limits it.
  static constexpr int kLines = ceil_div(kLanes == 16 ? 8 : 2, kSlices);

 public:
  static constexpr int kRows = kTileRows, kRowUnit = 1, kFewRows = 2;
  const int64_t steps, step_bytes;

  Integers(const Linear& op, Block block)
      : steps(op.weight.shape[1]),
        step_bytes(op.weight.shape[2]),
        op_(op),
        block_(block),
        group_size_(packed_group_size(op.weight, op.encoding)),
        depth_(steps * group_size_),
        row_bytes_(
            odd_lines(depth_ * sizeof(Input) + (depth_ / block_size() + steps) * sizeof(float))) {}

  int64_t bytes() const { return block_.rows * row_bytes_; }

  void prepare(int64_t row, const float* x, const float* next) const {
    x = in_packed_order(op_, x, depth_);
    if (op_.encoding == Encoding::rotated_int8) x = rotated(x);
    // As locals, which a store of bytes cannot be taken to change.
    const int64_t depth = depth_, group_size = group_size_, size = block_size();
    Input* rounded = inputs_of(row);
    float* scale = scales_of(row);
    for (int64_t k = 0; k < depth;) {
      // A long step's inputs are beyond L2, so the next row comes while this one is rounded.
      for (int64_t i = k; i < k + group_size; i += kLineFloats) __builtin_prefetch(next + i);
      Vec total{};
      for (const int64_t end = k + group_size; k < end; k += size) {
        const Rounded block = round_block(rounded + k, x + k, size, peak_of(x + k, size));
        total = fma(__builtin_convertvector(block.sums, Vec), block.scale, total);
        *scale++ = block.scale[0];
      }
      *scale++ = -sum_of(total);
    }
  }

  void multiply(const Band& band) const { band.in_registers(*this); }

  template <int Rows, int Panels>
  OCTAVO_NOINLINE void multiply_tile(const TileWork& given) const {
    const TileWork work = given;  // A copy, which a store of sums cannot be taken to change.
    constexpr int kVecs = Panels * kPanelVecs;
    const int64_t size = block_size(), per_group = group_size_ / size;
    const int64_t stride = row_bytes_ / sizeof(Input), scales_stride = row_bytes_ / sizeof(float);
    const Input* x = inputs_of(work.row) + work.steps.begin * group_size_;
    const float* scales = scales_of(work.row) + work.steps.begin * (per_group + 1);
    const auto vector_at = [&](const char* line, int v) {
      return load_bits<Words>(line + v / kPanelVecs * work.panel_bytes +
                              v % kPanelVecs * sizeof(Vec));
    };
    if (work.steps.begin == 0) Tile<Rows, Panels>().write(work.sums, kGroupWidth);

    Vec earlier[Rows][kVecs];  // The sums of the group's blocks so far.
    Ahead ahead = work.ahead;
    const char* w = work.weights;
    for (int64_t groups = work.steps.size(); groups > 0; --groups, ++scales) {
      const char* header = std::exchange(w, w + kScaleBytes);
      ahead.fetch<Rows, Panels>(work.panel_bytes);
      for (int64_t block = 0; block < per_group; ++block, ++scales) {
        DotTile<Dot, Rows, Panels> tile;
#pragma GCC unroll 1
        for (const Input* end = x + size; x != end;
             x += kLines * kLineDepth, w += kLines * kCacheLine) {
          ahead.fetch<Rows, Panels, kLines>(work.panel_bytes);
          tile.template add_words<kLines * kSlices>(x, stride, [&](auto i, int v) OCTAVO_INLINE {
            // Load again for each slice: keeping the words would spill the tile.
            if (Rows > 1 && kSlices > 1 && !Dot::kSquare && v == 0) asm("" : "+r"(w));
            return slice<i % kSlices>((Pairs)vector_at(w + i / kSlices * kCacheLine, v));
          });
        }
        tile.to_rows();
        const auto end_block = [&](auto first, auto last) OCTAVO_INLINE {
          unroll<kVecs>([&](int v) OCTAVO_INLINE {
            const GroupScales group(last ? vector_at(header, v) : Words{}, Dot::kCodeOffset);
            unroll<Rows>([&](int r) OCTAVO_INLINE {
              const float* input = scales + r * scales_stride;
              const Vec dot = __builtin_convertvector(Dot::total(tile.sums[r][v]), Vec);
              const Vec sum = first ? dot * input[0] : fma(dot, splat(input[0]), earlier[r][v]);
              if (!last) return void(earlier[r][v] = sum);
              group.add_to(work.sums + r * kGroupWidth + v * kLanes, sum, input[1]);
            });
          });
        };
        with_constants(block == 0, block == per_group - 1, end_block);
        asm("" : : "r"(earlier) : "memory");  // Or GCC keeps a second copy of the sums.
      }
    }
  }

 protected:
  Input* inputs_of(int64_t row) const {
    return reinterpret_cast<Input*>(block_.data + row * row_bytes_);
  }
  float* scales_of(int64_t row) const { return reinterpret_cast<float*>(inputs_of(row) + depth_); }

  const Linear& op_;
  const Block block_;
  const int64_t group_size_, depth_, row_bytes_;

 private:
  int64_t block_size() const {
    static_assert(Dot::kMaxTerms == kGroupUnit || Dot::kMaxTerms == kMaxGroupSize);
    return Dot::kMaxTerms == kGroupUnit ? kGroupUnit : group_size_;
  }

  const float* rotated(const float* x) const {
    const int64_t depth = depth_;
    float* result = scratch<float>(depth);  // Which `x` may be.
    for (int64_t k = 0; k < depth; k += kGroupUnit) {
      Vec unit[kUnitVecs];
      unroll<kUnitVecs>([&](int v) { unit[v] = load(x + k + v * kLanes); });
      hadamard(unit);
      unroll<kUnitVecs>([&](int v) { store(result + k + v * kLanes, unit[v]); });
    }
    return result;
  }

  // The codes that go with word `Slice` of a line's inputs.
  template <int Slice>
  static OCTAVO_INLINE Pairs slice(Pairs words) {
    constexpr int kShift = sizeof(Input) == 1 ? 4 * Slice : Slice / 2 * 4 + Slice % 2 * 8;
    constexpr uint16_t kMask = ((1 << Bits) - 1) * (sizeof(Input) == 1 ? 0x101 : 1);
    if constexpr ((0xFFFF >> kShift) == kMask) return words >> kShift;
    return masked<kMask>(words >> kShift);
  }
};

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
