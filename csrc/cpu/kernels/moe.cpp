// A mixture of experts: all the experts' MLPs as one kernel with one barrier.
//
// Each thread sorts the pairs by expert for itself, which costs less than waiting for one that
// does. Before the barrier, threads split the experts' gate and up columns by cost. They prepare a
// block of an expert's tokens in a buffer of their own, and write its activations to `hidden`, in
// sorted order. After it, they split the columns of `out`. Each walks all the experts and adds
// their weighted outputs to its columns, so nothing of size pairs x width is ever stored, the work
// is even however tokens are routed, and a token's experts are added in one order in any batch.
#include <numeric>

#include "core/moe_ops.h"
#include "cpu/products/blocked.h"

namespace octavo::cpu {
namespace {

// Streaming an expert's weights takes about as long as multiplying this many rows by them.
constexpr int64_t kStreamingCost = 4;
// With fewer panels than this to a thread, reading `hidden` costs more than the multiplication.
constexpr int64_t kLeastPanels = 2 * kTilePanels;

// The pairs in order of expert, and within an expert in order of token.
class SortedPairs {
 public:
  SortedPairs(const Tensor& ids, int64_t experts, Thread& thread)
      : top_k_(ids.shape[1]), pairs_(scratch<int32_t>(ids.shape[0] * top_k_)) {
    const int64_t count = thread.tokens(ids.shape[0]) * top_k_;
    const int32_t* id = ids.at<int32_t>();
    const auto known = [&](int64_t pair) { return id[pair] >= 0 && id[pair] < experts; };
    std::fill_n(starts_, experts + 1, 0);
    for (int64_t pair = 0; pair < count; ++pair) {
      known(pair) ? void(++starts_[id[pair]]) : thread.fail("an id is not that of an expert");
    }
    std::partial_sum(starts_, starts_ + experts + 1, starts_);
    for (int64_t pair = count - 1; pair >= 0; --pair) {
      if (known(pair)) pairs_[--starts_[id[pair]]] = pair;
    }
  }

  int32_t pair(int64_t row) const { return pairs_[row]; }
  int64_t token(int64_t row) const { return pairs_[row] / top_k_; }
  Range rows(int64_t expert) const { return {starts_[expert], starts_[expert + 1]}; }

  Range rows(int64_t expert, Range tokens) const {
    const auto first_from = [&](int64_t token) {
      const Range all = rows(expert);
      return std::lower_bound(pairs_ + all.begin, pairs_ + all.end, token * top_k_) - pairs_;
    };
    return {first_from(tokens.begin), first_from(tokens.end)};
  }

 private:
  int64_t top_k_;
  int32_t* pairs_;
  int32_t starts_[kMaxExperts + 1];
};

// Calls body(block) for near-equal blocks of these rows.
template <class Body>
void for_each_block(Range rows, Body body) {
  const int64_t blocks = ceil_div(rows.size(), kBlockRows);
  for (int64_t b = 0; b < blocks; ++b) {
    const Range part = split(rows.size(), blocks, b);
    body(Range{rows.begin + part.begin, rows.begin + part.end});
  }
}

// Multiplies input_of(row), for a block of rows, into layer.out from `first_output` on.
template <class InputOf>
void multiply(const Linear& layer, Range rows, InputOf input_of, int64_t first_output,
              Panels panels, Thread& thread) {
  const Product product = thread.level->product(layer);
  const Block block{scratch<char>(product.block_bytes(layer, rows.size())), rows.size()};
  prepare_block(product, layer, block, rows, rows, input_of);
  product.multiply(layer, block, first_output, panels);
}

// This thread's room for a block of a layer's outputs.
Tensor block_of_outputs(int64_t width) {
  struct Output {
    float value;
  };
  const int64_t stride = odd_lines(width * sizeof(float)) / sizeof(float);
  return {
      scratch<Output>(kBlockRows * stride), DType::f32, {}, 2, {kBlockRows, width}, {stride, 1}};
}

// Writes a block's rows of `hidden` from their gate and up panels, which alternate in `sums`.
void clamped_swiglu(const FusedMoe& op, const Tensor& sums, Range rows, Range panels) {
  const Vec limit = splat(op.limit);
  const int64_t end = std::min(panels.end / 2 * kPanel, op.hidden.shape[1]);
  for (int64_t r = 0; r < rows.size(); ++r) {
    float* hidden = op.hidden.at<float>(rows.begin + r);
    for (int64_t column = panels.begin / 2 * kPanel; column < end; column += kLanes) {
      const float* pair = sums.at<float>(r, column + (column & -kPanel));
      const Vec gate = min(limit, load(pair)), up = min(limit, max(-limit, load(pair + kPanel)));
      store(hidden + column, gate / (1 + exp(-op.alpha * gate)) * (up + op.beta), end - column);
    }
  }
}

// Multiplies a block's rows of `hidden`, in these panels, by the up projections in `sums`.
void apply_up(const FusedMoe& op, const Tensor& sums, Range rows, Range panels) {
  const int64_t end = std::min(panels.end * kPanel, op.hidden.shape[1]);
  for (int64_t r = 0; r < rows.size(); ++r) {
    float* hidden = op.hidden.at<float>(rows.begin + r);
    for (int64_t i = panels.begin * kPanel; i < end; i += kLanes) {
      store(hidden + i, load(hidden + i, end - i) * load(sums.at<float>(r, i), end - i), end - i);
    }
  }
}

void project_up(const FusedMoe& op, const SortedPairs& sorted, Thread& thread) {
  const int64_t experts = op.up.shape[0], span = op.gated ? 2 : 1, columns = op.up.shape[1] / span;
  const auto column_cost = [&](int64_t expert) {
    const int64_t rows = sorted.rows(expert).size();
    return rows ? std::max(rows, kStreamingCost) : 0;
  };
  int64_t total = 0;
  for (int64_t expert = 0; expert < experts; ++expert) total += columns * column_cost(expert);

  const auto token_of = [&](int64_t row) { return op.x.at<float>(sorted.token(row)); };
  const bool few = thread.tokens(op.x.shape[0]) < kComputeRows;
  thread.balance(total, few ? total : kStreamingCost * kGroupPanels, [&](Range own, bool) {
    for (int64_t expert = 0, start = 0; start < own.end; start += columns * column_cost(expert++)) {
      const int64_t cost = column_cost(expert);
      if (!cost) continue;
      const auto panel_at = [&](int64_t point) {
        return span * std::clamp<int64_t>((point - start + cost / 2) / cost, 0, columns);
      };
      const Range panels{panel_at(own.begin), panel_at(own.end)};
      if (!panels.size()) continue;
      Linear layer = op.up_of(expert, op.x, op.hidden);
      const bool in_two_steps = op.limit || op.gate;
      if (in_two_steps) {
        layer.out = block_of_outputs(op.up.shape[1] * kPanel);
        layer.activation = Activation::identity, layer.gated = false;
      }
      for_each_block(sorted.rows(expert), [&](Range rows) {
        multiply(layer, rows, token_of, in_two_steps ? 0 : rows.begin, {panels}, thread);
        if (op.limit) clamped_swiglu(op, layer.out, rows, panels);
        if (!op.gate) return;
        multiply(op.gate_of(expert, op.x, op.hidden), rows, token_of, rows.begin, {panels}, thread);
        apply_up(op, layer.out, rows, panels);
      });
    }
  });
}

// out += scale * y
void add_scaled(float* out, const float* y, float scale, Range columns) {
  for (int64_t i = columns.begin, left = columns.size(); left > 0; i += kLanes, left -= kLanes) {
    store(out + i, fma(load(y + i, left), splat(scale), load(out + i, left)), left);
  }
}

// Writes these tokens' rows of `out`, in the columns of these panels.
void project_down(const FusedMoe& op, const SortedPairs& sorted, Range tokens, Range panels,
                  Thread& thread) {
  const Range columns{panels.begin * kPanel, std::min(panels.end * kPanel, op.out.shape[1])};
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    std::fill_n(op.out.at<float>(token) + columns.begin, columns.size(), 0.f);
    if (!op.shared) continue;
    const float gate =
        op.shared_gate ? activate(Activation::sigmoid, splat(*op.shared_gate.at<float>(token)))[0]
                       : 1;
    add_scaled(op.out.at<float>(token), op.shared.at<float>(token), gate, columns);
  }
  const Tensor y = block_of_outputs(op.out.shape[1]);  // Before they are weighted.
  const auto hidden_of = [&](int64_t row) { return op.hidden.at<float>(row); };
  for (int64_t expert = 0; expert < op.down.shape[0]; ++expert) {
    for_each_block(sorted.rows(expert, tokens), [&](Range rows) {
      multiply(op.down_of(expert, op.hidden, y), rows, hidden_of, 0, {panels}, thread);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        add_scaled(op.out.at<float>(sorted.token(row)), y.at<float>(row - rows.begin),
                   op.weights.at<float>()[sorted.pair(row)], columns);
      }
    });
  }
}

}  // namespace

template <>
void kernel<kLevel>(const AlignBlocks& op, Thread& thread) {
  if (!thread.share(1).size()) return;
  const SortedPairs sorted(op.ids, op.experts, thread);
  int32_t *pairs = op.pairs.at<int32_t>(), *block_experts = op.block_experts.at<int32_t>();
  std::fill_n(pairs, op.pairs.shape[0], op.ids.shape[0] * op.ids.shape[1]);
  std::fill_n(block_experts, op.block_experts.shape[0], -1);
  int64_t block = 0;
  for (int64_t expert = 0; expert < op.experts; ++expert) {
    const Range rows = sorted.rows(expert);
    for (int64_t r = 0; r < rows.size(); ++r) {
      pairs[block * op.block_size + r] = sorted.pair(rows.begin + r);
    }
    const int64_t blocks = ceil_div(rows.size(), op.block_size);
    std::fill_n(block_experts + block, blocks, expert);
    block += blocks;
  }
  *op.length.at<int32_t>() = block * op.block_size;
}

template <>
void kernel<kLevel>(const FusedMoe& op, Thread& thread) {
  const int64_t experts = op.up.shape[0], tokens = thread.tokens(op.x.shape[0]);
  const SortedPairs sorted(op.ids, experts, thread);
  project_up(op, sorted, thread);
  thread.barrier();

  // Where columns are too few to go round, tokens split too, as long as they still fill tiles.
  const int64_t panels = op.down.shape[1], tiles = tokens * op.ids.shape[1] / (experts * kTileRows);
  const int64_t bands =
      std::max<int64_t>(std::min(thread.count() * kLeastPanels / panels, tiles), 1);
  const Range tasks = thread.share(bands * panels);
  for (int64_t task = tasks.begin; task < tasks.end;) {
    const int64_t first = task % panels, count = std::min(panels - first, tasks.end - task);
    project_down(op, sorted, split(tokens, bands, task / panels), {first, first + count}, thread);
    task += count;
  }
}

}  // namespace octavo::cpu
