#include "gpu/cutlass/grouped.h"

namespace octavo::gpu {

[[maybe_unused]] const bool kBFloat = GroupedGemm<cutlass::bfloat16_t>::enlist(DType::bf16);
[[maybe_unused]] const bool kHalf = GroupedGemm<cutlass::half_t>::enlist(DType::f16);

}  // namespace octavo::gpu
