// Linear layers on 8- and 4-bit weights, by integer dot products.
//
// A thread first rounds its rows of x to integers, with a scale for each row and block of K. A
// block lies within one group of the weights, so it adds
//
//   weight scale * (input scale * sum(code * input) - zero point * input scale * sum(input))
//
// to an output. The inner sum is exact and blocks are added in order, so a row's bits do not depend
// on its batch. Integer sums fill the registers; the float sums that they go into stay in L1.
//
// A cache line of codes is one 32-bit word for each of a panel's outputs. Shifts and masks cut a
// word into slices as wide as the inputs, and each slice meets one broadcast word of inputs.
#include "cpu/kernels/blocked.h"
#include "cpu/simd/dot.h"

namespace octavo::cpu {
namespace {

// What turns one block's integer sums back into floats.
struct BlockScale {
  float scale;
  float minus_sum;  // Of the block's inputs, as rounded.
};

template <class Input>
BlockScale round_block(Input* target, const float* x, int64_t size) {
  using Narrow [[gnu::vector_size(kLanes * sizeof(Input))]] = Input;
  constexpr float kLimit = std::numeric_limits<Input>::max(), kRound = 0x1.8p23f;
  // Compared as integers, NaN is the largest magnitude, and so reaches the outputs.
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Ints peaks = (Ints)splat(1e-30f);
  for (int64_t i = 0; i < size; i += kLanes) peaks = larger(peaks, (Ints)abs(load(x + i)));
  const Vec peak = (Vec)across_lanes(peaks, larger), inverse = kLimit / peak;

  Words sums{};
  for (int64_t i = 0; i < size; i += kLanes) {
    Words rounded = (Words)fma(load(x + i), inverse, splat(kRound)) - (Words)splat(kRound);
    sums += rounded;
    // A word's even codes are one slice and its odd codes the next.
    if constexpr (sizeof(Input) == 2)
      rounded = permute(rounded, [](int l) { return l % 4 % 3 ? l ^ 3 : l; });
    store_bits(target + i, __builtin_convertvector(rounded, Narrow));
  }
  const float scale = peak[0] * (1 / kLimit);
  const auto sum =
      static_cast<int32_t>(across_lanes(sums, [](auto a, auto b) { return a + b; })[0]);
  return {scale, -scale * static_cast<float>(sum)};
}

// A step is a group of the weights.
template <int Bits>
class Integers {
  using Dot = BestDot<Bits>;
  using Input = typename Dot::Input;
  static constexpr int kLineDepth = 32 / Bits, kSliceDepth = 4 / sizeof(Input);

 public:
  const int64_t steps, step_bytes;

  Integers(const Linear& op, Range rows)
      : steps(op.weight.shape[1]),
        step_bytes(op.weight.shape[2]),
        group_size_(packed_group_size(op.weight, op.encoding)),
        depth_(steps * group_size_),
        blocks_(depth_ / block_size()),
        inputs_(scratch<Input>(rows.size() * depth_)),
        scales_(scratch<BlockScale>(rows.size() * blocks_)) {
    for (int64_t r = 0; r < rows.size(); ++r) {
      const float* x = in_packed_order(op, rows.begin + r);
      for (int64_t b = 0, k = 0; b < blocks_; ++b, k += block_size()) {
        scales_[r * blocks_ + b] = round_block(inputs_ + r * depth_ + k, x + k, block_size());
      }
    }
  }

  template <int Rows, int Panels>
  __attribute__((noinline)) void multiply(TileWork work) const {
    constexpr int kVecs = Panels * kPanelVecs;
    const int64_t depth = depth_, blocks = blocks_, size = block_size(),
                  per_group = group_size_ / size;
    const Input* x = inputs_ + work.row * depth + work.steps.begin * group_size_;
    const BlockScale* scales = scales_ + work.row * blocks + work.steps.begin * per_group;
    const auto sum_at = [&](int r, int v) { return work.sums + r * kGroupWidth + v * kLanes; };
    const auto vector_at = [&](const char* line, int v) {
      return load_bits<Words>(line + v / kPanelVecs * work.panel_bytes +
                              v % kPanelVecs * sizeof(Vec));
    };
    if (work.steps.begin == 0) Tile<Rows, Panels>().write(work.sums, kGroupWidth);

    const char* w = work.weights;
    for (int64_t groups = work.steps.size(); groups > 0; --groups) {
      const char* header = std::exchange(w, w + kScaleBytes);
      work.ahead.fetch<Panels>(work.panel_bytes);
      for (const BlockScale* last = scales + per_group; scales != last; ++scales) {
        typename Dot::Sum sums[Rows][kVecs] = {};
#pragma GCC unroll 1
        for (const Input* end = x + size; x != end; x += kLineDepth, w += kCacheLine) {
          work.ahead.fetch<Panels>(work.panel_bytes);
          unroll<kLineDepth / kSliceDepth>([&](auto s) OCTAVO_INLINE {
            if (Rows > 1) asm("" : "+r"(w));  // Load again: keeping the words would spill the tile.
            add_slice(sums, x + s * kSliceDepth, depth,
                      [&](int v) OCTAVO_INLINE { return slice<s>((Pairs)vector_at(w, v)); });
          });
        }
        unroll<kVecs>([&](int v) OCTAVO_INLINE {
          const Words both = vector_at(header, v);
          const Vec scale = (Vec)(both & ~0xFFu);
          const Vec zero = __builtin_convertvector((Ints)(both & 0xFF), Vec);
          unroll<Rows>([&](int r) OCTAVO_INLINE {
            const BlockScale& input = scales[r * blocks];
            const Vec dot = __builtin_convertvector(Dot::total(sums[r][v]), Vec);
            const Vec centred = fma(zero, splat(input.minus_sum), dot * input.scale);
            store(sum_at(r, v), fma(centred, scale, load(sum_at(r, v))));
          });
        });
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

  const int64_t group_size_, depth_, blocks_;
  Input* const inputs_;       // [rows, depth_]
  BlockScale* const scales_;  // [rows, blocks_]
};

}  // namespace

template <>
void multiply_integers<kLevel>(const Linear& op, Range rows, Range panels) {
  if (op.encoding == Encoding::int4) return multiply_blocked<Integers<4>>(op, rows, panels);
  multiply_blocked<Integers<8>>(op, rows, panels);
}

}  // namespace octavo::cpu
