#include "core/ngram_ops.h"

#include "bindings/bind.h"

namespace octavo {

void bind_ngram_ops(pybind11::module_& module) {
  module.attr("MAX_NGRAM") = kMaxNgram;
  using H = HashNgrams;
  bind(module, "hash_ngrams", &H::out, &H::ids, &H::multipliers, &H::sizes, &H::offsets,
       &H::boundary, &H::states, &H::query_starts, &H::sources, &H::targets);
  using G = GatherRows;
  bind(module, "gather_rows", &G::out, &G::table, &G::block_scales, &G::ids, &G::first, &G::scale);
}

}  // namespace octavo
