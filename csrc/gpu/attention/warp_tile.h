// One warp's online softmax on tensor cores: kStrips x 16 rows against kKeys keys at a time.
//
// Everything is in the layout of mma's accumulator. Of each strip a lane has two rows (its
// `half`s), and of each 8 columns it has two. That is also the layout of an A operand, so the
// weights go from one product into the next without leaving their registers.
#pragma once

#include "gpu/attention/ring.h"

namespace octavo::gpu {

// A tile as a block keeps it in shared memory. Only the tile's edges, the rarer options and the
// final write read most of it, and the common path has no register to spare.
struct SharedTile : Tile {
  int open_begin, open_end;  // Every row sees the keys between these.

  OCTAVO_DEVICE void publish(const Plan& plan, const Tile& tile) {
    if (threadIdx.x == 0) {
      *this = {tile, tile.position(plan, tile.rows - 1) - plan.window + 1,
               plan.op.causal ? lesser(tile.position(plan, 0) + 1, tile.end) : tile.end};
    }
    __syncthreads();
  }
};

// With `kOwnRows` the warps of a block take a tile's rows in turn; without, all take the same.
template <class T, int D, int kStrips, int kKeys, bool kOwnRows>
class WarpTile {
 public:
  OCTAVO_DEVICE WarpTile(const Plan& plan, const SharedTile& tile)
      : plan_(plan), tile_(tile), unit_(plan.biased() ? 1 : plan.scale) {
    for_rows([&](int strip, int half) { peak_[strip][half] = kNoPeak; });
  }

  // Takes in the keys from `key` on. query(a, strip, column) gives a 16 x 16 square of queries.
  template <class Ring, class Sync, class Query>
  OCTAVO_DEVICE void attend(int key, Ring& ring, Sync sync, Query query) {
    Scores scores = {};
    multiply_keys(scores, ring.next_keys(sync), query);
    if (plan_.cap != 0)
      rewrite(scores, key, [&](float dot, Row, int) { return plan_.capped(dot); });
    if (plan_.biased()) {
      rewrite(scores, key, [&](float dot, Row row, int k) { return row.score(plan_, dot, k); });
    }
    if (key < tile_.open_begin || key + kKeys > tile_.open_end) {
      rewrite(scores, key,
              [&](float score, Row row, int k) { return row.sees(k) ? score : -kInfinity; });
    }
    follow_peaks(scores);
    multiply_values(scores, ring.next_values(sync));
  }

  // Calls take(row, peak, total), which returns a function(channel, sum, next channel's sum) to be
  // called for this lane's share of the row. The sums are not yet divided by the total.
  template <class Take>
  OCTAVO_DEVICE void hand_over(Take take) const {
    for_rows([&](int strip, int half) {
      const float total = warp_reduce(total_[strip][half], Sum{}, 4);
      const auto take_pair = take(row_of(strip, half), peak_[strip][half], total);
#pragma unroll
      for (int n = 0; n < D / 8; ++n) {
        take_pair(column_of(n), sums_[strip][n][2 * half], sums_[strip][n][2 * half + 1]);
      }
    });
  }

  static OCTAVO_DEVICE int row_of(int strip, int half) {
    return strip * 16 + half * 8 + lane_index() / 4;
  }
  static OCTAVO_DEVICE int column_of(int n) { return n * 8 + lane_index() % 4 * 2; }

 private:
  using Layout = Swizzled<D>;
  using Scores = float[kStrips][kKeys / 8][4];

  // A peak may lag this many powers of two behind the true one. Weights then reach 256, which
  // costs no precision, and most steps skip both the shuffles and the rescaling of every sum.
  static constexpr float kLag = 8;

  template <class Body>
  static OCTAVO_DEVICE void for_rows(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) body(i / 2, i % 2);
  }

  template <class Query>
  static OCTAVO_DEVICE void multiply_keys(Scores& scores, uint32_t keys, Query query) {
    keys += Layout::across_first();
#pragma unroll
    for (int column = 0; column < D / 16; ++column) {
      uint32_t a[kStrips][4], b[4];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) query(a[strip], strip, column);
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        load_matrices(b, Layout::square(keys, n, column));
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          mma<T>(scores[strip][2 * n], a[strip], b[0], b[1]);
          mma<T>(scores[strip][2 * n + 1], a[strip], b[2], b[3]);
        }
      }
    }
  }

  template <class Change>
  OCTAVO_DEVICE void rewrite(Scores& scores, int key, Change change) const {
    for_rows([&](int strip, int half) {
      const int first_row = kOwnRows ? warp_index() * kStrips * 16 : 0;
      const Row row = tile_.describe(plan_, first_row + row_of(strip, half));
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores[strip][i / 2][2 * half + i % 2];
        score = change(score, row, key + column_of(i / 2) + i % 2);
      }
    });
  }

  OCTAVO_DEVICE void follow_peaks(const Scores& scores) {
    float top[kStrips][2];
    bool outgrown = false;
    for_rows([&](int strip, int half) {
      float most = scores[strip][0][2 * half];
#pragma unroll
      for (int i = 1; i < kKeys / 4; ++i)
        most = fmaxf(most, scores[strip][i / 2][2 * half + i % 2]);
      top[strip][half] = most * unit_;
      outgrown |= top[strip][half] > peak_[strip][half] + kLag;
    });
    if (!warp_any(outgrown)) return;
    for_rows([&](int strip, int half) {
      const float peak = fmaxf(peak_[strip][half], warp_reduce(top[strip][half], Max{}, 4));
      const float fade = fast_exp2(peak_[strip][half] - peak);
      peak_[strip][half] = peak;
      total_[strip][half] *= fade;
#pragma unroll
      for (int i = 0; i < D / 4; ++i) sums_[strip][i / 2][2 * half + i % 2] *= fade;
    });
  }

  // The exponentials of one 16 keys sit beside the products of the 16 before, and overlap them.
  OCTAVO_DEVICE void multiply_values(const Scores& scores, uint32_t values) {
    values += Layout::down_first();
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
      uint32_t a[kStrips][4], b[4];
      for_rows([&](int strip, int half) {
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          const float* pair = &scores[strip][2 * k + n][2 * half];
          const float first = fast_exp2(fmaf(pair[0], unit_, -peak_[strip][half]));
          const float second = fast_exp2(fmaf(pair[1], unit_, -peak_[strip][half]));
          total_[strip][half] += first + second;
          a[strip][2 * n + half] = narrow_pair<T>(first, second);
        }
      });
#pragma unroll
      for (int column = 0; column < D / 16; ++column) {
        load_matrices_transposed(b, Layout::square(values, k, column));
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          mma<T>(sums_[strip][2 * column], a[strip], b[0], b[1]);
          mma<T>(sums_[strip][2 * column + 1], a[strip], b[2], b[3]);
        }
      }
    }
  }

  const Plan& plan_;
  const SharedTile& tile_;
  float unit_;  // Turns an entry of Scores into powers of two.
  float peak_[kStrips][2];
  float total_[kStrips][2] = {};  // Of this lane's columns.
  float sums_[kStrips][D / 8][4] = {};
};

}  // namespace octavo::gpu
