// The loops around the register tile of a linear layer, the same for every weight format.
//
// A thread works through its panels four at a time: the group's weights come from memory once and
// then serve every row from the L2 cache, while prefetches spread evenly over that work fetch the
// next group. So memory hides behind the arithmetic. A deep K is taken in passes, between which
// the sums wait on the stack.
//
// With few rows, memory sets the pace, and it is quickest with a few long streams. The panels
// are then cut into four runs of neighbours, and a group is the next panel of each run.
//
// A format says how K divides into steps, and multiplies a tile over some of them:
//
//   Format(op, block)       a view of a block of inputs, whose size is bytes()
//   prepare(row, x, next)   fills one of the block's rows. `next` is the input that follows x.
//   kRows, kRowUnit         the height of its tallest tile, and what tiles start at a multiple of
//   kFewRows                how many rows it multiplies as the weights stream in
//   steps, step_bytes       how many steps there are, and a panel's bytes in each
//   multiply(Band)          adds to the sums, always in the order of K
#pragma once

#include "cpu/products/product.h"
#include "cpu/simd/math.h"
#include "cpu/simd/tile.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

constexpr int64_t kGroupWidth = kTilePanels * kPanel;
constexpr int64_t kLineFloats = kCacheLine / sizeof(float);
constexpr int64_t kPassBytes = 32 << 10;  // Of a panel. Two groups this deep fit in any L2.

constexpr int64_t kStreamAhead = 1024;  // Bytes of each stream that are on their way to L1.

// Prefetches the weights that come after a tile's own.
struct Ahead {
  const char* address;
  int64_t step;
  bool every_panel = true;  // Or only the one at `address`.

  // To be called once for each `Lines` cache lines that the tile reads of a panel.
  template <int Rows, int Panels, int Lines = 1>
  OCTAVO_INLINE void fetch(int64_t panel_bytes) {
    // Ice Lake streams a fifth faster into L1, but there the lines would displace a tall tile's
    // own.
    constexpr int kLocality = Rows <= 4 ? 3 : 2;
    const char* line = std::exchange(address, address + Lines * step);
    do {
      __builtin_prefetch(line, 0, kLocality);
      for (int p = 1; every_panel && p < Panels; ++p) {
        __builtin_prefetch(line + p * panel_bytes, 0, kLocality);
      }
    } while (Lines > 1 && (line += kCacheLine) < address);
  }

  // Tile t's share of `bytes` of each panel. A prefetch takes a fill buffer even if its line has
  // come already, so tiles that are enough to go round keep to one panel each.
  template <int Panels>
  static Ahead share(const char* next, int64_t bytes, int64_t panel_bytes, int t, int tiles) {
    if (tiles < Panels) return {next + bytes * t / tiles, ceil_div(kCacheLine, tiles)};
    const int panel = t % Panels, sharers = ceil_div(tiles - panel, Panels);
    return {next + panel * panel_bytes + bytes * (t / Panels) / sharers,
            ceil_div(kCacheLine, sharers), false};
  }
};

struct TileWork {
  float* sums;  // Rows are kGroupWidth apart. They hold nothing before step 0.
  int64_t row;  // Among the format's rows.
  Range steps;
  const char* weights;  // Of the first panel, at the first of the steps.
  int64_t panel_bytes;  // From one of the tile's panels to the next.
  Ahead ahead;
};

// One tile's height of rows, by a group of panels, for one pass.
struct Band {
  float* sums;
  Range rows;
  int64_t panels;
  Range steps;
  const char* weights;
  int64_t panel_bytes;
  // The weights that come after the pass, of which this band is to prefetch share `index`.
  const char* next;
  int64_t next_bytes;
  int index, bands;

  template <int Panels>
  TileWork tile(int64_t first_panel) const {
    const int64_t offset = first_panel * panel_bytes;
    return {sums + first_panel * kPanel,
            rows.begin,
            steps,
            weights + offset,
            panel_bytes,
            Ahead::share<Panels>(next + offset, next_bytes, panel_bytes, index, bands)};
  }

  // Covers the band with calls of format.multiply_tile<Rows, Panels>(TileWork).
  template <class Format>
  void in_registers(const Format& format) const {
    for_each_tile<Format::kRows>(rows.size(), panels, [&](auto shape, int64_t first) {
      using TileType = typename decltype(shape)::Type;
      constexpr int kPanels = TileType::kPanels;
      format.template multiply_tile<TileType::kRows, kPanels>(tile<kPanels>(first));
    });
  }
};

// A row of x as `depth` inputs: gathered, and padded with zeros, if the weights ask for that.
inline const float* in_packed_order(const Linear& op, const float* x, int64_t depth) {
  const int64_t width = op.x.shape[1];
  if (!op.order && width == depth) return x;
  float* gathered = scratch<float>(depth);
  const int32_t* order = op.order ? op.order.at<int32_t>() : nullptr;
  for (int64_t i = 0; i < depth; ++i) {
    const int64_t k = order ? order[i] : i;
    gathered[i] = k >= 0 && k < width ? x[k] : 0;
  }
  return gathered;
}

// The columns of op.out that some panels give.
inline Range columns_of(const Linear& op, Range panels) {
  const int64_t width = op.gated ? kPanel / 2 : kPanel;
  return {panels.begin * width, std::min(panels.end * width, op.out.shape[1])};
}

// A group writes a few lines of each row, a pattern that the hardware does not foresee.
inline OCTAVO_INLINE void fetch_outputs(const Linear& op, Range rows, Range columns) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = columns.begin; column < columns.end; column += kLineFloats) {
      __builtin_prefetch(op.out.at<float>(row, column));
    }
  }
}

// Adds the bias to a group's sums, applies the activation and writes them out.
inline void finish(const Linear& op, const float* sums, Range rows, Range panels) {
  const Range columns = columns_of(op, panels);
  const int64_t span = op.gated ? 2 : 1, width = columns.size(), stride = op.out.stride[0];
  const float* bias = op.bias ? op.bias.at<float>(panels.begin * kPanel) : nullptr;
  float* out = op.out.at<float>(rows.begin, columns.begin);
  with_constant<kActivations>(static_cast<int>(op.activation) + 1, [&](auto number) {
    constexpr auto kActivation = static_cast<Activation>(number - 1);
    for (int64_t row = 0; row < rows.size(); ++row, sums += kGroupWidth, out += stride) {
      const auto biased = [&](int64_t i) {
        return bias ? load(sums + i) + load(bias + i) : load(sums + i);
      };
      for (int64_t column = 0; column < width; column += kLanes) {
        const int64_t i = column + (span - 1) * (column & -kPanel);
        const Vec y = activate(kActivation, biased(i));
        store(out + column, span == 2 ? y * biased(i + kPanel) : y, width - column);
      }
    }
  });
}

template <class Format>
int64_t steps_in_pass(const Format& format) {
  return ceil_div(format.steps, ceil_div(format.steps * format.step_bytes, kPassBytes));
}

template <class Format>
void multiply_streams(const Linear& op, Block block, int64_t first_row, Range panels) {
  constexpr int kFewRows = Format::kFewRows;
  constexpr int64_t kGroups = 128 / kFewRows;  // Whose sums wait to be finished together.
  alignas(kCacheLine) float sums[kGroups][kFewRows][kGroupWidth], own[kFewRows][kGroupWidth];
  const Format format(op, block);
  const int64_t panel_bytes = op.weight.stride[0] * size_of(op.weight.dtype);
  const int64_t pass = steps_in_pass(format);

  for (int64_t first = panels.begin; first < panels.end; first += kGroups * kTilePanels) {
    const int64_t count = std::min(kGroups * kTilePanels, panels.end - first);
    const int64_t length = ceil_div(count, kTilePanels);
    for (int64_t i = 0; i < length; ++i) {
      const int64_t streams = ceil_div(count - i, length);
      for (int64_t step = 0; step < format.steps; step += pass) {
        const Range steps{step, std::min(step + pass, format.steps)};
        const char* weights = op.weight.at(first + i) + step * format.step_bytes;
        format.multiply({own[0],
                         {0, block.rows},
                         streams,
                         steps,
                         weights,
                         length * panel_bytes,
                         weights + kStreamAhead,
                         steps.size() * format.step_bytes,
                         0,
                         1});
      }
      for (int64_t stream = 0, p = i; stream < streams; ++stream, p += length) {
        for (int64_t r = 0; r < block.rows; ++r) {
          std::memcpy(sums[p / kTilePanels][r] + p % kTilePanels * kPanel, own[r] + stream * kPanel,
                      kPanel * sizeof(float));
        }
      }
    }
    for (int64_t p = 0; p < count; p += kTilePanels) {
      const Range group{first + p, first + std::min(p + kTilePanels, count)};
      finish(op, sums[p / kTilePanels][0], {first_row, first_row + block.rows}, group);
    }
  }
}

template <class Format>
void multiply_blocked(const Linear& op, Block block, int64_t first_row, Panels panels) {
  static_assert(kBlockRows % Format::kRowUnit == 0);
  if constexpr (Format::kFewRows > 0) {
    if (block.rows <= Format::kFewRows)
      return multiply_streams<Format>(op, block, first_row, panels);
  }
  alignas(kCacheLine) float sums[kBlockRows * kGroupWidth];
  const Format format(op, block);
  const int64_t panel_bytes = op.weight.stride[0] * size_of(op.weight.dtype);
  const int64_t pass = steps_in_pass(format);

  const int64_t units = ceil_div(block.rows, Format::kRowUnit);
  const int bands = ceil_div(block.rows, Format::kRows);
  int64_t cuts[kBlockRows + 1];
  for (int i = 0; i <= bands; ++i) {
    cuts[i] = std::min(split(units, bands, i).begin * Format::kRowUnit, block.rows);
  }

  for (int64_t first = panels.begin; first < panels.end; first += kTilePanels) {
    const Range group{first, std::min(first + kTilePanels, panels.end)};
    for (int64_t step = 0; step < format.steps; step += pass) {
      const Range steps{step, std::min(step + pass, format.steps)};
      const int64_t bytes = steps.size() * format.step_bytes;
      const bool last = steps.end == format.steps;
      const char* weights = op.weight.at(first) + step * format.step_bytes;
      const char* next = !last                                   ? weights + bytes
                         : group.end < panels.end || panels.more ? op.weight.at(group.end)
                                                                 : weights;
      for (int i = 0; i < bands; ++i) {
        const Range rows{cuts[i], cuts[i + 1]};
        const Range outputs{first_row + rows.begin, first_row + rows.end};
        float* own = sums + rows.begin * kGroupWidth;
        if (last) fetch_outputs(op, outputs, columns_of(op, group));
        format.multiply(
            {own, rows, group.size(), steps, weights, panel_bytes, next, bytes, i, bands});
        if (last) finish(op, own, outputs, group);
      }
    }
  }
}

// Prepares `part` of a block whose rows are `all`. Row r of those has the input input_of(r).
template <class InputOf>
void prepare_block(const Product& product, const Linear& op, Block block, Range all, Range part,
                   InputOf input_of) {
  const float* x[kBlockRows];
  for (int64_t row = part.begin; row < part.end; ++row) x[row - all.begin] = input_of(row);
  product.prepare(op, block, {part.begin - all.begin, part.end - all.begin}, x);
}

template <class Format>
Product product_of() {
  const auto bytes = [](const Linear& op, int64_t rows) {
    return Format(op, {nullptr, rows}).bytes();
  };
  const auto prepare = [](const Linear& op, Block block, Range rows, const float* const* x) {
    const Format format(op, block);
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      format.prepare(r, x[r], x[std::min(r + 1, rows.end - 1)]);
    }
  };
  return {bytes, prepare, multiply_blocked<Format>};
}

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
