#include "core/moe_ops.h"

#include "bindings/bind.h"
#include "core/expert_sum.h"
#include "core/routing_ops.h"

namespace octavo {

void bind_moe_ops(pybind11::module_& module) {
  module.attr("MAX_EXPERTS") = kMaxExperts;
  using T = TopkSoftmax;
  bind(module, "topk_softmax", &T::weights, &T::ids, &T::logits, &T::renormalize,
       &T::expert_scales);
  module.attr("MAX_EXPERT_GROUPS") = kMaxExpertGroups;
  using S = TopkSigmoid;
  bind(module, "topk_sigmoid", &S::weights, &S::ids, &S::logits, &S::bias, &S::groups,
       &S::top_groups, &S::renormalize, &S::scale);
  using P = TopkSoftplus;
  bind(module, "topk_softplus", &P::weights, &P::ids, &P::logits, &P::bias, &P::table,
       &P::token_ids, &P::scale);
  using A = AlignBlocks;
  bind(module, "moe_align_block_size", &A::pairs, &A::block_experts, &A::length, &A::ids,
       &A::experts, &A::block_size, &A::num_tokens);
  using F = FusedMoe;
  bind(module, "fused_moe", &F::out, &F::x, &F::weights, &F::ids, &F::up, &F::up_encoding,
       &F::up_order, &F::down, &F::down_encoding, &F::down_order, &F::activation, &F::gated,
       &F::shared, &F::shared_gate, &F::hidden, &F::up_bias, &F::down_bias, &F::limit, &F::alpha,
       &F::beta, &F::gate, &F::gate_encoding, &F::gate_order);
  using U = SumExperts;
  bind(module, "sum_experts", &U::out, &U::products, &U::weights, &U::ids, &U::experts, &U::shared,
       &U::shared_gate);

  pybind11::list tiles;
  for (const ExpertTile& tile : kExpertTiles)
    tiles.append(pybind11::make_tuple(tile.tokens, tile.rows));
  module.attr("EXPERT_TILES") = tiles;
  using M = ExpertMatmul;
  bind<Runs::on_gpu_only>(module, "expert_matmul", &M::products, &M::x, &M::slabs, &M::scales,
                          &M::row_scales, &M::codes, &M::group_shift, &M::pairs, &M::block_experts,
                          &M::tile_tokens, &M::tile_rows, &M::tickets, &M::activation, &M::gated,
                          &M::bias, &M::limit, &M::alpha, &M::beta, &M::out, &M::weights,
                          &M::shared, &M::shared_gate);
}

}  // namespace octavo
