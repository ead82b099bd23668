#include "gpu/cutlass/split.h"

namespace octavo::gpu {

using Schedule = cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise;
[[maybe_unused]] const bool kEnlisted = SplitGemm<Fp8, Schedule>::enlist();

}  // namespace octavo::gpu
