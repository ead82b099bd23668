#include "gpu/cutlass/hopper.h"

namespace octavo::gpu {

// Cooperative, as each block of K needs a second set of accumulators.
using Schedule = cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise;
[[maybe_unused]] const bool kEnlisted = enlist(LargeHopperGemm<Fp8, Schedule>::up_to(kAnyTokens));

}  // namespace octavo::gpu
