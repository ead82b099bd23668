#include "core/lora_ops.h"

#include "bindings/bind.h"

namespace octavo {

void bind_lora_ops(pybind11::module_& module) {
  using S = LoraShrink;
  bind(module, "lora_shrink", &S::low, &S::x, &S::a, &S::parts, &S::rows, &S::starts);
  using L = LoraLookup;
  bind(module, "lora_lookup", &L::low, &L::ids, &L::entries, &L::a, &L::parts, &L::rows,
       &L::starts);
  using E = LoraExpand;
  bind(module, "lora_expand", &E::out, &E::low, &E::b, &E::parts, &E::rows, &E::starts);
}

}  // namespace octavo
