// Quantising weights as they load. Threads split rows. No sum's order depends on the level or on a
// row's place, so a row rounds alike on any machine and in any matrix.
#include <vector>

#include "core/packing_ops.h"
#include "cpu/simd/hadamard.h"

namespace octavo::cpu {
namespace {

constexpr float kTiny = 1e-20f;  // Keeps the scale of a row of zeros from being zero.
constexpr float kTop = 15;       // The largest 4-bit code.
// Adding this rounds a small float to the nearest integer, which is then the sum's lowest bits.
constexpr float kRounder = 3 << 22;

inline Vec nearest(Vec x) { return x + kRounder - kRounder; }

// Beyond the end of the row, lanes are zero.
template <class T>
inline Vec load_padded(const T* row, int64_t column, int64_t depth) {
  return column < depth ? load(row + column, depth - column) : Vec{};
}

template <class T>
void round_rotated(const RoundRotated& op, int64_t row, float* rotated) {
  const T* const x = op.x.at<T>(row);
  const int64_t depth = op.x.shape[1], padded = op.values.shape[1];
  Vec peak = splat(kTiny), poison{};  // max() may drop a NaN, which must reach the scale.
  for (int64_t k = 0; k < padded; k += kGroupUnit) {
    Vec unit[kUnitVecs];
    unroll<kUnitVecs>([&](int v) { unit[v] = load_padded(x, k + v * kLanes, depth); });
    hadamard(unit);
    poison += unit[0] * 0.0f;
    unroll<kUnitVecs>([&](int v) {
      const Vec value = unit[v] * (1.0f / kGroupUnit);
      peak = max(peak, max(value, -value));
      store(rotated + k + v * kLanes, value);
    });
  }
  const float scale = max_of(peak) / 127 + sum_of(poison);
  *op.scales.at<float>(row) = scale;
  uint8_t* __restrict const values = op.values.at<uint8_t>(row);
  for (int64_t k = 0; k < padded; ++k) {
    const float sum = rotated[k] / scale + kRounder;
    values[k] = load_bits<uint32_t>(&sum);
  }
}

// A 4-bit grid for each of kLanes groups.
struct Grids {
  Vec inverse, zero;
  Vec scale = {}, kept = {};  // The least-squares scale, and how much of the energy it keeps.

  // The nearest code, less the zero point.
  Vec level(Vec x) const { return nearest(min(max(x * inverse, -zero), kTop - zero)); }
};

// The sum of level * x over every Stride-th weight of a group, as a tree. Adds to `squares` too.
template <int Stride = 1>
inline OCTAVO_INLINE Vec match(const Grids& grids, const Vec* x, Vec& squares) {
  if constexpr (Stride == kGroupUnit) {
    const Vec level = grids.level(*x);
    squares = fma(level, level, squares);  // Small integers, so exact in any order.
    return level * *x;
  } else {
    Vec others{};  // Two short chains of additions, in the place of a long one.
    const Vec a = match<2 * Stride>(grids, x, squares);
    const Vec b = match<2 * Stride>(grids, x + Stride, Stride == 1 ? others : squares);
    if (Stride == 1) squares += others;
    return a + b;
  }
}

// Each lane of `x` holds a group.
Grids best_grids(const Vec (&x)[kGroupUnit], const Tensor& extra_steps) {
  Vec low{}, high{};
  for (const Vec weights : x) low = min(low, weights), high = max(high, weights);
  const Vec range = max(high - low, splat(kTiny)), middle = (low + high) / 2;
  Grids best{};
  for (int64_t i = 0; i < extra_steps.shape[0]; ++i) {
    const Vec inverse = (kTop + *extra_steps.at<float>(i)) / range;
    Grids tried{inverse, nearest(min(max(kTop / 2 - middle * inverse, Vec{}), splat(kTop)))};
    Vec squares{};
    const Vec matched = match(tried, x, squares);
    tried.scale = matched / max(squares, splat(1));
    tried.kept = matched * tried.scale;
    if (i == 0) best = tried;
    const Ints better = tried.kept > best.kept;
    best = {better ? tried.inverse : best.inverse, better ? tried.zero : best.zero,
            better ? tried.scale : best.scale, better ? tried.kept : best.kept};
  }
  return best;
}

// One group of each of up to kLanes rows.
template <class T>
void round_groups(const RoundInt4& op, Range rows, int64_t group) {
  const int64_t first = group * kGroupUnit, depth = op.x.shape[1];
  float by_row[kLanes][kGroupUnit];
  for (int lane = 0; lane < kLanes; ++lane) {
    const T* const row = op.x.at<T>(std::min(rows.begin + lane, rows.end - 1));
    unroll<kUnitVecs>([&](int v) {
      store(by_row[lane] + v * kLanes, load_padded(row, first + v * kLanes, depth));
    });
  }
  float by_column[kGroupUnit][kLanes];
  for (int k = 0; k < kGroupUnit; ++k) {
    for (int lane = 0; lane < kLanes; ++lane) by_column[k][lane] = by_row[lane][k];
  }
  Vec x[kGroupUnit];
  std::memcpy(x, by_column, sizeof x);

  const Grids best = best_grids(x, op.extra_steps);
  for (int lane = 0; lane < rows.size(); ++lane) {
    const int64_t row = rows.begin + lane;
    const Grids own{splat(best.inverse[lane]), splat(best.zero[lane])};
    *op.scales.at<float>(row, group) = best.scale[lane];
    *op.zero_points.at<uint8_t>(row, group) = best.zero[lane];
    uint32_t codes[kGroupUnit];
    unroll<kUnitVecs>([&](int v) {
      const Vec level = own.level(load(by_row[lane] + v * kLanes));
      store_bits(codes + v * kLanes, level + own.zero + kRounder);
    });
    std::copy_n(codes, kGroupUnit, op.codes.at<uint8_t>(row, first));
  }
}

}  // namespace

template <>
void kernel<kLevel>(const RoundRotated& op, Thread& thread) {
  std::vector<float> rotated(op.values.shape[1]);
  const Range rows = thread.share(op.x.shape[0]);
  with_float_type(op.x.dtype, [&](auto type) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      round_rotated<decltype(type)>(op, row, rotated.data());
    }
  });
}

template <>
void kernel<kLevel>(const RoundInt4& op, Thread& thread) {
  const Range rows = thread.share(op.x.shape[0]);
  with_float_type(op.x.dtype, [&](auto type) {
    for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
      for (int64_t group = 0; group < op.scales.shape[1]; ++group) {
        round_groups<decltype(type)>(op, {row, std::min(row + kLanes, rows.end)}, group);
      }
    }
  });
}

}  // namespace octavo::cpu
