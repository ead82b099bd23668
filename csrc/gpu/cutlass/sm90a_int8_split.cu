#include "gpu/cutlass/split.h"

namespace octavo::gpu {

using Schedule = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
[[maybe_unused]] const bool kEnlisted = SplitGemm<int8_t, Schedule>::enlist();

}  // namespace octavo::gpu
