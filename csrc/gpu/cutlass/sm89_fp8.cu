#include "gpu/cutlass/ampere.h"

namespace octavo::gpu {

[[maybe_unused]] const bool kEnlisted = enlist(AmpereGemm<Fp8>::up_to(kAnyTokens));

}  // namespace octavo::gpu
