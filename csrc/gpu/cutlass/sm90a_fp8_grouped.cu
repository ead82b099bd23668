#include "gpu/cutlass/grouped.h"

namespace octavo::gpu {

[[maybe_unused]] const bool kEnlisted = GroupedGemm<Fp8>::enlist(DType::e4m3);

}  // namespace octavo::gpu
