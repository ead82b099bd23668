#include "core/moe_ops.h"

#include <algorithm>

#include "core/check.h"
#include "core/routing_ops.h"
#include "core/views.h"

namespace octavo {
namespace {

int64_t parts(int64_t total, int64_t size) { return (total + size - 1) / size; }

// Returns the number of pairs.
int64_t check_ids(const Tensor& ids, int64_t tokens) {
  Expect("ids", ids).dtype(DType::i32).shape({tokens, kAny}).contiguous();
  require(ids.shape[1] > 0, "top_k must be at least 1");
  require(ids.shape[0] * ids.shape[1] <= 1 << 30, "tokens * top_k must be at most 2 ** 30");
  return ids.shape[0] * ids.shape[1];
}

int64_t check_routing(const Tensor& weights, const Tensor& ids, int64_t tokens) {
  const int64_t pairs = check_ids(ids, tokens);
  Expect("weights", weights).dtype(DType::f32).shape({tokens, ids.shape[1]}).contiguous();
  return pairs;
}

}  // namespace

void check_experts(int64_t experts) {
  require(experts > 0 && experts <= kMaxExperts, "there must be from 1 to 1024 experts");
}

void check_shared(const Tensor& shared, const Tensor& gate, const Tensor& out) {
  if (!shared && !gate) return;
  Expect("shared", shared).like(out).dense_rows();
  if (gate) Expect("shared_gate", gate).dtype(out.dtype).shape({out.shape[0], 1});
}

void check_limit(float limit, Activation activation, bool gated) {
  require(limit == 0 || (limit > 0 && gated && activation == Activation::silu),
          "a limit must be positive, and needs gated experts with silu");
}

void TopkSoftmax::check() const {
  Expect("logits", logits).floating().shape({kAny, kAny}).dense_rows();
  check_experts(logits.shape[1]);
  check_routing(weights, ids, logits.shape[0]);
  require(ids.shape[1] <= logits.shape[1], "top_k must be at most the number of experts");
  if (expert_scales) Expect("expert_scales", expert_scales).vector(DType::f32, logits.shape[1]);
}

void TopkSigmoid::check() const {
  TopkSoftmax{weights, ids, logits, renormalize}.check();
  const int64_t experts = logits.shape[1];
  if (bias) Expect("bias", bias).vector(DType::f32, experts);
  require(groups > 0 && groups <= kMaxExpertGroups && experts % groups == 0,
          "groups must be from 1 to 32, and divide the number of experts");
  require(top_groups > 0 && top_groups <= groups, "top_groups must be from 1 to groups");
  require(top_groups == groups || experts >= 2 * groups, "a group must have two experts or more");
  require(ids.shape[1] <= experts / groups * top_groups,
          "top_k must be at most the number of experts in top_groups");
}

void TopkSoftplus::check() const {
  TopkSoftmax{weights, ids, logits, true}.check();
  if (bias) Expect("bias", bias).vector(DType::f32, logits.shape[1]);
  if (!table && !token_ids) return;
  require(!bias, "a table leaves a bias nothing to choose");
  Expect("table", table).dtype(DType::i32).shape({kAny, ids.shape[1]}).contiguous();
  Expect("token_ids", token_ids).vector(DType::i32, logits.shape[0]);
}

void AlignBlocks::check() const {
  const int64_t count = check_ids(ids, kAny);
  check_experts(experts);
  require(block_size > 0 && block_size <= 1024, "block_size must be from 1 to 1024");
  // The most that any routing can fill.
  const int64_t blocks = (count + std::min(count, experts) * (block_size - 1)) / block_size;
  Expect("pairs", pairs).vector(DType::i32, blocks * block_size);
  Expect("block_experts", block_experts).vector(DType::i32, blocks);
  Expect("length", length).vector(DType::i32, 1);
  if (num_tokens) {
    Expect("num_tokens", num_tokens).vector(DType::i32, 1);
    require(ids.device.kind == Device::gpu, "only a GPU takes num_tokens");
  }
}

Linear FusedMoe::up_of(int64_t expert, const Tensor& inputs, const Tensor& hidden_rows) const {
  Linear layer{hidden_rows, inputs, item(up, expert), item(up_bias, expert), activation, gated};
  layer.encoding = up_encoding;
  layer.order = item(up_order, expert);
  return layer;
}

Linear FusedMoe::gate_of(int64_t expert, const Tensor& inputs, const Tensor& hidden_rows) const {
  Linear layer{hidden_rows, inputs, item(gate, expert), {}, activation, false};
  layer.encoding = gate_encoding;
  layer.order = item(gate_order, expert);
  return layer;
}

Linear FusedMoe::down_of(int64_t expert, const Tensor& hidden_rows, const Tensor& outputs) const {
  Linear layer{
      outputs, hidden_rows, item(down, expert), item(down_bias, expert), Activation::identity,
      false};
  layer.encoding = down_encoding;
  layer.order = item(down_order, expert);
  return layer;
}

void FusedMoe::check() const {
  Expect("x", x).dtype(DType::f32).shape({kAny, kAny}).dense_rows();
  Expect("out", out).like(x).dense_rows();
  check_shared(shared, shared_gate, out);
  Expect("hidden", hidden).shape({check_routing(weights, ids, x.shape[0]), kAny});
  Expect("up", up).shape({kAny, kAny, kAny, kAny});
  const int64_t experts = up.shape[0];
  check_experts(experts);
  Expect("down", down).shape({experts, kAny, kAny, kAny});
  if (up_order) Expect("up_order", up_order).shape({experts, kAny});
  if (down_order) Expect("down_order", down_order).shape({experts, kAny});
  if (up_bias) Expect("up_bias", up_bias).shape({experts, kAny});
  if (down_bias) Expect("down_bias", down_bias).shape({experts, kAny});
  check_limit(limit, activation, gated);

  Tensor hidden_rows = hidden;
  hidden_rows.shape[0] = x.shape[0];
  up_of(0, x, hidden_rows).check();
  down_of(0, hidden_rows, out).check();
  if (!gate) return;
  require(!gated && !up_bias, "a gate that is packed apart goes with a plain `up`, with no bias");
  Expect("gate", gate).shape({experts, kAny, kAny, kAny});
  if (gate_order) Expect("gate_order", gate_order).shape({experts, kAny});
  gate_of(0, x, hidden_rows).check();
}

void ExpertMatmul::check() const {
  Expect("x", x).floating().shape({kAny, kAny}).dense_rows();
  Expect("products", products).dtype(x.dtype).shape({kAny, kAny}).dense_rows();
  const int64_t count = products.shape[0], inputs = x.shape[0], width = products.shape[1];
  require(count <= 1 << 30 && (inputs ? count % inputs == 0 : count == 0),
          "every row of x must have the same number of pairs");
  const auto named = [&](ExpertTile t) { return t.tokens == tile_tokens && t.rows == tile_rows; };
  require(std::any_of(std::begin(kExpertTiles), std::end(kExpertTiles), named),
          "there is no kernel for that tile");
  Expect("block_experts", block_experts).vector(DType::i32, kAny);
  Expect("pairs", pairs).vector(DType::i32, block_experts.shape[0] * tile_tokens);
  Expect("tickets", tickets).dtype(DType::i32).shape({kAny, kAny}).contiguous();

  const int64_t rows = out || !gated ? width : 2 * width, depth = x.shape[1];
  if (scales || row_scales) {
    Expect("slabs", slabs).shape({kAny, kAny, kAny, kAny}).contiguous();
    require(!is_sparse(codes), "experts must not be packed as 2:4");
    if (!has_blocks(codes))
      Expect("scales", scales).shape({slabs.shape[0], kAny, kAny}).contiguous();
    if (has_blocks(codes) && scales) Expect("scales", scales).shape({slabs.shape[0], kAny});
    Expect("row_scales", row_scales).shape({slabs.shape[0], kAny});
    FragmentWeight{item(slabs, 0), item(scales, 0), item(row_scales, 0), codes, group_shift}.check(
        rows, depth);
  } else {
    require(!has_blocks(codes), "blocks need row_scales");
    const int64_t along = parts(depth, kSlabColumns), strips = parts(rows, kSlabRows);
    Expect("slabs", slabs).dtype(x.dtype).shape({kAny, along, strips, kSlabRows, kSlabColumns});
    require(slabs.stride[4] == 1 && (along == 1 || slabs.stride[1] == kSlabColumns) &&
                (strips == 1 || slabs.stride[2] == kSlabRows * slabs.stride[3]),
            "unquantised slabs must be a view of matrices that lie row by row");
  }
  check_experts(slabs.shape[0]);
  if (bias) {
    Expect("bias", bias)
        .dtype(DType::f32)
        .shape({slabs.shape[0], slabs.shape[2] * kSlabRows})
        .dense_rows();
  }
  check_limit(limit, activation, gated);
  if (!out) return;
  Expect("out", out).dtype(x.dtype).shape({kAny, width}).dense_rows();
  const int64_t tokens = out.shape[0];
  Expect("weights", weights).dtype(DType::f32).shape({tokens, kAny}).contiguous();
  require(tokens * weights.shape[1] == count, "there must be one weight for each id");
  Expect("tickets", tickets).shape({tokens, parts(width, kExpertTiles[0].rows)});
  check_shared(shared, shared_gate, out);
}

}  // namespace octavo
