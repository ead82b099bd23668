// Linear layers on 8- and 4-bit weights, by integer dot products.
//
// A thread first rotates its rows of x if the encoding says so, and rounds them to integers, with a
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
#include "cpu/kernels/blocked.h"
#include "cpu/simd/dot.h"
#include "cpu/simd/hadamard.h"

namespace octavo::cpu {
namespace {

// A row has, for each group: the scale of each block, then minus the sum of its rounded inputs.
struct InputScale {
  float value;
};

// Returns the block's scale, and adds its inputs, as rounded, to `total`.
template <class Input>
inline OCTAVO_INLINE float round_block(Input* target, const float* x, int64_t size, Vec& total) {
  using Narrow [[gnu::vector_size(kLanes * sizeof(Input))]] = Input;
  constexpr float kLimit = std::numeric_limits<Input>::max(), kRound = 0x1.8p23f;
  // Compared as integers, NaN is the largest magnitude, and so reaches the outputs.
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Ints peaks = (Ints)splat(1e-30f);
  for (int64_t i = 0; i < size; i += kLanes) peaks = larger(peaks, (Ints)abs(load(x + i)));
  const Vec peak = (Vec)across_lanes(peaks, larger), inverse = splat(kLimit / peak[0]);

  Words sums{};
  for (int64_t i = 0; i < size; i += kLanes) {
    Words rounded = (Words)fma(load(x + i), inverse, splat(kRound)) - (Words)splat(kRound);
    sums += rounded;
    // A word's even codes are one slice and its odd codes the next.
    if constexpr (sizeof(Input) == 2)
      rounded = permute(rounded, [](int l) { return l % 4 % 3 ? l ^ 3 : l; });
    store_bits(target + i, __builtin_convertvector(rounded, Narrow));
  }
  const Vec scale = peak * (1 / kLimit);
  total = fma(__builtin_convertvector((Ints)sums, Vec), scale, total);
  return scale[0];
}

// Calls body(a, b) with both as compile-time constants.
template <class Body>
inline OCTAVO_INLINE void with_constants(bool a, bool b, Body body) {
  constexpr std::true_type yes;
  constexpr std::false_type no;
  a ? (b ? body(yes, yes) : body(yes, no)) : (b ? body(no, yes) : body(no, no));
}

// A step is a group of the weights.
template <int Bits, class Dot>
class Integers {
  using Input = typename Dot::Input;
  static constexpr int kLineDepth = 32 / Bits, kSliceDepth = 4 / sizeof(Input);
  static constexpr int kSlices = kLineDepth / kSliceDepth;
  // Lines in one turn of the inner loop. With 512-bit vectors, instruction issue is what limits it.
  static constexpr int kLines = kLanes == 16 ? 8 / kSlices : 1;

 public:
  static constexpr int kRows = kTileRows;
  const int64_t steps, step_bytes;

  Integers(const Linear& op, Range rows)
      : steps(op.weight.shape[1]),
        step_bytes(op.weight.shape[2]),
        group_size_(packed_group_size(op.weight, op.encoding)),
        depth_(steps * group_size_),
        scale_count_(depth_ / block_size() + steps),
        inputs_(scratch<Input>(rows.size() * depth_)),
        scales_(scratch<InputScale>(rows.size() * scale_count_)) {
    // As locals, which a store of bytes cannot be taken to change.
    const int64_t depth = depth_, group_size = group_size_, size = block_size();
    InputScale* scale = scales_;
    for (int64_t r = 0; r < rows.size(); ++r) {
      const float* x = in_packed_order(op, rows.begin + r);
      if (op.encoding == Encoding::rotated_int8) x = rotated(x);
      Input* rounded = inputs_ + r * depth;
      // A long step's inputs are beyond L2, so the next row comes while this one is rounded.
      const float* next_row = op.x.at<float>(std::min(rows.begin + r + 1, rows.end - 1));
      for (int64_t k = 0; k < depth;) {
        for (int64_t i = k; i < k + group_size; i += kLineFloats) __builtin_prefetch(next_row + i);
        Vec total{};
        for (const int64_t end = k + group_size; k < end; k += size) {
          *scale++ = {round_block(rounded + k, x + k, size, total)};
        }
        *scale++ = {-sum_of(total)};
      }
    }
  }

  template <int Rows, int Panels>
  OCTAVO_NOINLINE void multiply(const TileWork& work) const {
    constexpr int kVecs = Panels * kPanelVecs;
    const int64_t depth = depth_, count = scale_count_, size = block_size(),
                  per_group = group_size_ / size;
    const Input* x = inputs_ + work.row * depth + work.steps.begin * group_size_;
    const InputScale* scales = scales_ + work.row * count + work.steps.begin * (per_group + 1);
    const auto sum_at = [&](int r, int v) { return work.sums + r * kGroupWidth + v * kLanes; };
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
      ahead.fetch<Tile<Rows, Panels>>(work.panel_bytes);
      for (int64_t block = 0; block < per_group; ++block, ++scales) {
        typename Dot::Sum sums[Rows][kVecs] = {};
#pragma GCC unroll 1
        for (const Input* end = x + size; x != end;
             x += kLines * kLineDepth, w += kLines * kCacheLine) {
          ahead.fetch<Tile<Rows, Panels>, kLines>(work.panel_bytes);
          unroll<kLines * kSlices>([&](auto i) OCTAVO_INLINE {
            // Load again for each slice: keeping the words would spill the tile.
            if (Rows > 1 && kSlices > 1) asm("" : "+r"(w));
            add_slice(sums, x + i * kSliceDepth, depth, [&](int v) OCTAVO_INLINE {
              return slice<i % kSlices>((Pairs)vector_at(w + i / kSlices * kCacheLine, v));
            });
          });
        }
        const auto end_block = [&](auto first, auto last) OCTAVO_INLINE {
          unroll<kVecs>([&](int v) OCTAVO_INLINE {
            const Words both = last ? vector_at(header, v) : Words{};
            const Vec scale = (Vec)(both & ~0xFFu);
            const Vec zero = __builtin_convertvector((Ints)(both & 0xFF), Vec);
            unroll<Rows>([&](int r) OCTAVO_INLINE {
              const InputScale* input = scales + r * count;
              const Vec dot = __builtin_convertvector(Dot::total(sums[r][v]), Vec);
              const Vec sum =
                  first ? dot * input->value : fma(dot, splat(input->value), earlier[r][v]);
              if (!last) return void(earlier[r][v] = sum);
              const Vec centred = fma(zero, splat(input[1].value), sum);
              store(sum_at(r, v), fma(centred, scale, load(sum_at(r, v))));
            });
          });
        };
        with_constants(block == 0, block == per_group - 1, end_block);
        asm("" : : "r"(earlier) : "memory");  // Or GCC keeps a second copy of the sums.
      }
    }
  }

 private:
  int64_t block_size() const {
    static_assert(Dot::kMaxTerms == kGroupUnit || Dot::kMaxTerms == kMaxGroupSize);
    return Dot::kMaxTerms == kGroupUnit ? kGroupUnit : group_size_;
  }

  // A row of x, gathered and padded with zeros if the weights ask for that.
  const float* in_packed_order(const Linear& op, int64_t row) const {
    const float* x = op.x.at<float>(row);
    const int64_t width = op.x.shape[1];
    if (!op.order && width == depth_) return x;
    float* gathered = scratch<float>(depth_);
    const int32_t* order = op.order ? op.order.at<int32_t>() : nullptr;
    for (int64_t i = 0; i < depth_; ++i) {
      const int64_t k = order ? order[i] : i;
      gathered[i] = k >= 0 && k < width ? x[k] : 0;
    }
    return gathered;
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

  // As in Tile::add, the operand with fewer vectors waits in registers.
  template <int Rows, int Vecs, class Codes>
  static OCTAVO_INLINE void add_slice(typename Dot::Sum (&sums)[Rows][Vecs], const Input* x,
                                      int64_t stride, Codes codes) {
    const auto inputs = [&](int r) OCTAVO_INLINE {
      return (Pairs)(Words{} + load_bits<uint32_t>(x + r * stride));
    };
    const auto add = [&](int r, int v, Pairs code, Pairs input)
                         OCTAVO_INLINE { Dot::add(sums[r][v], code, input); };
    Pairs held[std::min(Rows, Vecs)];
    if constexpr (Rows < Vecs) {
      unroll<Rows>([&](int r) OCTAVO_INLINE { held[r] = inputs(r); });
      unroll<Vecs>([&](int v) OCTAVO_INLINE {
        const Pairs code = codes(v);
        unroll<Rows>([&](int r) OCTAVO_INLINE { add(r, v, code, held[r]); });
      });
    } else {
      unroll<Vecs>([&](int v) OCTAVO_INLINE { held[v] = codes(v); });
      unroll<Rows>([&](int r) OCTAVO_INLINE {
        const Pairs input = inputs(r);
        unroll<Vecs>([&](int v) OCTAVO_INLINE { add(r, v, held[v], input); });
      });
    }
  }

  const int64_t group_size_, depth_, scale_count_;
  Input* const inputs_;       // [rows, depth_]
  InputScale* const scales_;  // [rows, scale_count_]
};

}  // namespace

template <>
void multiply_integers<kLevel>(const Linear& op, Range rows, Range panels) {
  if (op.encoding == Encoding::int4) {
    multiply_blocked<Integers<4, BestDot<4, false>>>(op, rows, panels);
  } else if (op.encoding == Encoding::int8) {
    multiply_blocked<Integers<8, BestDot<8, false>>>(op, rows, panels);
  } else {
    multiply_blocked<Integers<8, BestDot<8, true>>>(op, rows, panels);
  }
}

}  // namespace octavo::cpu
