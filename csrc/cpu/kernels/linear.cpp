// out = activation(x @ weight.T + bias), on weights that stay at their stored width.
//
// Weights are packed in panels of 16 outputs (core/layer_ops.h) and widened in registers. Threads
// split rows and panels, never K. Each works through its share a group of four panels at a time:
// the group's weights come from memory once and then serve every row from the L2 cache, while
// prefetches spread evenly over that work fetch the next group. With one row this is a GEMV that
// reads four streams at once; with many, memory hides behind the arithmetic.
#include "cpu/simd/math.h"
#include "cpu/simd/tile.h"

namespace octavo::cpu {
namespace {

constexpr int64_t kGroupWidth = kTilePanels * kPanel;
constexpr int64_t kBlockRows = 40 * kTileRows;  // Bounds the sums that wait on the stack.
constexpr int64_t kBlockDepth = 1024;           // Two groups this deep fit in any L2.

// Columns from `column` on of row k + Odd of a panel, given the address of its even row k.
template <int Odd, class W>
inline Vec load_weights(const W* pair, int column) {
  if constexpr (std::is_same_v<W, BFloat>) {
    const Words both = load_bits<Words>(pair + 2 * column);
    return (Vec)(Odd ? both & 0xFFFF0000 : both << 16);
  } else {
    return load(pair + Odd * kPanel + column);
  }
}

// Where a tile prefetches: `step` bytes further on for each pair of k.
struct Ahead {
  const char* address;
  int64_t step;
};

template <class TileType, class W>
__attribute__((noinline)) void multiply(float* sums, bool resume, const float* x, int64_t x_stride,
                                        const W* w, int64_t panel_stride, int64_t depth,
                                        Ahead ahead) {
  TileType tile;
  if (resume) tile.read(sums, kGroupWidth);
  const auto even = [&](int p, int c) { return load_weights<0>(w + p * panel_stride, c); };
  const auto odd = [&](int p, int c) { return load_weights<1>(w + p * panel_stride, c); };
  for (const float* end = x + depth / 2 * 2; x != end; x += 2, w += 2 * kPanel) {
    unroll<TileType::kPanels>([&](int p) {
      const char* next = ahead.address + p * panel_stride * sizeof(W);
      __builtin_prefetch(next, 0, 2);
      if (sizeof(W) == 4) __builtin_prefetch(next + kCacheLine, 0, 2);
    });
    ahead.address += ahead.step;
    tile.add(x, x_stride, even);
    asm("" : "+r"(w));  // Load again for the odd row: keeping the bits would spill the tile.
    tile.add(x + 1, x_stride, odd);
  }
  if (depth % 2) tile.add(x, x_stride, even);
  tile.write(sums, kGroupWidth);
}

// Adds the bias to a group's sums, applies the activation and writes them out.
void finish(const Linear& op, const float* sums, Range rows, Range panels) {
  const int64_t span = op.gated ? 2 : 1, width = op.out.shape[1];
  const float* bias = op.bias ? op.bias.at<float>(panels.begin * kPanel) : nullptr;
  const Activation activation = op.activation;
  for (int64_t row = rows.begin; row < rows.end; ++row, sums += kGroupWidth) {
    const auto biased = [&](int64_t i) {
      return bias ? load(sums + i) + load(bias + i) : load(sums + i);
    };
    float* out = op.out.at<float>(row);
    int64_t column = panels.begin / span * kPanel;
    for (int64_t panel = 0; panel < panels.size(); panel += span) {
      for (int lane = 0; lane < kPanel && column < width; lane += kLanes, column += kLanes) {
        const Vec y = activate(activation, biased(panel * kPanel + lane));
        store(out + column, span == 2 ? y * biased((panel + 1) * kPanel + lane) : y,
              width - column);
      }
    }
  }
}

template <class W>
void multiply_block(const Linear& op, Range rows, Range panels) {
  alignas(kCacheLine) float sums[kBlockRows * kGroupWidth];
  const int64_t depth = op.x.shape[1], panel_stride = op.weight.shape[1] * kPanel;
  const int64_t tiles = ceil_div(rows.size(), kTileRows);
  const int64_t passes = ceil_div(depth, kBlockDepth), pass_depth = ceil_div(depth, 2 * passes) * 2;
  const int64_t step = ceil_div(2 * kPanel * sizeof(W), tiles);

  for (int64_t first = panels.begin; first < panels.end; first += kTilePanels) {
    const Range group{first, std::min(first + kTilePanels, panels.end)};
    for (int64_t k = 0; k < depth; k += pass_depth) {
      const int64_t count = std::min(pass_depth, depth - k);
      const W* weights = op.weight.at<W>(first, k);
      const W* next = k + count < depth        ? weights + count * kPanel
                      : group.end < panels.end ? op.weight.at<W>(group.end)
                                               : weights;
      for (int64_t t = 0; t < tiles; ++t) {
        const Range part = split(rows.size(), tiles, t);
        const float* x = op.x.at<float>(rows.begin + part.begin, k);
        for_each_tile(part.size(), group.size(), [&](auto shape, int64_t p) {
          const auto* ahead =
              reinterpret_cast<const char*>(next + p * panel_stride + count * t / tiles * kPanel);
          multiply<typename decltype(shape)::Type>(
              sums + part.begin * kGroupWidth + p * kPanel, k > 0, x, op.x.stride[0],
              weights + p * panel_stride, panel_stride, count, {ahead, step});
        });
      }
    }
    finish(op, sums, rows, group);
  }
}

}  // namespace

template <>
void kernel<kLevel>(const Linear& op, Thread& thread) {
  // A task is one block of rows by one panel of outputs, which takes two panels of gated weights.
  const int64_t tokens = thread.tokens(op.x.shape[0]), blocks = ceil_div(tokens, kBlockRows);
  const int64_t span = op.gated ? 2 : 1, columns = op.weight.shape[0] / span;
  const Range tasks = thread.share(blocks * columns);
  for (int64_t task = tasks.begin; task < tasks.end;) {
    const int64_t first = task % columns, count = std::min(columns - first, tasks.end - task);
    with_float_type(op.weight.dtype, [&](auto type) {
      multiply_block<decltype(type)>(op, split(tokens, blocks, task / columns),
                                     {first * span, (first + count) * span});
    });
    task += count;
  }
}

}  // namespace octavo::cpu
