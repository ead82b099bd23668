// The product with GGUF's block types that rounds nothing. The first band of a pass widens its
// weights to float32, and all the bands multiply by those.
#include "cpu/products/block_panels.h"
#include "cpu/products/floats.h"

namespace octavo::cpu {

template <>
void widen_step<kLevel>(BlockType type, const char* step, float* weights) {
  with_step_type(type, [&](auto like) {
    static constexpr BlockFormat kFormat = format_of(like());
    const StepReader<like()> reader(type, step);
    for (int i = 0; i < kFormat.weights / kGroupUnit * kPanelVecs; ++i) {
      const int unit = i / kPanelVecs, v = i % kPanelVecs;
      Words words[kUnitWords];
      unroll<kUnitWords>([&](auto w) { words[w] = (Words)reader.template bytes<w>(unit, v); });
      for (int first = 0; first < kGroupUnit; first += kFormat.group) {
        const int group = (unit * kGroupUnit + first) / kFormat.group;
        const Vec scale = reader.scale(group, v), minimum = reader.minimum(group, v);
#pragma GCC unroll 4
        for (int k = first; k < first + kFormat.group; ++k) {
          const Ints level = (Ints)(words[k / 4] >> k % 4 * 8 & 255) - kFormat.offset;
          store(weights + (unit * kGroupUnit + k) * kPanel + v * kLanes,
                scale * __builtin_convertvector(level, Vec) + minimum);
        }
      }
    }
  });
}

namespace {

class BlockFloats : public BlockSteps {
 public:
  static constexpr int kFewRows = 0;
  static constexpr int64_t kPassDepth = 256;

  BlockFloats(const Linear& op, Block block)
      : BlockSteps(op), op_(op), block_(block), stride_(odd_lines(depth * sizeof(float))) {}

  int64_t bytes() const { return block_.rows * stride_; }

  void prepare(int64_t row, const float* x, const float*) const {
    std::copy_n(in_packed_order(op_, x, depth), depth, inputs_of(row));
  }

  void multiply(const Band& band) const {
    const int64_t step_size = depth / steps * kPanel;
    for (int64_t p = 0; p < band.panels && band.index == 0; ++p) {
      for (int64_t i = 0; i < band.steps.size(); ++i) {
        const char* step = band.weights + p * band.panel_bytes + i * step_bytes;
        widen_step<kLevel>(type, step, widened_[p].weights + i * step_size);
      }
    }
    Band floats = band;
    floats.weights = floats.next = reinterpret_cast<const char*>(widened_);
    floats.panel_bytes = sizeof(Widened), floats.next_bytes = 0;
    floats.in_registers(*this);
    scale_sums(band, [](int64_t) { return 1.f; });
  }

  template <int Rows, int Panels>
  OCTAVO_NOINLINE void multiply_tile(const TileWork& work) const {
    Tile<Rows, Panels> tile;
    if (work.steps.begin) tile.read(work.sums, kGroupWidth);
    const int64_t step_depth = depth / steps;
    Ahead ahead = work.ahead;
    add_terms<float>(tile, inputs_of(work.row) + work.steps.begin * step_depth,
                     stride_ / sizeof(float), work.steps.size() * step_depth, work.weights,
                     work.panel_bytes, ahead);
    tile.write(work.sums, kGroupWidth);
  }

 private:
  struct Widened {
    float weights[kPassDepth * kPanel + kLineFloats];
  };

  float* inputs_of(int64_t row) const {
    return reinterpret_cast<float*>(block_.data + row * stride_);
  }

  const Linear& op_;
  const Block block_;
  const int64_t stride_;
  Widened* const widened_ = scratch<Widened>(kTilePanels);
};

int64_t steps_in_pass(const BlockFloats& format) { return format.steps_within(format.kPassDepth); }

}  // namespace

template <>
Product block_float_product<kLevel>(const Linear&) {
  return product_of<BlockFloats>();
}

}  // namespace octavo::cpu
