#include "gpu/cutlass/ampere.h"

namespace octavo::gpu {

[[maybe_unused]] const bool kEnlisted = enlist(AmpereGemm<int8_t>::up_to(kAnyTokens));

}  // namespace octavo::gpu
