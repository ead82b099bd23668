// Products on Intel's tile registers: with bfloat16 weights, and with rotated int8.
//
// Other integer weights have a scale for every 32 inputs. Their sums would leave the tiles after
// each instruction, which takes longer than the product itself, so they stay with VNNI.
#include "cpu/simd/amx.h"

#include "cpu/products/bfloats.h"
#include "cpu/products/integers.h"

namespace octavo::cpu {

template <>
Product integer_product<Level::avx512_vnni>(const Linear& op);

namespace {

// A block that is taller than a tile is padded to whole tiles. What the padding holds reaches only
// its own sums, which nothing reads.
int64_t tile_height(int64_t rows) { return std::min<int64_t>(rows, kAmxRows); }
int64_t padded(int64_t rows) { return rows < kAmxRows ? rows : round_up(rows, kAmxRows); }

// Covers a band with calls of format.multiply_tiles<RowTiles, Panels>(work, rows).
template <class Format>
void in_tiles(const Band& band, const Format& format) {
  with_constant<2>(ceil_div(band.rows.size(), kAmxRows), [&](auto row_tiles) {
    for (int64_t first = 0; first < band.panels; first += 2) {
      with_constant<2>(band.panels - first, [&](auto panels) {
        constexpr int kRowTiles = decltype(row_tiles)::value, kPanels = decltype(panels)::value;
        format.template multiply_tiles<kRowTiles, kPanels>(band.tile<kPanels>(first),
                                                           band.rows.size());
      });
    }
  });
}

// A step is a tile of a panel. A single row goes through the tiles too, since their order of
// rounding is not that of the vector instruction.
struct BFloatTiles : BFloatRows {
  static constexpr int kRows = 2 * kAmxRows, kRowUnit = kAmxRows, kFewRows = 2;
  static constexpr int64_t step_bytes = kAmxRows * kCacheLine;
  const int64_t steps = ceil_div(depth_, kLineDepth), panel_size = ceil_div(depth_, 2) * kCacheLine;

  BFloatTiles(const Linear& op, Block block) : BFloatRows(op, {block.data, padded(block.rows)}) {}

  void multiply(const Band& band) const { in_tiles(band, *this); }

  template <int RowTiles, int Panels>
  OCTAVO_NOINLINE void multiply_tiles(const TileWork& work, int64_t) const {
    using Sums = AmxSums<BFloat, RowTiles, Panels>;
    work.steps.begin ? Sums::read(work.sums, kGroupWidth) : Sums::clear();
    const BFloat* x = inputs_ + work.row * stride_ + work.steps.begin * kLineDepth;
    const char* w = work.weights;
    Ahead ahead = work.ahead;
    const int64_t whole = std::min(work.steps.end, panel_size / step_bytes);
    for (int64_t step = work.steps.begin; step < whole; ++step, x += kLineDepth, w += step_bytes) {
      ahead.fetch<kRows, Panels, kAmxRows>(work.panel_bytes);
      Sums::add(x, stride_, w, work.panel_bytes);
    }
    if (whole < work.steps.end) {  // The panels end within this tile.
      alignas(kCacheLine) char last[Panels][step_bytes] = {};
      for (int p = 0; p < Panels; ++p) {
        std::memcpy(last[p], w + p * work.panel_bytes, panel_size % step_bytes);
      }
      Sums::add(x, stride_, last[0], step_bytes);
    }
    Sums::write(work.sums, kGroupWidth);
  }
};

using RotatedVectors = Integers<8, BestDot<8, true>>;

// Integer sums are exact and are scaled as RotatedVectors does it, so the two give the same bits.
struct RotatedTiles : RotatedVectors {
  static constexpr int kRows = 2 * kAmxRows, kRowUnit = kAmxRows, kFewRows = 2;

  RotatedTiles(const Linear& op, Block block)
      : RotatedVectors(op, {block.data, padded(block.rows)}) {}

  // How many inputs a tile takes.
  static int64_t tile_depth(int64_t group_size) {
    return group_size % kCacheLine ? kGroupUnit : kCacheLine;
  }

  void multiply(const Band& band) const { in_tiles(band, *this); }

  template <int RowTiles, int Panels>
  OCTAVO_NOINLINE void multiply_tiles(const TileWork work, int64_t rows) const {
    using Sums = AmxSums<int8_t, RowTiles, Panels>;
    constexpr int kUnitLines = kGroupUnit * kPanel / kCacheLine, kWidth = Panels * kPanel;
    const int64_t size = group_size_, depth = tile_depth(size), stride = row_bytes_;
    const int8_t* x = inputs_of(work.row) + work.steps.begin * size;
    const char* w = work.weights;
    Ahead ahead = work.ahead;
    for (int64_t r = 0; r < rows && !work.steps.begin; ++r) {
      std::fill_n(work.sums + r * kGroupWidth, kWidth, 0.f);
    }
    for (int64_t step = work.steps.begin; step < work.steps.end; ++step) {
      const char* header = std::exchange(w, w + kScaleBytes);
      ahead.fetch<kRows, Panels>(work.panel_bytes);
      Sums::clear();
      for (const int8_t* end = x + size; x != end; x += depth, w += depth * kPanel) {
        for (int64_t k = 0; k < depth; k += kGroupUnit) {
          ahead.fetch<kRows, Panels, kUnitLines>(work.panel_bytes);
        }
        Sums::add(x, stride, w, work.panel_bytes);
      }
      alignas(kCacheLine) int32_t dots[RowTiles * kAmxRows][kWidth];
      Sums::write(dots[0], kWidth);
      for (int p = 0; p < Panels; ++p) {
        const GroupScales group(load_bits<Words>(header + p * work.panel_bytes), 0);
        const float* input = scales_of(work.row) + 2 * step;
        for (int64_t r = 0; r < rows; ++r, input += stride / sizeof(float)) {
          const Vec dot = __builtin_convertvector(load_bits<Ints>(dots[r] + p * kPanel), Vec);
          group.add_to(work.sums + r * kGroupWidth + p * kPanel, dot * input[0], input[1]);
        }
      }
    }
  }
};

}  // namespace

template <>
Product bfloat_product<kLevel>(const Linear&) {
  Product product = product_of<BFloatTiles>();
  product.multiply = [](const Linear& op, Block block, int64_t first_row, Panels panels) {
    const TileShapes shapes(tile_height(block.rows), kCacheLine);
    multiply_blocked<BFloatTiles>(op, block, first_row, panels);
  };
  return product;
}

template <>
Product integer_product<kLevel>(const Linear& op) {
  const Product vectors = integer_product<Level::avx512_vnni>(op);
  if (op.encoding != Encoding::rotated_int8) return vectors;
  Product product = product_of<RotatedTiles>();
  product.multiply = [](const Linear& op, Block block, int64_t first_row, Panels panels) {
    if (block.rows <= kTileRows) {  // One tile of vectors keeps up with the memory.
      return integer_product<Level::avx512_vnni>(op).multiply(op, block, first_row, panels);
    }
    const int64_t depth = RotatedTiles::tile_depth(packed_group_size(op.weight, op.encoding));
    const TileShapes shapes(tile_height(block.rows), depth);
    multiply_blocked<RotatedTiles>(op, block, first_row, panels);
  };
  return product;
}

}  // namespace octavo::cpu
