// Reads the panels of GGUF's block types (core/block_types.h) into vectors of outputs.
#pragma once

#include "cpu/block_steps.h"
#include "cpu/products/blocked.h"
#include "cpu/simd/dot.h"
#include "cpu/simd/fp8.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

// Calls body(type), with a compile-time constant whose steps are laid out as this type's are.
template <class Body>
inline auto with_step_type(BlockType type, Body body) {
  return with_block_type<kFirstCompact>(type, body);
}

// The scales, minimums and codes of one step, for each vector `v` of its panel's outputs.
template <BlockType Type>
class StepReader {
  static constexpr BlockFormat kFormat = format_of(Type);
  static constexpr StepLayout kLayout{kFormat};

 public:
  OCTAVO_INLINE StepReader(BlockType type, const char* step) : step_(step) {
    if constexpr (is_compact(Type)) {
      char* expanded = scratch<Expanded>(1)->bytes;
      const auto* blocks = reinterpret_cast<const uint8_t*>(std::exchange(step_, expanded));
      pack_step(type, expanded, blocks, format_of(type).bytes, kPanel);
    }
    unroll<kPanelVecs>([&](int v) OCTAVO_INLINE {
      const Half* halves = reinterpret_cast<const Half*>(step_) + v * kLanes;
      scales_[v] = kLayout.minimums ? load(halves) : Vec{};
      minimums_[v] = kFormat.minimums ? load(halves + kPanel) : Vec{};
    });
  }

  OCTAVO_INLINE Vec scale(int group, int v) const {
    const char* bytes = step_ + kLayout.scale_bytes + group * kPanel + v * kLanes;
    switch (kFormat.scale) {
      case Scale::half: return scales_[v];
      case Scale::e8m0: return (Vec)((Words)widened(bytes) << 23 & 0x7F800000);
      case Scale::e4m3: return load(reinterpret_cast<const E4M3*>(bytes)) * kLoadScale<E4M3>;
      default: return times(scales_[v], kShareBytes ? widened(bytes) & 15 : widened(bytes));
    }
  }

  OCTAVO_INLINE Vec minimum(int group, int v) const {
    if (!kFormat.minimums || kFormat.scale == Scale::half) return minimums_[v];
    const char* bytes = step_ + group * kPanel + v * kLanes;
    return times(minimums_[v], kShareBytes ? widened(bytes + kLayout.scale_bytes) >> 4 & 15
                                           : widened(bytes + kLayout.minimum_bytes));
  }

  // Of inputs 4 * Word to 4 * Word + 3 of a unit: each level plus the type's offset, as a byte.
  template <int Word>
  OCTAVO_INLINE Pairs bytes(int unit, int v) const {
    const char* lines = step_ + kLayout.codes + unit * kFormat.bits * kCacheLine;
    const Pairs codes = pieces<Word, 0>(lines + v * sizeof(Vec));
    if constexpr (kFormat.levels == Levels::even) return codes;
    constexpr uint64_t kLow = kFormat.table(0), kHigh = kFormat.table(8);
    static constexpr uint64_t kTable[] = {kLow, kHigh, kLow, kHigh, kLow, kHigh, kLow, kHigh};
    return look_up(load_bits<Pairs>(&kTable), codes);
  }

 private:
  static constexpr bool kShareBytes = kFormat.minimums && kLayout.minimum_bytes == kLayout.codes;

  struct Expanded {
    char bytes[kLayout.size];
  };

  static OCTAVO_INLINE Ints widened(const char* bytes) {
    Ints lanes{};
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = static_cast<int8_t>(bytes[lane]);
    return lanes;
  }

  static OCTAVO_INLINE Vec times(Vec x, Ints n) { return x * __builtin_convertvector(n, Vec); }

  template <int Word, int Bit>
  static OCTAVO_INLINE Pairs pieces(const char* lines) {
    constexpr Piece kPiece = piece_of(kFormat.bits, Word, Bit);
    const Words line = load_bits<Words>(lines + kPiece.line * kCacheLine);
    const Pairs piece = (Pairs)(line >> (kPiece.line_bit - Bit) & kPiece.mask());
    if constexpr (Bit + kPiece.count == kFormat.bits) {
      return piece;
    } else {
      return piece | pieces<Word, Bit + kPiece.count>(lines);
    }
  }

  const char* step_;
  Vec scales_[kPanelVecs], minimums_[kPanelVecs];
};

// What every format of blocks has: its steps, and the factors that end each panel.
class BlockSteps {
 public:
  static constexpr int kRows = kTileRows, kRowUnit = 1;
  const BlockType type;
  const int64_t steps, step_bytes, depth;

  explicit BlockSteps(const Linear& op)
      : type(type_of(op.encoding)),
        steps(steps_of(op.weight, type)),
        step_bytes(step_bytes_of(type)),
        depth(steps * format_of(type).weights) {}

  // How many steps make near-equal passes of about so many inputs.
  int64_t steps_within(int64_t inputs) const { return ceil_div(steps, ceil_div(depth, inputs)); }

 protected:
  // After the last pass, multiplies each sum by its output's factor and by row_factor(row).
  template <class RowFactor>
  void scale_sums(const Band& band, RowFactor row_factor) const {
    if (band.steps.end < steps) return;
    const char* factors = band.weights + band.steps.size() * step_bytes;
    for (int64_t r = 0; r < band.rows.size(); ++r) {
      const Vec own = splat(row_factor(band.rows.begin + r));
      for (int64_t p = 0; p < band.panels; ++p) {
        unroll<kPanelVecs>([&](int v) OCTAVO_INLINE {
          float* sum = band.sums + r * kGroupWidth + p * kPanel + v * kLanes;
          const Vec factor = load_bits<Vec>(factors + p * band.panel_bytes + v * sizeof(Vec));
          store(sum, load(sum) * own * factor);
        });
      }
    }
  }
};

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
