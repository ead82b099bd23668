// Low-rank adapters, on a linear layer's panels and register tiles.
//
// A task is one tile of a slot's tokens by one panel, and each thread takes an equal run of them.
// A tile's inputs are gathered first. Each sum starts at zero and takes its terms in order, so a
// token's bits depend on nothing but itself and its adapter.
//
// When decoding, a slot has a few tokens and its weights are read once, in pieces too short for the
// hardware's prefetcher. So a thread fetches its next slot's weights while it works on this one's.
#include "core/lora_ops.h"
#include "cpu/products/floats.h"

namespace octavo::cpu {
namespace {

constexpr const char* kBadPart = "an adapter's parts do not fit the layer";
constexpr int64_t kNearAhead = 2 << 10;  // Bytes, for a stream that no other slot follows.

// Whether the op has any tokens, and its lists of them are valid.
template <class Op>
bool has_work(const Op& op, Thread& thread) {
  const int32_t *starts = op.starts.template at<int32_t>(), *rows = op.rows.template at<int32_t>();
  const int64_t slots = op.parts.shape[0], tokens = thread.tokens(op.low.shape[0]);
  if (starts[0] < 0 || !std::is_sorted(starts, starts + slots + 1) ||
      starts[slots] > op.rows.shape[0]) {
    return thread.fail("starts must ascend, from zero or more to at most len(rows)"), false;
  }
  const auto is_token = [&](int32_t row) { return row >= 0 && row < tokens; };
  if (!std::all_of(rows + starts[0], rows + starts[slots], is_token)) {
    return thread.fail("a row is not that of a token"), false;
  }
  return starts[slots] > starts[0];
}

// Neighbouring tasks: one tile of tokens by some of their slot's panels.
struct Run {
  int64_t slot;
  const int32_t* tokens;
  int64_t count;
  Range panels;
  int64_t ahead;  // Bytes from the weights being read to those to prefetch.
};

// Calls body(run) for this thread's share, where panels_of(slot) is how many panels a slot has.
template <class Op, class Panels, class Body>
void for_own_runs(const Op& op, const Tensor& weights, Thread& thread, Panels panels_of,
                  Body body) {
  const int32_t* starts = op.starts.template at<int32_t>();
  const auto tasks_of = [&](int64_t slot) {
    const int64_t tiles = ceil_div(starts[slot + 1] - starts[slot], kTileRows);
    return tiles ? tiles * panels_of(slot) : 0;
  };
  int64_t total = 0;
  for (int64_t slot = 0; slot < op.parts.shape[0]; ++slot) total += tasks_of(slot);

  const Range own = thread.share(total);
  for (int64_t slot = 0, begin = 0, end = 0; begin < own.end; ++slot, begin = end) {
    end = begin + tasks_of(slot);
    if (end == begin || end <= own.begin) continue;
    int64_t next = slot + 1;
    while (end < own.end && !tasks_of(next)) ++next;
    const int64_t panels = panels_of(slot), stop = std::min(end, own.end) - begin;
    for (int64_t task = std::max(own.begin, begin) - begin; task < stop;) {
      const int64_t first = task % panels, width = std::min(panels - first, stop - task);
      const Range tile =
          split(starts[slot + 1] - starts[slot], (end - begin) / panels, task / panels);
      task += width;
      const bool leaving = task == stop && end < own.end;
      body(Run{slot,
               op.rows.template at<int32_t>(starts[slot] + tile.begin),
               tile.size(),
               {first, first + width},
               leaving ? weights.at(next) - weights.at(slot) : kNearAhead});
    }
  }
}

// The product of some columns of a run's rows with a matrix in panels.
class RunProduct {
 public:
  RunProduct(const Run& run, const Tensor& inputs, Range columns)
      : run_(run),
        depth_(columns.size()),
        stride_(odd_lines(depth_ * sizeof(float)) / sizeof(float)),
        x_(scratch<float>(kTileRows * stride_)) {
    for (int64_t r = 0; r < run.count; ++r) {
      std::copy_n(inputs.at<float>(run.tokens[r], columns.begin), depth_, x_ + r * stride_);
    }
  }

  // Writes or adds the product to these columns of `out`. `weights` is their first panel.
  template <bool kAdd>
  void into(const Tensor& out, Range columns, DType dtype, const char* weights) const {
    float* rows[kTileRows];
    for (int64_t r = 0; r < run_.count; ++r) rows[r] = out.at<float>(run_.tokens[r], columns.begin);
    with_float_type(dtype, [&](auto type) {
      using W = decltype(type);
      const int64_t panel_bytes = (depth_ + depth_ % 2) * kPanel * sizeof(W);
      for_each_tile(run_.count, ceil_div(columns.size(), kPanel), [&](auto shape, int64_t p) {
        multiply<kAdd, W, typename decltype(shape)::Type>(rows, {p * kPanel, columns.size()},
                                                          weights + p * panel_bytes, panel_bytes);
      });
    });
  }

 private:
  template <bool kAdd, class W, class TileType>
  OCTAVO_NOINLINE void multiply(float* const* rows, Range columns, const char* weights,
                                int64_t panel_bytes) const {
    constexpr int kWidth = TileType::kPanels * kPanel;
    TileType tile;
    Ahead ahead{weights + run_.ahead, kCacheLine};
    add_terms<W>(tile, x_, stride_, depth_, weights, panel_bytes, ahead);
    if (kAdd && columns.size() < kWidth) {
      float sums[TileType::kRows * kWidth];
      tile.write(sums, kWidth);
      for (int r = 0; r < TileType::kRows; ++r) {
        for (int i = 0; i < columns.size(); ++i) rows[r][columns.begin + i] += sums[r * kWidth + i];
      }
      return;
    }
    unroll<TileType::kRows>([&](int r) OCTAVO_INLINE {
      float* row = rows[r] + columns.begin;
      unroll<TileType::kVecs>([&](int v) OCTAVO_INLINE {
        store(row + v * kLanes, kAdd ? load(row + v * kLanes) + tile.sums[r][v] : tile.sums[r][v]);
      });
    });
  }

  const Run& run_;
  int64_t depth_, stride_;
  float* x_;
};

// Calls body(run) for this thread's panels of the stacked As.
template <class Op, class Body>
void for_own_runs_of_a(const Op& op, Thread& thread, Body body) {
  if (!has_work(op, thread)) return;
  const auto panels_of = [&](int64_t slot) {
    const int64_t rank = stacked_rank(op.parts, slot, op.low);
    return rank < 0 ? thread.fail(kBadPart), 0 : ceil_div(rank, kPanel);
  };
  for_own_runs(op, op.a, thread, panels_of, body);
}

template <class W>
void look_up(const LoraLookup& op, const Run& run, int64_t token, int64_t id) {
  for (int64_t panel = run.panels.begin; panel < run.panels.end; ++panel) {
    const char* pair = op.a.at(run.slot, panel, id / 2 * 2);
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      store(op.low.at<float>(token, panel * kPanel + lane),
            id % 2 ? load_weights<1, W>(pair, lane) : load_weights<0, W>(pair, lane));
    }
  }
}

}  // namespace

template <>
void kernel<kLevel>(const LoraShrink& op, Thread& thread) {
  for_own_runs_of_a(op, thread, [&](const Run& run) {
    RunProduct(run, op.x, {0, op.x.shape[1]})
        .into<false>(op.low, {run.panels.begin * kPanel, run.panels.end * kPanel}, op.a.dtype,
                     op.a.at(run.slot, run.panels.begin));
  });
}

template <>
void kernel<kLevel>(const LoraLookup& op, Thread& thread) {
  for_own_runs_of_a(op, thread, [&](const Run& run) {
    for (const int32_t* token = run.tokens; token < run.tokens + run.count; ++token) {
      const int64_t id = *op.ids.at<int32_t>(*token);
      if (id < 0 || id >= op.entries) return thread.fail("an id is outside the table");
      with_float_type(op.a.dtype, [&](auto type) { look_up<decltype(type)>(op, run, *token, id); });
    }
  });
}

template <>
void kernel<kLevel>(const LoraExpand& op, Thread& thread) {
  if (!has_work(op, thread)) return;
  const auto panels_in = [&](const LoraPart& part) {
    return !op.holds(part) ? thread.fail(kBadPart), 0 : part.rank ? part.panels() : 0;
  };
  const auto panels_of = [&](int64_t slot) {
    int64_t panels = 0;
    for (int64_t i = 0; i < op.parts.shape[1]; ++i) panels += panels_in(part_of(op.parts, slot, i));
    return panels;
  };
  for_own_runs(op, op.b, thread, panels_of, [&](const Run& run) {
    for (int64_t i = 0, before = 0; before < run.panels.end; ++i) {
      const LoraPart& part = part_of(op.parts, run.slot, i);
      const int64_t first = std::max<int64_t>(run.panels.begin - before, 0);
      const int64_t last = std::min(run.panels.end - before, panels_in(part));
      before += panels_in(part);
      if (first >= last) continue;
      const Range columns{part.column + first * kPanel,
                          part.column + std::min<int64_t>(last * kPanel, part.width)};
      RunProduct(run, op.low, {part.first, part.end()})
          .into<true>(op.out, columns, op.b.dtype,
                      op.b.at(run.slot, part.line + first * part.panel_lines()));
    }
  });
}

}  // namespace octavo::cpu
