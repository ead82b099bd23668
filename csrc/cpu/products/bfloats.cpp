// The product with bfloat16 weights, by dot products in vector registers.
#include "cpu/products/bfloats.h"

#include "cpu/simd/dot_tile.h"

namespace octavo::cpu {
namespace {

// A step is a line of a panel: a pair of k for each of its outputs, as the dot product takes them.
struct BFloats : BFloatRows {
  static constexpr int kRows = kTileRows, kRowUnit = 1, kFewRows = 2;
  static constexpr int64_t step_bytes = kCacheLine;
  const int64_t steps = ceil_div(depth_, 2);

  using BFloatRows::BFloatRows;

  void multiply(const Band& band) const { band.in_registers(*this); }

  template <int Rows, int Panels>
  OCTAVO_NOINLINE void multiply_tile(const TileWork& work) const {
    const int64_t stride = stride_, panel_bytes = work.panel_bytes;
    const BFloat* x = inputs_ + work.row * stride + 2 * work.steps.begin;
    const char* w = work.weights;
    const auto weights = [&](int line, int v) OCTAVO_INLINE {
      return load_bits<Pairs>(w + line * kCacheLine + v / kPanelVecs * panel_bytes +
                              v % kPanelVecs * sizeof(Vec));
    };
    DotTile<BFloatDot, Rows, Panels> tile;
    if (work.steps.begin) tile.read(work.sums, kGroupWidth);
    Ahead ahead = work.ahead;
    tile.to_squares();
    for (int64_t turns = work.steps.size() / 2; turns > 0; --turns, x += 4, w += 2 * kCacheLine) {
      ahead.fetch<Rows, Panels, 2>(panel_bytes);
      tile.template add_words<2>(x, stride, weights);
    }
    tile.to_rows();
    if (work.steps.size() % 2) tile.add(x, stride, [&](int v) { return weights(0, v); });
    tile.write(work.sums, kGroupWidth);
  }
};

}  // namespace

template <>
Product bfloat_product<kLevel>(const Linear&) {
  return product_of<BFloats>();
}

}  // namespace octavo::cpu
