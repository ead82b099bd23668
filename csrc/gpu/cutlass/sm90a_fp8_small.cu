#include "gpu/cutlass/hopper.h"

namespace octavo::gpu {

using Schedule = cutlass::gemm::KernelTmaWarpSpecializedPingpongFP8FastAccum;
[[maybe_unused]] const bool kEnlisted = enlist(SmallHopperGemm<Fp8, Schedule>::up_to(kFewTokens));

}  // namespace octavo::gpu
