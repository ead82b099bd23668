// What the kernels that write a cache do to a head on its way there.
#pragma once

#include "gpu/device/kernel.h"

namespace octavo::gpu {

// Stores x / scale, saturated. The 8-bit types saturate as they narrow, and only they have a scale.
template <class C, int N>
OCTAVO_DEVICE void store_in_cache(C* target, Floats<N> x, [[maybe_unused]] float scale) {
  if constexpr (sizeof(C) == 1) {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] /= scale;
  } else {
    constexpr float kLargest = std::is_same_v<C, Half>     ? 65504
                               : std::is_same_v<C, BFloat> ? 0x1.fep127f
                                                           : 0x1.fffffep127f;
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = fabsf(x[i]) > kLargest ? copysignf(kLargest, x[i]) : x[i];
  }
  store(target, x);
}

// One of the first 2 * pairs channels of a head after rotary, or with `inverse` turned back.
OCTAVO_DEVICE float rotated(const float* head, int channel, const float* cos_sin, int pairs,
                            bool interleaved, bool inverse = false) {
  const bool second = interleaved ? channel % 2 : channel >= pairs;
  const int pair = interleaved ? channel / 2 : channel - second * pairs;
  const float partner = head[interleaved ? channel ^ 1 : second ? pair : pair + pairs];
  return head[channel] * cos_sin[pair] +
         (second != inverse ? partner : -partner) * cos_sin[pairs + pair];
}

}  // namespace octavo::gpu
