// Half-open ranges of indices, and cutting work into them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace octavo::cpu {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// Its size is negative or zero if they share nothing.
constexpr Range intersect(Range a, Range b) {
  return {std::max(a.begin, b.begin), std::min(a.end, b.end)};
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t unit) { return ceil_div(a, unit) * unit; }

// Part `index` of [0, total) cut into `parts` near-equal parts.
constexpr Range split(int64_t total, int64_t parts, int64_t index) {
  return {ceil_div(total * index, parts), ceil_div(total * (index + 1), parts)};
}

}  // namespace octavo::cpu
