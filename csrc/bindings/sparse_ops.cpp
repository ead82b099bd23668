#include "core/sparse_ops.h"

#include "bindings/bind.h"

namespace octavo {

void bind_sparse_ops(pybind11::module_& module) {
  module.attr("MAX_ROW_WIDTH") = kMaxRowWidth;
  module.attr("MAX_VALUE_SIZE") = kMaxValueSize;
  using S = SelectEntries;
  bind(module, "select_entries", &S::indices, &S::counts, &S::query, &S::weights, &S::keys,
       &S::page_table, &S::ratio, &S::query_starts, &S::lengths, &S::top_k, &S::expand, &S::tail,
       &S::workspace);
  using A = AttendRows;
  bind(module, "attend_rows", &A::out, &A::query, &A::keys, &A::values, &A::scales, &A::page_table,
       &A::ratio, &A::window, &A::indices, &A::counts, &A::more_keys, &A::more_values,
       &A::more_scales, &A::more_page_table, &A::more_ratio, &A::more_window, &A::more_indices,
       &A::more_counts, &A::query_starts, &A::lengths, &A::scale, &A::sinks, &A::max_queries,
       &A::workspace);
}

}  // namespace octavo
