// out = activation(x @ weight.T + bias), on weights that stay at their stored width.
//
// Weights are packed in panels of 16 outputs (core/layer_ops.h). Threads split rows and panels,
// never K, and blocked.h walks each one's share. Here are the formats that widen to float32 in
// registers; linear_integer.cpp has the others.
#include "cpu/kernels/floats.h"

namespace octavo::cpu {
namespace {

// A step is a pair of k. Inputs are copied to a fixed stride, so that one register addresses all
// the rows of a tall tile.
template <class W>
class Floats {
 public:
  static constexpr int kRows = kTallRows;
  static constexpr int64_t step_bytes = 2 * kPanel * sizeof(W);
  const int64_t steps;

  Floats(const Linear& op, Range rows)
      : steps(ceil_div(op.x.shape[1], 2)),
        depth_(op.x.shape[1]),
        pass_depth_(2 * steps_in_pass(*this)),
        pass_size_(rows.size() * kStride),
        inputs_(scratch<float>(ceil_div(depth_, pass_depth_) * pass_size_)) {
    for (int64_t r = 0; r < rows.size(); ++r) {
      for (int64_t k = 0; k < depth_; k += pass_depth_) {
        std::copy_n(op.x.at<float>(rows.begin + r) + k, std::min(pass_depth_, depth_ - k),
                    at(r, k));
      }
    }
  }

  template <int Rows, int Panels>
  OCTAVO_NOINLINE void multiply(const TileWork& work) const {
    Tile<Rows, Panels> tile;
    const int64_t k = 2 * work.steps.begin, count = std::min(2 * work.steps.end, depth_) - k;
    if (k) tile.read(work.sums, kGroupWidth);
    Ahead ahead = work.ahead;
    add_terms<W>(tile, at(work.row, k), kStride, count, work.weights, work.panel_bytes, ahead);
    tile.write(work.sums, kGroupWidth);
  }

 private:
  // An odd number of lines, so that a tile's rows do not compete for one set of the cache.
  static constexpr int64_t kStride = 2 * kPassBytes / step_bytes + kLineFloats;

  float* at(int64_t row, int64_t pass_start) const {
    return inputs_ + pass_start / pass_depth_ * pass_size_ + row * kStride;
  }

  const int64_t depth_, pass_depth_, pass_size_;
  float* const inputs_;  // [passes, rows, kStride]
};

// A step is a group, whose sums are scaled as they leave the registers.
struct ScaledFloats {
  static constexpr int kRows = kTileRows;
  const float* x;
  const int64_t x_stride, depth, steps, step_bytes, group_size;

  ScaledFloats(const Linear& op, Range rows)
      : x(op.x.at<float>(rows.begin)),
        x_stride(op.x.stride[0]),
        depth(op.x.shape[1]),
        steps(op.weight.shape[1]),
        step_bytes(op.weight.shape[2]),
        group_size(packed_group_size(op.weight, op.encoding)) {}

  template <int Rows, int Panels>
  OCTAVO_NOINLINE void multiply(const TileWork& work) const {
    Ahead ahead = work.ahead;
    ahead.step = ceil_div(ahead.step, 2);  // A pair of k is half a cache line.
    const char* w = work.weights;
    for (int64_t group = work.steps.begin; group < work.steps.end; ++group, w += step_bytes) {
      Tile<Rows, Panels> tile;
      const int64_t k = group * group_size;
      unroll<2>([&](int) { ahead.fetch<Tile<Rows, Panels>>(work.panel_bytes); });
      add_terms<E4M3>(tile, x + work.row * x_stride + k, x_stride, std::min(group_size, depth - k),
                      w + kScaleBytes, work.panel_bytes, ahead);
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
