// Products with GGUF's block types, by integer dot products.
//
// Inputs are rounded with a scale for each row and each of the weights' groups. A group then adds
//
//   weight scale * (input scale * sum(level * input)) + minimum * sum(x)
//
// to an output. Dots take unsigned codes, so the inner sum starts from -offset * sum(input). It is
// exact, and groups are added in order, so a row's bits do not depend on its batch.
//
// A few rows multiply the codes as they come out of the panels. For more, the first band of a
// pass unpacks the weights into bytes and floats, and all the bands multiply by those. So a type
// costs some small loops, and the tall tiles do not know it.
#include "cpu/products/block_panels.h"
#include "cpu/products/integers.h"

namespace octavo::cpu {
namespace {

constexpr int64_t kUnpackedDepth = 1024;  // Of a pass. Its unpacked weights stay in L2.

// How many rows are multiplied without unpacking. Each is a loop to compile, so the rare types have
// fewer. The portable level has none: memory does not set its pace, and its loops would be huge.
constexpr int streamed_rows(BlockType type) {
  using T = BlockType;
  if (kLevel == Level::portable) return 0;
  for (const T common : {T::q4_0, T::q5_0, T::q8_0, T::q4_k, T::q5_k, T::q6_k, T::mxfp4}) {
    if (type == common) return 4;
  }
  return 2;
}

// The arithmetic that a type asks for, which is all that a tile needs to know of it.
template <class Dot, int Size, bool Minimums>
struct Groups {
  using Input = typename Dot::Input;
  using Sum = typename Dot::Sum;
  static constexpr int kWordSlices = sizeof(Input), kSlices = Size / 4 * kWordSlices;
  // A lane of 16-bit sums is added up by a dot product, which may as well multiply. So there an
  // input's scale is a whole number, up to kScales, of its row's factor.
  static constexpr bool kNarrow = !std::is_same_v<Sum, Ints>;
  static constexpr float kScales = 32767;

  // One row's inputs to a group.
  struct Inputs {
    Input rounded[Size];
    float start, scale;  // Or the bits of integers, which are broadcast in the same way.
    float sum;
  };

  // Fills `count` groups for codes with this offset, and returns the row's factor.
  static float round(Inputs* inputs, const float* x, int64_t count, int offset, const float* next) {
    offset -= Dot::kCodeOffset;
    const float row_peak = kNarrow ? peak_of(x, count * Size)[0] : 0;
    const Vec least_peak = splat(row_peak / kScales), inverse = splat(kScales / row_peak);
    for (Inputs* own = inputs; own != inputs + count; ++own, x += Size) {
      for (int i = 0; i < Size; i += kLineFloats, next += kLineFloats) __builtin_prefetch(next);
      if constexpr (kNarrow) {
        const Vec whole = min(peak_of(x, Size) * inverse + 1, splat(kScales));
        const Ints scale = __builtin_convertvector(whole, Ints);
        const Vec peak = __builtin_convertvector(scale, Vec) * least_peak;
        const Words sums = (Words)round_block(own->rounded, x, Size, peak).sums;
        // A lane has two sums: of each word's first two inputs, and of its last two.
        const Words placed = (sums & 0xFFFF) << (Words)(lane_numbers() & 2) * 8;
        const auto add = [](Words a, Words b) { return (Words)((Pairs)a + (Pairs)b); };
        const Pairs totals = (Pairs)across_lanes(placed, add), twice = (Pairs)(scale | scale << 16);
        own->start = ((Vec)(totals * static_cast<uint16_t>(-offset)))[0];
        own->scale = ((Vec)twice)[0];
        if (Minimums) own->sum = __builtin_convertvector(dot_shorts(totals, twice), Vec)[0];
      } else {
        const Rounded block = round_block(own->rounded, x, Size, peak_of(x, Size));
        const int total = sum_of(block.sums), start = -offset * total;
        store_bits(&own->start, start);
        own->scale = block.scale[0], own->sum = block.scale[0] * total;
      }
    }
    return kNarrow ? least_peak[0] / std::numeric_limits<Input>::max() : 1;
  }

  // Part `Index` of the slices that a word of four codes makes. See round_block.
  template <int Index>
  static OCTAVO_INLINE Pairs slice(Pairs codes) {
    return kWordSlices == 1 ? codes : Index % 2 ? codes >> 8 : codes & 255;
  }

  // Adds a group to a tile's sums. The weights are slices(i, v), scale(v) and minimum(v).
  template <int Rows, int Panels, class Slices, class Scale, class Minimum>
  static OCTAVO_INLINE void add(float* sums, const Inputs* x, int64_t row_bytes, Slices slices,
                                Scale scale, Minimum minimum) {
    constexpr int kVecs = Panels * kPanelVecs;
    const auto row = [&](int r) OCTAVO_INLINE {
      return reinterpret_cast<const Inputs*>(reinterpret_cast<const char*>(x) + r * row_bytes);
    };
    DotTile<Dot, Rows, Panels> tile;
    unroll<Rows * kVecs>([&](int i) OCTAVO_INLINE {
      tile.sums[i / kVecs][i % kVecs] = (Sum)splat(row(i / kVecs)->start);
    });
    tile.to_squares();
    tile.template add_words<kSlices>(x->rounded, row_bytes / sizeof(Input), slices);
    tile.to_rows();
    Vec scales[kVecs];
    unroll<kVecs>([&](int v) OCTAVO_INLINE { scales[v] = scale(v); });
    unroll<Rows>([&](int r) OCTAVO_INLINE {
      const Vec input = splat(row(r)->scale), total = splat(row(r)->sum);
      unroll<kVecs>([&](int v) OCTAVO_INLINE {
        const Vec dot = kNarrow ? floats(dot_shorts((Pairs)tile.sums[r][v], (Pairs)input))
                                : floats((Ints)tile.sums[r][v]) * input;
        float* sum = sums + r * kGroupWidth + v * kLanes;
        const Vec y = fma(dot, scales[v], load(sum));
        store(sum, Minimums ? fma(minimum(v), total, y) : y);
      });
      if (Rows > 2) asm volatile("" : : : "memory");  // Or GCC would spill the tile.
    });
  }

  // A panel's weights in a group, unpacked.
  struct Weights {
    float scales[1 + Minimums][kPanel];
    uint32_t slices[kSlices][kPanel];
  };

  // Adds `count` groups. Each panel's weights follow those of the one before.
  template <int Rows, int Panels>
  static OCTAVO_NOINLINE void add_all(float* sums, const Inputs* x, int64_t row_bytes,
                                      const Weights* weights, int64_t count, Ahead ahead,
                                      int64_t panel_bytes) {
    for (const Weights *w = weights, *end = w + count; w != end; ++w, ++x) {
      const auto own = [&](int v) OCTAVO_INLINE { return w + v / kPanelVecs * count; };
      const auto lane = [](int v) OCTAVO_INLINE { return v % kPanelVecs * kLanes; };
      ahead.fetch<kTileRows, Panels, 2>(panel_bytes);
      add<Rows, Panels>(
          sums, x, row_bytes,
          [&](int i, int v) OCTAVO_INLINE { return load_bits<Pairs>(own(v)->slices[i] + lane(v)); },
          [&](int v) OCTAVO_INLINE { return load(own(v)->scales[0] + lane(v)); },
          [&](int v) OCTAVO_INLINE { return load(own(v)->scales[Minimums] + lane(v)); });
    }
  }

  static OCTAVO_INLINE Vec floats(Ints x) { return __builtin_convertvector(x, Vec); }
};

template <BlockType Type>
class BlockIntegers : public BlockSteps {
  static constexpr BlockFormat kFormat = format_of(Type);
  // What is taken from each code, beyond the offset, and made up for in the minimum. It keeps the
  // sums of 5-bit codes within 16 bits, as the offsets do for all others that are below 128.
  static constexpr int kCentre = kFormat.minimums && kFormat.bits == 5 ? 16 : 0;
  static constexpr int kGroups = kFormat.groups();
  using G = Groups < BestDot<kFormat.offset<128 ? 4 : 8, false>, kFormat.group, kFormat.minimums>;
  using Inputs = typename G::Inputs;
  using Weights = typename G::Weights;

 public:
  static constexpr int kFewRows = streamed_rows(Type);

  BlockIntegers(const Linear& op, Block block)
      : BlockSteps(op),
        op_(op),
        block_(block),
        row_bytes_(odd_lines(steps * kGroups * sizeof(Inputs) + sizeof(float))) {}

  int64_t bytes() const { return block_.rows * row_bytes_; }
  bool streams() const { return block_.rows <= kFewRows; }

  void prepare(int64_t row, const float* x, const float* next) const {
    factor_of(row) = G::round(inputs_of(row, 0), in_packed_order(op_, x, depth), steps * kGroups,
                              kFormat.offset + kCentre, next);
  }

  void multiply(const Band& band) const {
    if (band.steps.begin == 0) std::fill_n(band.sums, band.rows.size() * kGroupWidth, 0.f);
    if (!streams()) {
      multiply_unpacked(band);
    } else if constexpr (kFewRows > 0) {
      with_constant<kFewRows>(block_.rows, [&](auto rows) { stream<rows()>(band); });
    }
    scale_sums(band, [&](int64_t row) { return factor_of(row); });
  }

 private:
  // Calls body(group, slices, scale, minimum) for each group of a step. See Groups::add.
  template <class Body>
  OCTAVO_INLINE void for_each_group(const char* step, Body body) const {
    constexpr int kParts = kGroupUnit / kFormat.group;
    const StepReader<Type> reader(type, step);
#pragma GCC unroll 1
    for (int unit = 0; unit < kGroups / kParts; ++unit) {
      unroll<kParts>([&](auto part) OCTAVO_INLINE {
        const int group = unit * kParts + part;
        const auto slices = [&](auto i, int v) OCTAVO_INLINE {
          constexpr int kSlice = decltype(part)::value * G::kSlices + decltype(i)::value;
          return G::template slice<kSlice>(reader.template bytes<kSlice / G::kWordSlices>(unit, v));
        };
        const auto scale = [&](int v) OCTAVO_INLINE { return reader.scale(group, v); };
        body(group, slices, scale, [&](int v) OCTAVO_INLINE {
          const Vec minimum = reader.minimum(group, v);
          return kCentre ? fma(scale(v), splat(kCentre), minimum) : minimum;
        });
      });
    }
  }

  template <int Rows>
  OCTAVO_NOINLINE void stream(const Band band) const {
    const int64_t size = is_compact(Type) ? step_bytes : step_bytes_of(Type);
    const int64_t share = ceil_div(size, kGroups), row_bytes = row_bytes_;
    const Inputs* inputs = inputs_of(0, band.steps.begin);
    for (int64_t i = 0; i < band.steps.size(); ++i, inputs += kGroups) {
      const char* next = band.next + i * size;
      int64_t turn = 0;
#pragma GCC unroll 1
      for (int64_t p = 0; p < band.panels; ++p) {
        const char* step = band.weights + p * band.panel_bytes + i * size;
        for_each_group(step, [&](int group, auto... weights) OCTAVO_INLINE {
          // The panels take turns, even within a step: memory is quicker with several streams.
          const char* lines = next + turn * band.panel_bytes;
          for (int64_t b = 0; b < share; b += kCacheLine) __builtin_prefetch(lines + b);
          if (++turn == band.panels) turn = 0, next += share;
          G::template add<Rows, 1>(band.sums + p * kPanel, inputs + group, row_bytes, weights...);
        });
      }
    }
  }

  OCTAVO_NOINLINE void unpack(const Band band, Weights* weights) const {
    for (int64_t p = 0; p < band.panels; ++p) {
      for (int64_t i = 0; i < band.steps.size(); ++i, weights += kGroups) {
        const char* step = band.weights + p * band.panel_bytes + i * step_bytes;
        for_each_group(step, [&](int group, auto slices, auto scale, auto minimum) OCTAVO_INLINE {
          Weights& own = weights[group];
#pragma GCC unroll 1
          for (int v = 0; v < kPanelVecs; ++v) {
            Pairs all[G::kSlices];
            unroll<G::kSlices>([&](auto s) OCTAVO_INLINE { all[s] = slices(s, v); });
            if (kFormat.minimums) store(own.scales[kFormat.minimums] + v * kLanes, minimum(v));
            store(own.scales[0] + v * kLanes, scale(v));
            unroll<G::kSlices>(
                [&](int s) OCTAVO_INLINE { store_bits(own.slices[s] + v * kLanes, all[s]); });
          }
        });
      }
    }
  }

  void multiply_unpacked(const Band& band) const {
    const int64_t count = band.steps.size() * kGroups;
    Weights* weights = scratch<Weights>(kTilePanels * count);
    if (band.index == 0) unpack(band, weights);
    const Inputs* x = inputs_of(band.rows.begin, band.steps.begin);
    // Bands are near-equal, so none is lower than half a tile.
    constexpr int kBelow = std::min((kRows - 1) / 2, kFewRows);
    with_constant<kRows - kBelow>(band.rows.size() - kBelow, [&](auto extra) {
      const auto multiply = [&](auto panels, int64_t first) {
        constexpr int kHeight = kBelow + decltype(extra)::value, kPanels = decltype(panels)::value;
        TileWork work = band.tile<kPanels>(first);
        work.ahead.step = ceil_div(work.ahead.step * step_bytes, 2 * kCacheLine * kGroups);
        G::template add_all<kHeight, kPanels>(work.sums, x, row_bytes_, weights + first * count,
                                              count, work.ahead, band.panel_bytes);
      };
      constexpr int kWidest = std::min(kTilePanels, kAccumulators / (kRows * kPanelVecs));
      if (band.panels == kWidest) return multiply(std::integral_constant<int, kWidest>{}, 0);
      for (int64_t p = 0; p < band.panels; ++p) multiply(std::integral_constant<int, 1>{}, p);
    });
  }

  Inputs* inputs_of(int64_t row, int64_t step) const {
    return reinterpret_cast<Inputs*>(block_.data + row * row_bytes_) + step * kGroups;
  }
  float& factor_of(int64_t row) const { return *reinterpret_cast<float*>(inputs_of(row, steps)); }

  const Linear& op_;
  const Block block_;
  const int64_t row_bytes_;
};

template <BlockType Type>
int64_t steps_in_pass(const BlockIntegers<Type>& format) {
  return format.streams() ? format.steps : format.steps_within(kUnpackedDepth);
}

}  // namespace

template <>
Product block_integer_product<kLevel>(const Linear& op) {
  return with_step_type(type_of(op.encoding),
                        [](auto like) { return product_of<BlockIntegers<like()>>(); });
}

}  // namespace octavo::cpu
