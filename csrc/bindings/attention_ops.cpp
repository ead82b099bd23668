#include "core/attention_ops.h"

#include "bindings/bind.h"
#include "core/pooling_ops.h"

namespace octavo {

void bind_attention_ops(pybind11::module_& module) {
  module.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  module.attr("STRIP") = kStrip;
  module.attr("SPLIT_BLOCKS") = kSplitBlocks;
  module.attr("SPLIT_ROWS") = kSplitRows;
  using R = RotateAndCache;
  bind(module, "rotate_and_cache", &R::query, &R::key, &R::value, &R::query_weight, &R::key_weight,
       &R::eps, &R::positions, &R::cos_sin, &R::interleaved, &R::key_cache, &R::value_cache,
       &R::cache_scales, &R::slots, &R::normalize_values);
  using A = Attention;
  bind(module, "attention", &A::out, &A::query, &A::key_cache, &A::value_cache, &A::cache_scales,
       &A::page_table, &A::query_starts, &A::lengths, &A::scale, &A::causal, &A::window,
       &A::soft_cap, &A::alibi_slopes, &A::sinks, &A::last_keys, &A::max_queries, &A::workspace,
       &A::tickets);
  bind<Runs::across_devices>(module, "copy_pages", &CopyPages::target, &CopyPages::source,
                             &CopyPages::pairs);
  module.attr("MAX_POOLED_WIDTH") = kMaxPooledWidth;
  using G = PoolGroups;
  bind(module, "pool_groups", &G::values, &G::gates, &G::position_bias, &G::overlap,
       &G::norm_weight, &G::eps, &G::cos_sin, &G::step_angles, &G::interleaved, &G::trailing,
       &G::pending, &G::entries, &G::positions, &G::pending_slots, &G::entry_slots, &G::page_table,
       &G::query_starts);
}

}  // namespace octavo
