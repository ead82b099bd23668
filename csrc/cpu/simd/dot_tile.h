// The register tile of a Dot (dot.h). As in tile.h, lanes are outputs and terms come in order of k.
#pragma once

#include <array>

#include "cpu/simd/dot.h"
#include "cpu/simd/tile.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

// For vectors of four lanes, which only the Dots with squares have.
template <class V>
inline std::array<V, 2> zip(V a, V b) {
  return {V{a[0], b[0], a[1], b[1]}, V{a[2], b[2], a[3], b[3]}};
}

template <class V>
inline std::array<V, 2> unzip(V a, V b) {
  return {V{a[0], a[2], b[0], b[2]}, V{a[1], a[3], b[1], b[3]}};
}

template <class Dot, int Rows, int Panels>
class DotTile {
  using Input = typename Dot::Input;
  using Sum = typename Dot::Sum;
  static constexpr int kWordDepth = sizeof(uint32_t) / sizeof(Input);
  static constexpr int kSquares = Dot::kSquare ? Rows / 2 : 0;

 public:
  static constexpr int kRows = Rows, kPanels = Panels, kVecs = Panels * kPanelVecs;

  Sum sums[Rows][kVecs] = {};

  OCTAVO_INLINE void read(const float* source, int64_t stride) {
    each([&](int r, int v) OCTAVO_INLINE { sums[r][v] = load(source + r * stride + v * kLanes); });
  }

  OCTAVO_INLINE void write(float* target, int64_t stride) {
    each([&](int r, int v) OCTAVO_INLINE { store(target + r * stride + v * kLanes, sums[r][v]); });
  }

  // Adds one word of each row of x, times weights(v) for each vector v of outputs. The operand
  // with fewer vectors waits in registers while the other passes through one.
  template <class Weights>
  OCTAVO_INLINE void add(const Input* x, int64_t stride, Weights weights) {
    if constexpr (Rows < kVecs) {
      decltype(Dot::inputs_at(x)) held[Rows];
      unroll<Rows>([&](int r) OCTAVO_INLINE { held[r] = Dot::inputs_at(x + r * stride); });
      unroll<kVecs>([&](int v) OCTAVO_INLINE {
        const Pairs own = Dot::recode(weights(v));
        unroll<Rows>([&](int r) OCTAVO_INLINE { Dot::add(sums[r][v], own, held[r]); });
      });
    } else {
      Pairs held[kVecs];
      unroll<kVecs>([&](int v) OCTAVO_INLINE { held[v] = Dot::recode(weights(v)); });
      unroll<Rows>([&](int r) OCTAVO_INLINE {
        const auto inputs = Dot::inputs_at(x + r * stride);
        if constexpr (Dot::kTwins && kVecs == 2) {
          Dot::add_twins(sums[r], held, inputs);
        } else {
          unroll<kVecs>([&](int v) OCTAVO_INLINE { Dot::add(sums[r][v], held[v], inputs); });
        }
      });
    }
  }

  // Adds `Count` words, times weights(word, v). It must come between to_squares and to_rows, and
  // Count must be even if the Dot has squares.
  template <int Count, class Weights>
  OCTAVO_INLINE void add_words(const Input* x, int64_t stride, Weights weights) {
    if constexpr (kSquares) {
      static_assert(Count % 2 == 0);
      unroll<Count / 2>([&](auto i) OCTAVO_INLINE {
        add_squares<2 * i>(x + 2 * i * kWordDepth, stride, weights);
      });
    } else {
      unroll<Count>([&](auto i) OCTAVO_INLINE {
        add(x + i * kWordDepth, stride, [&](int v) OCTAVO_INLINE { return weights(i, v); });
      });
    }
  }

  // A square is two outputs by two rows. So a pair of rows keeps its first two outputs in the upper
  // row's vector, and its last two in the lower's.
  OCTAVO_INLINE void to_squares() {
    each_square([](auto a, auto b) { return zip(a, b); });
  }

  OCTAVO_INLINE void to_rows() {
    each_square([](auto a, auto b) { return unzip(a, b); });
  }

 private:
  template <class Body>
  OCTAVO_INLINE void each(Body body) {
    unroll<Rows * kVecs>([&](int i) OCTAVO_INLINE { body(i / kVecs, i % kVecs); });
  }

  template <class Change>
  OCTAVO_INLINE void each_square([[maybe_unused]] Change change) {
    if constexpr (kSquares) {
      unroll<kSquares * kVecs>([&](int i) OCTAVO_INLINE {
        Sum &upper = sums[i / kVecs * 2][i % kVecs], &lower = sums[i / kVecs * 2 + 1][i % kVecs];
        const auto [first, second] = change(upper, lower);
        upper = first, lower = second;
      });
    }
  }

  template <int Word, class Weights>
  OCTAVO_INLINE void add_squares(const Input* x, int64_t stride, Weights weights) {
    using Doubles = uint64_t __attribute__((vector_size(16)));
    Pairs held[kSquares];
    unroll<kSquares>([&](int s) OCTAVO_INLINE {
      const Input* upper = x + 2 * s * stride;
      held[s] = (Pairs)Doubles{load_bits<uint64_t>(upper), load_bits<uint64_t>(upper + stride)};
    });
    unroll<kVecs>([&](int v) OCTAVO_INLINE {
      const Pairs a = weights(std::integral_constant<int, Word>{}, v);
      const Pairs b = weights(std::integral_constant<int, Word + 1>{}, v);
      if constexpr (Rows % 2) {
        const Input* last = x + (Rows - 1) * stride;
        Dot::add(sums[Rows - 1][v], a, Dot::inputs_at(last));
        Dot::add(sums[Rows - 1][v], b, Dot::inputs_at(last + kWordDepth));
      }
      const auto outputs = zip((Words)a, (Words)b);
      unroll<kSquares>([&](int s) OCTAVO_INLINE {
        Dot::add_square(sums[2 * s][v], (Pairs)outputs[0], held[s]);
        Dot::add_square(sums[2 * s + 1][v], (Pairs)outputs[1], held[s]);
      });
    });
  }
};

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
