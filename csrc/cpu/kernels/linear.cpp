// out = activation(x @ weight.T + bias), on weights that stay at their stored width.
//
// Weights are packed in panels of 16 outputs (core/layer_ops.h). Threads split rows and panels,
// never K, and blocked.h walks each one's share. Here are the formats that widen to float32 in
// registers; linear_integer.cpp has the others.
#include "cpu/kernels/floats.h"

namespace octavo::cpu {
namespace {

// Inputs that are used where they lie.
struct FloatInputs {
  const float* x;
  int64_t x_stride, depth;

  FloatInputs(const Linear& op, Range rows)
      : x(op.x.at<float>(rows.begin)), x_stride(op.x.stride[0]), depth(op.x.shape[1]) {}
};

// A step is a pair of k.
template <class W>
struct Floats : FloatInputs {
  using FloatInputs::FloatInputs;

  const int64_t steps = ceil_div(depth, 2), step_bytes = 2 * kPanel * sizeof(W);

  template <int Rows, int Panels>
  __attribute__((noinline)) void multiply(TileWork work) const {
    Tile<Rows, Panels> tile;
    const int64_t k = 2 * work.steps.begin, count = std::min(2 * work.steps.end, depth) - k;
    if (k) tile.read(work.sums, kGroupWidth);
    add_terms<W>(tile, x + work.row * x_stride + k, x_stride, count, work.weights, work.panel_bytes,
                 work.ahead);
    tile.write(work.sums, kGroupWidth);
  }
};

// A step is a group, whose sums are scaled as they leave the registers.
struct ScaledFloats : FloatInputs {
  const int64_t steps, step_bytes, group_size;

  ScaledFloats(const Linear& op, Range rows)
      : FloatInputs(op, rows),
        steps(op.weight.shape[1]),
        step_bytes(op.weight.shape[2]),
        group_size(packed_group_size(op.weight, op.encoding)) {}

  template <int Rows, int Panels>
  __attribute__((noinline)) void multiply(TileWork work) const {
    work.ahead.step = ceil_div(work.ahead.step, 2);  // A pair of k is half a cache line.
    const char* w = work.weights;
    for (int64_t group = work.steps.begin; group < work.steps.end; ++group, w += step_bytes) {
      Tile<Rows, Panels> tile;
      const int64_t k = group * group_size;
      unroll<2>([&](int) { work.ahead.fetch<Panels>(work.panel_bytes); });
      add_terms<E4M3>(tile, x + work.row * x_stride + k, x_stride, std::min(group_size, depth - k),
                      w + kScaleBytes, work.panel_bytes, work.ahead);
      unroll<tile.kVecs>([&](int v) OCTAVO_INLINE {
        const char* scales = w + v / kPanelVecs * work.panel_bytes + v % kPanelVecs * sizeof(Vec);
        const Vec scale = load_bits<Vec>(scales) * kLoadScale<E4M3>;
        unroll<Rows>([&](int r) OCTAVO_INLINE {
          float* sum = work.sums + r * kGroupWidth + v * kLanes;
          store(sum, fma(tile.sums[r][v], scale, group ? load(sum) : Vec{}));
        });
      });
    }
  }
};

}  // namespace

inline namespace OCTAVO_LEVEL {

void multiply_block(const Linear& op, Range rows, Range panels) {
  if (op.encoding == Encoding::plain) {
    return with_float_type(op.weight.dtype, [&](auto type) {
      multiply_blocked<Floats<decltype(type)>>(op, rows, panels);
    });
  }
  if (op.encoding == Encoding::e4m3) return multiply_blocked<ScaledFloats>(op, rows, panels);
  if constexpr (kLevel == Level::avx512) {
    if (current_level() == Level::avx512_vnni) {
      return multiply_integers<Level::avx512_vnni>(op, rows, panels);
    }
  }
  multiply_integers<kLevel>(op, rows, panels);
}

}  // namespace OCTAVO_LEVEL

template <>
void kernel<kLevel>(const Linear& op, Thread& thread) {
  // A task is one block of rows by one panel of outputs, which takes two panels of gated weights.
  const int64_t tokens = thread.tokens(op.x.shape[0]), blocks = ceil_div(tokens, kBlockRows);
  const int64_t span = op.gated ? 2 : 1, columns = op.weight.shape[0] / span;
  const Range tasks = thread.share(blocks * columns);
  for (int64_t task = tasks.begin; task < tasks.end;) {
    const int64_t first = task % columns, count = std::min(columns - first, tasks.end - task);
    multiply_block(op, split(tokens, blocks, task / columns),
                   {first * span, (first + count) * span});
    task += count;
  }
}

}  // namespace octavo::cpu
