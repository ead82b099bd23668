#include "gpu/cutlass/hopper.h"

namespace octavo::gpu {

using Schedule = cutlass::gemm::KernelTmaWarpSpecializedPingpong;
[[maybe_unused]] const bool kEnlisted =
    enlist(LargeHopperGemm<int8_t, Schedule>::up_to(kAnyTokens));

}  // namespace octavo::gpu
