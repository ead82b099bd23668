// Products with weights that widen to float32 in registers: plain floats, and scaled FP8.
#include "cpu/products/floats.h"

#include "cpu/block_steps.h"

namespace octavo::cpu {
namespace {

// A step is a pair of k. Inputs are copied to a fixed stride, so that one register addresses all
// the rows of a tall tile.
template <class W>
class Floats {
 public:
  static constexpr int kRows = kTallRows, kRowUnit = 1, kFewRows = 2;
  static constexpr int64_t step_bytes = 2 * kPanel * sizeof(W);
  const int64_t steps;

  Floats(const Linear& op, Block block)
      : steps(ceil_div(op.x.shape[1], 2)),
        depth_(op.x.shape[1]),
        pass_depth_(2 * steps_in_pass(*this)),
        pass_size_(block.rows * kStride),
        inputs_(reinterpret_cast<float*>(block.data)) {}

  int64_t bytes() const { return ceil_div(depth_, pass_depth_) * pass_size_ * sizeof(float); }

  void prepare(int64_t row, const float* x, const float*) const {
    for (int64_t k = 0; k < depth_; k += pass_depth_) {
      std::copy_n(x + k, std::min(pass_depth_, depth_ - k), at(row, k));
    }
  }

  void multiply(const Band& band) const { band.in_registers(*this); }

  template <int Rows, int Panels>
  OCTAVO_NOINLINE void multiply_tile(const TileWork& work) const {
    Tile<Rows, Panels> tile;
    const int64_t k = 2 * work.steps.begin, count = std::min(2 * work.steps.end, depth_) - k;
    if (k) tile.read(work.sums, kGroupWidth);
    Ahead ahead = work.ahead;
    add_terms<W>(tile, at(work.row, k), kStride, count, work.weights, work.panel_bytes, ahead);
    tile.write(work.sums, kGroupWidth);
  }

 private:
  static constexpr int64_t kStride = 2 * kPassBytes / step_bytes + kLineFloats;  // Odd lines.

  float* at(int64_t row, int64_t pass_start) const {
    return inputs_ + pass_start / pass_depth_ * pass_size_ + row * kStride;
  }

  const int64_t depth_, pass_depth_, pass_size_;
  float* const inputs_;  // [passes, rows, kStride]
};

// A step is a group, whose sums are scaled as they leave the registers.
struct ScaledFloats {
  static constexpr int kRows = kTileRows, kRowUnit = 1, kFewRows = 2;
  float* const x;
  const int64_t rows, depth, x_stride, steps, step_bytes, group_size;

  ScaledFloats(const Linear& op, Block block)
      : x(reinterpret_cast<float*>(block.data)),
        rows(block.rows),
        depth(op.x.shape[1]),
        x_stride(odd_lines(depth * sizeof(float)) / sizeof(float)),
        steps(op.weight.shape[1]),
        step_bytes(op.weight.shape[2]),
        group_size(packed_group_size(op.weight, op.encoding)) {}

  int64_t bytes() const { return rows * x_stride * sizeof(float); }

  void prepare(int64_t row, const float* source, const float*) const {
    std::copy_n(source, depth, x + row * x_stride);
  }

  void multiply(const Band& band) const { band.in_registers(*this); }

  template <int Rows, int Panels>
  OCTAVO_NOINLINE void multiply_tile(const TileWork& work) const {
    Ahead ahead = work.ahead;
    ahead.step = ceil_div(ahead.step, 2);  // A pair of k is half a cache line.
    const char* w = work.weights;
    for (int64_t group = work.steps.begin; group < work.steps.end; ++group, w += step_bytes) {
      Tile<Rows, Panels> tile;
      const int64_t k = group * group_size;
      unroll<2>([&](int) { ahead.fetch<Rows, Panels>(work.panel_bytes); });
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

template <>
Product float_product<kLevel>(const Linear& op) {
  if (has_blocks(op.encoding)) return block_float_product<kLevel>(op);
  if (op.encoding == Encoding::e4m3) return product_of<ScaledFloats>();
  return with_float_type(op.weight.dtype,
                         [](auto type) { return product_of<Floats<decltype(type)>>(); });
}

}  // namespace octavo::cpu
