// The register tile under every matrix product: the linear layers' and both of attention's.
//
// A tile is Rows x (Panels * 16) sums. Lanes are outputs, never terms of one sum, and each sum
// takes its terms one at a time in order of k. So a sum's bits do not depend on the shape of the
// tile that it falls in, which is why a token gets the same answer in any batch.
#pragma once

#include "core/layer_ops.h"
#include "cpu/simd/vec.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

constexpr int kPanelVecs = kPanel / kLanes;
constexpr int kTileRows = std::min(6, kAccumulators / kPanelVecs);
constexpr int kTilePanels = kGroupPanels;
// Widening an operand takes a port from the multiplications. A tall tile widens half as much.
constexpr int kTallRows = std::max(kTileRows, kAccumulators / (2 * kPanelVecs));

// Calls body(i) for each i < N, with i a compile-time constant.
template <class Body, int... I>
inline OCTAVO_INLINE void unroll(Body body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}

template <int N, class Body>
inline OCTAVO_INLINE void unroll(Body body) {
  unroll(body, std::make_integer_sequence<int, N>{});
}

// Calls body(n), for n from 1 to Max, with n a compile-time constant.
template <int Max, class Body>
inline OCTAVO_INLINE void with_constant(int64_t n, Body body) {
  if constexpr (Max > 1) {
    if (n < Max) return with_constant<Max - 1>(n, body);
  }
  body(std::integral_constant<int, Max>{});
}

template <int Rows, int Panels>
struct Tile {
  static constexpr int kRows = Rows, kPanels = Panels, kVecs = Panels * kPanelVecs;

  Vec sums[Rows][kVecs] = {};

  OCTAVO_INLINE void read(const float* source, int64_t stride) {
    each([&](int r, int v) OCTAVO_INLINE { sums[r][v] = load(source + r * stride + v * kLanes); });
  }

  OCTAVO_INLINE void write(float* target, int64_t stride) {
    each([&](int r, int v) OCTAVO_INLINE { store(target + r * stride + v * kLanes, sums[r][v]); });
  }

  // One term of every sum: sums[r] += left[r * stride] * right(panel, column within the panel).
  // The operand with fewer vectors waits in registers while the other passes through one.
  template <class Right>
  OCTAVO_INLINE void add(const float* left, int64_t stride, Right right) {
    const auto column = [&](int v) OCTAVO_INLINE {
      return right(v / kPanelVecs, v % kPanelVecs * kLanes);
    };
    if constexpr (Rows < kVecs) {
      Vec held[Rows];
      unroll<Rows>([&](int r) OCTAVO_INLINE { held[r] = splat(left[r * stride]); });
      unroll<kVecs>([&](int v) OCTAVO_INLINE {
        const Vec b = column(v);
        unroll<Rows>([&](int r) OCTAVO_INLINE { accumulate(sums[r][v], held[r], b); });
      });
    } else {
      Vec held[kVecs];
      unroll<kVecs>([&](int v) OCTAVO_INLINE { held[v] = column(v); });
      unroll<Rows>([&](int r) OCTAVO_INLINE {
        const Vec a = splat(left[r * stride]);
        unroll<kVecs>([&](int v) OCTAVO_INLINE { accumulate(sums[r][v], a, held[v]); });
      });
    }
  }

 private:
  template <class Body>
  OCTAVO_INLINE void each(Body body) {
    unroll<Rows * kVecs>([&](int i) OCTAVO_INLINE { body(i / kVecs, i % kVecs); });
  }
};

// Names a tile type without making one.
template <int Rows, int Panels>
struct Shape {
  using Type = Tile<Rows, Panels>;
};

// Covers `rows` (at most MaxRows) by `panels` with the widest tiles that the registers hold,
// calling body(Shape, first panel) for each.
template <int MaxRows = kTileRows, class Body>
inline void for_each_tile(int64_t rows, int64_t panels, Body body) {
  with_constant<MaxRows>(rows, [&](auto height) {
    constexpr int kRows = decltype(height)::value;
    constexpr int kFit = std::min(kTilePanels, kAccumulators / (kRows * kPanelVecs));
    constexpr int kWidest = kRows > kTileRows ? std::min(kFit, kTilePanels / 2) : kFit;
    for (int64_t first = 0; first < panels; first += kWidest) {
      with_constant<kWidest>(
          panels - first, [&](auto width) { body(Shape<kRows, decltype(width)::value>{}, first); });
    }
  });
}

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
