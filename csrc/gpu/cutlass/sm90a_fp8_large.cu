#include "gpu/cutlass/hopper.h"

namespace octavo::gpu {

using Schedule = cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum;
[[maybe_unused]] const bool kEnlisted = enlist(LargeHopperGemm<Fp8, Schedule>::up_to(kAnyTokens));

}  // namespace octavo::gpu
