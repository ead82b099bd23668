// One warp's online softmax on tensor cores: kStrips x 16 rows against kKeys keys at a time.
//
// Everything is in the layout of mma's accumulator. Of each strip a lane has two rows (its
// `half`s), and of each 8 columns it has two. That is also the layout of an A operand, so the
// weights go from one product into the next without leaving their registers.
#pragma once

#include "gpu/attention/operands.h"
#include "gpu/attention/split.h"

namespace octavo::gpu {

// A part as a block keeps it in shared memory. Only the tile's edges, the rarer options and the
// final write read most of it, and the common path has no register to spare.
struct SharedPart : Part {
  int open_begin, open_end;  // Every row sees the keys between these.

  OCTAVO_DEVICE void publish(const Plan& plan, const Part& part) {
    if (threadIdx.x == 0) {
      *this = {part, part.position(plan, part.rows - 1) - plan.window + 1,
               lesser(part.end_for(plan, 0), part.end)};
    }
    __syncthreads();
  }
};

// A warp's 16 rows of queries in registers, as the `query` of WarpTile::attend.
template <class T, int D, class Operands>
class HeldQueries {
 public:
  OCTAVO_DEVICE HeldQueries(const Plan& plan, const Tile& tile, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lesser(first_row + half * 8 + lane_index() / 4, tile.rows - 1);
      const T* query = tile.row_of<T>(plan, plan.op.query, row);
#pragma unroll
      for (int column = 0; column < D / 16; ++column) {
        Pack<uint32_t, 2> own = {};
        if (column * 16 < plan.head_size) own = Operands::load_query(query + column * 16);
        squares_[column][half] = own[0], squares_[column][2 + half] = own[1];
      }
    }
  }

  OCTAVO_DEVICE void operator()(uint32_t (&a)[4], int /*strip*/, int column) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = squares_[column][i];
  }

 private:
  uint32_t squares_[D / 16][4];
};

// With `kOwnRows` the warps of a block take a tile's rows in turn; without, all take the same.
template <class T, int D, int kStrips, int kKeys, bool kOwnRows, class Operands>
class WarpTile {
 public:
  using Scores = float[kStrips][kKeys / 8][4];

  OCTAVO_DEVICE WarpTile(const Plan& plan, const SharedPart& tile)
      : plan_(plan),
        tile_(tile),
        operands_(plan, tile.kv_head),
        unit_(plan.biased() ? 1 : plan.scale) {
    for_rows([&](int strip, int half) { peak_[strip][half] = kNoPeak; });
  }

  // Takes in the keys from `key` on. query(a, strip, column) gives a 16 x 16 square of queries.
  template <class Ring, class Sync, class Query>
  OCTAVO_DEVICE void attend(int key, Ring& ring, Sync sync, Query query) {
    attend(key, ring, sync, query, [](Scores&) {});
  }

  // For a warp that has only some of a head's channels: complete(dots) adds the others' share.
  template <class Ring, class Sync, class Query, class Complete>
  OCTAVO_DEVICE void attend(int key, Ring& ring, Sync sync, Query query, Complete complete) {
    Scores scores = {};
    multiply_keys(scores, ring.next_keys(sync), query);
    complete(scores);
    if constexpr (Operands::kScaled) {
      rewrite(scores, key, [&](float dot, Row, int) { return dot * operands_.key_scale; });
    }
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
      auto take_pair = take(row_of(strip, half), peak_[strip][half], total);
#pragma unroll
      for (int column = 0; column < D / 16; ++column) {
        Operands::for_pairs(&sums_[strip][2 * column][2 * half],
                            &sums_[strip][2 * column + 1][2 * half],
                            [&](int channel, float first, float second) {
                              if constexpr (Operands::kScaled)
                                first *= operands_.value_scale, second *= operands_.value_scale;
                              take_pair(16 * column + channel, first, second);
                            });
      }
    });
  }

  static OCTAVO_DEVICE int row_of(int strip, int half) {
    return strip * 16 + half * 8 + lane_index() / 4;
  }

 private:
  using Layout = typename Operands::Layout;

  // A peak may lag this many powers of two behind the true one. Weights then reach 256, which
  // costs no precision, and most steps skip both the shuffles and the rescaling of every sum.
  static constexpr float kLag = 8;

  static constexpr int kColumns = Operands::kColumns;

  static OCTAVO_DEVICE int column_of(int n) { return n * 8 + lane_index() % 4 * 2; }

  template <class Body>
  static OCTAVO_DEVICE void for_rows(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) body(i / 2, i % 2);
  }

  // Calls body(column, strip) for the 16 x 16 squares that one ldmatrix serves.
  template <class Body>
  static OCTAVO_DEVICE void for_squares(Body body) {
#pragma unroll
    for (int i = 0; i < kColumns * kStrips; ++i) body(i / kStrips, i % kStrips);
  }

  template <class Query>
  OCTAVO_DEVICE void multiply_keys(Scores& scores, uint32_t keys, Query query) const {
    keys += Layout::across_first();
#pragma unroll
    for (int first = 0; first < D / 16; first += kColumns) {
      uint32_t a[kColumns][kStrips][4], b[kColumns][4];
      for_squares([&](int c, int strip) { query(a[c][strip], strip, first + c); });
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        operands_.load_keys(b, Layout::square(keys, n, first / kColumns));
        for_squares([&](int c, int strip) {
          mma<T>(scores[strip][2 * n], a[c][strip], b[c][0], b[c][1]);
          mma<T>(scores[strip][2 * n + 1], a[c][strip], b[c][2], b[c][3]);
        });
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
      // Only a row that has outgrown its own peak moves, so that no row's bits follow another's.
      const float most = warp_reduce(top[strip][half], Max{}, 4);
      const float peak = most > peak_[strip][half] + kLag ? most : peak_[strip][half];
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
      uint32_t a[kStrips][4], b[kColumns][4];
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
      for (int first = 0; first < D / 16; first += kColumns) {
        operands_.load_values(b, Layout::square(values, k, first / kColumns));
        for_squares([&](int c, int strip) {
          mma<T>(sums_[strip][2 * (first + c)], a[strip], b[c][0], b[c][1]);
          mma<T>(sums_[strip][2 * (first + c) + 1], a[strip], b[c][2], b[c][3]);
        });
      }
    }
  }

  const Plan& plan_;
  const SharedPart& tile_;
  Operands operands_;
  float unit_;  // Turns an entry of Scores into powers of two.
  float peak_[kStrips][2];
  float total_[kStrips][2] = {};  // Of this lane's columns.
  float sums_[kStrips][D / 8][4] = {};
};

}  // namespace octavo::gpu
