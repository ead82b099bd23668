// The inner loop over panels of weights that widen to float32 in registers.
#pragma once

#include "cpu/products/blocked.h"
#include "cpu/simd/fp8.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

// Columns from `column` on of row k + Odd of a panel, given the address of its even row k.
template <int Odd, class W>
inline Vec load_weights(const char* address, int column) {
  const W* pair = reinterpret_cast<const W*>(address);
  if constexpr (std::is_same_v<W, BFloat>) {
    const Words both = load_bits<Words>(pair + 2 * column);
    return (Vec)(Odd ? both & 0xFFFF0000 : both << 16);
  } else {
    return load(pair + Odd * kPanel + column);
  }
}

// Adds `depth` terms to each sum of a tile.
template <class W, class TileType>
inline OCTAVO_INLINE void add_terms(TileType& tile, const float* x, int64_t x_stride, int64_t depth,
                                    const char* w, int64_t panel_bytes, Ahead& ahead) {
  const auto even = [&](int p, int c) { return load_weights<0, W>(w + p * panel_bytes, c); };
  const auto odd = [&](int p, int c) { return load_weights<1, W>(w + p * panel_bytes, c); };
  for (const float* end = x + depth / 2 * 2; x != end; x += 2, w += 2 * kPanel * sizeof(W)) {
    unroll<ceil_div(sizeof(W), 2)>([&](int) { ahead.fetch<TileType::kRows, TileType::kPanels>(panel_bytes); });
    tile.add(x, x_stride, even);
    asm("" : "+r"(w));  // Load again for the odd row: keeping the bits would spill the tile.
    tile.add(x + 1, x_stride, odd);
  }
  if (depth % 2) tile.add(x, x_stride, even);
}

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
