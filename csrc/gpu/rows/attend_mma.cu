// Attention over rows on tensor cores, for tiles of 16 or 32 rows. See tile.h.
//
// Entries pass through shared memory 16 at a time, each gathered from its own address. There an
// entry is always 576 channels: its value if that is separate, then its key, then zeros. The
// queries are zero outside the key's channels, so one kernel with no branch serves every shape, and
// a latent row is fetched once for both products.
//
// A warp has the registers for a quarter of the channels, so it takes every fourth column of 16, of
// the queries and of the output. The warps add up their dot products in shared memory, all in one
// order, and so agree on the softmax.
#include "gpu/rows/tile.h"

#if OCTAVO_PTX
#include "gpu/attention/ring.h"

namespace octavo::gpu {
namespace {

using Layout = Swizzled<kMaxRowWidth>;
constexpr int kWarps = kRowBlock / 32, kStages = 3;
constexpr int kKeyColumns = Layout::kPanels, kValueColumns = kMaxValueSize / 16 / kWarps;

template <int kStrips>
struct Shared {
  char stages[kStages][Layout::kStripBytes];
  Floats<4> dots[kWarps][2 * kStrips][32];
  Entry table[2 * kRowBlock];  // One half is filled while the other is in use.
  RowTile tile;
};

// A thread's share of the way of entries into shared memory: one chunk of each panel of one entry.
template <class T, int kStrips>
struct Gather {
  const RowPlan& plan;
  Shared<kStrips>& shared;

  OCTAVO_DEVICE const Entry& entry(int step, int i) const {
    return shared.table[(step * kStrip + i) % (2 * kRowBlock)];
  }

  OCTAVO_DEVICE uint32_t stage(int step) const {
    return shared_address(shared.stages[step % kStages]);
  }

  // Fills half of the table, from this step on.
  OCTAVO_DEVICE void look_up(int step) const {
    const int number = step * kStrip + threadIdx.x;
    shared.table[number % (2 * kRowBlock)] = shared.tile.entry(plan, shared.tile.begin + number);
  }

  OCTAVO_DEVICE void fetch(int step) const {
    const Entry& own = entry(step, threadIdx.x / 8);
    const char *key = own.key, *value = own.value;
    const int bytes = is_fp8() ? 8 : 16;
    for_chunks(step, [&](uint32_t target, int chunk) {
      const int of_key = chunk - value_chunks();
      const char* source = of_key < 0 ? value + chunk * bytes : key + of_key * bytes;
      const bool wanted = key && of_key < plan.width / 8;
      is_fp8() ? copy_8_async(target, source, wanted) : copy_async(target, source, wanted);
    });
    commit_copies();
  }

  // Waits for this thread's chunks of a step, and widens them if they are FP8.
  OCTAVO_DEVICE void receive(int step) const {
    await_copies<kStages - 2>();
    if (!is_fp8()) return;
    const Entry& own = entry(step, threadIdx.x / 8);
    for_chunks(step, [&](uint32_t place, int chunk) {
      widen_chunk<T>(shared_pointer(place), plan.first.keys.dtype == DType::e4m3,
                     chunk < value_chunks() ? own.value_scale : own.key_scale);
    });
  }

  // A masked entry has a weight of zero, which would not stop a NaN. The rows that see one have it
  // in their scores already, since the tiles of several tokens have no separate values.
  OCTAVO_DEVICE void clear_nans(int step) const {
    for_chunks(step, [&](uint32_t place, int) {
      auto* chunk = static_cast<T*>(shared_pointer(place));
      Floats<8> x = load<8>(chunk);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = fabsf(x[i]) < kInfinity ? x[i] : 0;
      store(chunk, x);
    });
    __syncthreads();
  }

  OCTAVO_DEVICE int value_chunks() const { return plan.first.values ? plan.value_size / 8 : 0; }

 private:
  OCTAVO_DEVICE bool is_fp8() const { return size_of(plan.first.keys.dtype) == 1; }

  template <class Body>
  OCTAVO_DEVICE void for_chunks(int step, Body body) const {
    const uint32_t first = stage(step) + Layout::offset(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll 3
    for (int panel = 0; panel < Layout::kPanels; ++panel) {
      body(first + panel * Layout::kPanelBytes, panel * 8 + fresh_lane() % 8);
    }
  }
};

// A warp's columns of a tile, in the layout of mma's accumulator: of each strip of 16 rows a lane
// has two, and of each 8 columns two.
template <class T, int kStrips>
class Columns {
 public:
  using Scores = float[kStrips][2][4];

  OCTAVO_DEVICE Columns(const RowPlan& plan, const RowTile& tile, int key_offset) {
    for_rows([&](int strip, int half) {
      const int row = lesser(row_of(strip, half), tile.rows() - 1);
      const T* query = at<T>(plan.query, tile.token(row), tile.head(row));
      peak_[strip][half] = kNoPeak;
#pragma unroll
      for (int i = 0; i < 2 * kKeyColumns; ++i) {
        const int channel = channel_of(i) - key_offset;
        queries_[strip][i / 2][i % 2 * 2 + half] =
            in_range(channel, plan.width) ? *reinterpret_cast<const uint32_t*>(query + channel) : 0;
      }
    });
  }

  // Leaves in `scores` the dot products over all warps' columns.
  OCTAVO_DEVICE void multiply_keys(Scores& scores, uint32_t stage,
                                   Floats<4> (&dots)[kWarps][2 * kStrips][32]) const {
    const uint32_t first = stage + (Layout::across_first() ^ warp_index() * 32);
#pragma unroll
    for (int column = 0; column < kKeyColumns; ++column) {
      uint32_t b[4];
      load_matrices(b, first + column * Layout::kPanelBytes);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        mma<T>(scores[i / 2][i % 2], queries_[i / 2][column], b[i % 2 * 2], b[i % 2 * 2 + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const float* four = scores[i / 2][i % 2];
      dots[warp_index()][i][lane_index()] = {four[0], four[1], four[2], four[3]};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kStrips * kWarps; ++i) {
      float* four = scores[i / kWarps / 2][i / kWarps % 2];
      const Floats<4> term = dots[i % kWarps][i / kWarps][lane_index()];
#pragma unroll
      for (int c = 0; c < 4; ++c) four[c] = i % kWarps ? four[c] + term[c] : term[c];
    }
  }

  // Scales the dot products, and hides each entry from the rows before seen_from(entry).
  template <class SeenFrom>
  static OCTAVO_DEVICE void mask(Scores& scores, float scale, const RowTile& tile,
                                 SeenFrom seen_from) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int late = seen_from(i / 2 * 8 + lane_index() % 4 * 2 + i % 2) - tile.first_position;
      const int first_row = lesser(greater(late, 0), 16 * kStrips) * tile.heads;
      for_rows([&](int strip, int half) {
        float& score = scores[strip][i / 2][2 * half + i % 2];
        score = row_of(strip, half) >= first_row ? score * scale : -kInfinity;
      });
    }
  }

  // A row's peak depends on that row alone, so its bits do not depend on the tile that it is in.
  OCTAVO_DEVICE void follow_peaks(const Scores& scores) {
    for_rows([&](int strip, int half) {
      const float *a = scores[strip][0] + 2 * half, *b = scores[strip][1] + 2 * half;
      const float top = warp_reduce(fmaxf(fmaxf(a[0], a[1]), fmaxf(b[0], b[1])), Max{}, 4);
      float& peak = peak_[strip][half];
      const bool outgrown = top > peak + kLag;
      if (!warp_any(outgrown)) return;
      const float fade = outgrown ? fast_exp2(peak - top) : 1;
      peak = outgrown ? top : peak;
      total_[strip][half] *= fade;
#pragma unroll
      for (int i = 0; i < 4 * kValueColumns; ++i) sums_[strip][i / 2][2 * half + i % 2] *= fade;
    });
  }

  OCTAVO_DEVICE void multiply_values(const Scores& scores, uint32_t stage) {
    uint32_t a[kStrips][4];
    for_rows([&](int strip, int half) {
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const float* pair = scores[strip][n] + 2 * half;
        const float first = fast_exp2(pair[0] - peak_[strip][half]);
        const float second = fast_exp2(pair[1] - peak_[strip][half]);
        total_[strip][half] += first + second;
        a[strip][2 * n + half] = narrow_pair<T>(first, second);
      }
    });
    const uint32_t first = stage + (Layout::down_first() ^ warp_index() * 32);
#pragma unroll
    for (int column = 0; column < kValueColumns; ++column) {
      uint32_t b[4];
      load_matrices_transposed(b, first + column * Layout::kPanelBytes);
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        mma<T>(sums_[i / 2][2 * column + i % 2], a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
      }
    }
  }

  OCTAVO_DEVICE void write(const RowPlan& plan, const RowTile& tile) const {
    for_rows([&](int strip, int half) {
      const float total = warp_reduce(total_[strip][half], Sum{}, 4);
      const int row = row_of(strip, half);
      if (row >= tile.rows()) return;
      const auto write = tile.writer<T>(plan, row, peak_[strip][half], total, channel_of(0) == 0);
#pragma unroll
      for (int i = 0; i < 2 * kValueColumns; ++i) {
        const float* pair = sums_[strip][i] + 2 * half;
        if (channel_of(i) < plan.value_size) write(channel_of(i), {pair[0], pair[1]});
      }
    });
  }

 private:
  // A peak may lag this many powers of two behind the true one, so most steps rescale no sum.
  static constexpr float kLag = 8;

  static OCTAVO_DEVICE int row_of(int strip, int half) {
    return strip * 16 + half * 8 + lane_index() / 4;
  }

  // The first of this lane's two channels in the warp's i-th run of 8.
  static OCTAVO_DEVICE int channel_of(int i) {
    return (i / 2 * kWarps + warp_index()) * 16 + i % 2 * 8 + lane_index() % 4 * 2;
  }

  template <class Body>
  static OCTAVO_DEVICE void for_rows(Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) body(i / 2, i % 2);
  }

  uint32_t queries_[kStrips][kKeyColumns][4];
  float peak_[kStrips][2];
  float total_[kStrips][2] = {};  // Of this lane's entries.
  float sums_[kStrips][2 * kValueColumns][4] = {};
};

template <class T, int kStrips>
OCTAVO_DEVICE void attend(const RowPlan& plan) {
  constexpr int kStepsOfTable = kRowBlock / kStrip;
  auto& shared = *dynamic_shared<Shared<kStrips>>();
  const RowTile found = RowTile::find(plan);
  if (!found.parts) return;
  if (threadIdx.x == 0) shared.tile = found;
  __syncthreads();
  const RowTile& tile = shared.tile;
  const Gather<T, kStrips> gather{plan, shared};
  gather.look_up(0);
  __syncthreads();
  for (int step = 0; step < kStages - 1; ++step) gather.fetch(step);

  Columns<T, kStrips> columns(plan, tile, 8 * gather.value_chunks());
#pragma unroll 1
  for (int step = 0; tile.begin + step * kStrip < tile.end; ++step) {
    gather.receive(step);
    __syncthreads();  // The step before is done with its stage, and with its half of the table.
    gather.fetch(step + kStages - 1);
    if (step % kStepsOfTable == 0) gather.look_up(step + kStepsOfTable);

    typename Columns<T, kStrips>::Scores scores = {};
    columns.multiply_keys(scores, gather.stage(step), shared.dots);
    const auto seen_from = [&](int i) { return gather.entry(step, i).seen_from; };
    columns.mask(scores, plan.scale, tile, seen_from);
    if (tile.tokens > 1 && seen_from(kStrip - 1) > tile.first_position) gather.clear_nans(step);
    columns.follow_peaks(scores);
    columns.multiply_values(scores, gather.stage(step));
  }
  await_copies<0>();
  columns.write(plan, tile);
}

template <class T, int kStrips>
__global__ void __launch_bounds__(kRowBlock, 2) attend_rows_mma_kernel(const RowPlan plan) {
  if constexpr (kHasMma) attend<T, kStrips>(plan);
}

template <int kStrips>
void launch_tiles(RowPlan plan, int64_t tokens_alike, const Stream& stream) {
  plan.tile_heads = 16 * kStrips;
  plan.tile_tokens = greater(lesser<int64_t>(plan.tile_heads / plan.group, tokens_alike), 1);
  with_16_bit_type(plan.query.dtype, [&](auto type) {
    launch(attend_rows_mma_kernel<decltype(type), kStrips>,
           {plan.grid(), kRowBlock, sizeof(Shared<kStrips>)}, stream, plan);
  });
}

}  // namespace

void launch_rows_mma(RowPlan plan, int64_t most_queries, const Stream& stream) {
  const RowSource& source = plan.first;
  const bool dense = !source.indices && !source.window && !source.values && !plan.second.keys;
  const int64_t tokens_alike = dense ? most_queries : 1;
  plan.group* tokens_alike > 16 ? launch_tiles<2>(plan, tokens_alike, stream)
                                : launch_tiles<1>(plan, tokens_alike, stream);
}

}  // namespace octavo::gpu
#endif
