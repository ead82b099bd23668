// The ops that stand around a GPU library's kernels.
#include "bindings/bind.h"
#include "core/grouped_ops.h"
#include "core/prefill_ops.h"

namespace octavo {

void bind_library_ops(pybind11::module_& module) {
  module.attr("GROUP_TABLE_BYTES") = kGroupTableBytes;
  module.attr("DESCRIPTOR_BYTES") = kDescriptorBytes;
  using E = GroupedExperts;
  bind<Runs::on_gpu_only>(
      module, "grouped_experts", &E::out, &E::x, &E::weights, &E::pairs, &E::pair_experts,
      &E::places, &E::up, &E::up_scales, &E::up_row_scales, &E::up_bias, &E::up_inputs,
      &E::up_input_scales, &E::up_products, &E::down, &E::down_scales, &E::down_row_scales,
      &E::down_bias, &E::down_inputs, &E::down_input_scales, &E::down_products, &E::activation,
      &E::gated, &E::limit, &E::alpha, &E::beta, &E::shared, &E::shared_gate, &E::workspace);
  using M = CutlassMatmul;
  bind<Runs::on_gpu_only>(module, "cutlass_matmul", &M::out, &M::x, &M::weight, &M::workspace);

  using G = GatherKeys;
  bind<Runs::on_gpu_only>(module, "gather_keys", &G::keys, &G::values, &G::key_cache,
                          &G::value_cache, &G::cache_scales, &G::pages, &G::first, &G::length);
  using A = MergeAttention;
  bind<Runs::on_gpu_only>(module, "merge_attention", &A::out, &A::out_lse, &A::part, &A::part_lse,
                          &A::rest, &A::rest_lse);
}

}  // namespace octavo
