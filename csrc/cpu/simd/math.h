// Elementary functions and activations, lane by lane.
#pragma once

#include "core/layer_ops.h"
#include "cpu/simd/vec.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

// c[0] + x * (c[1] + x * ...)
template <int N>
inline Vec polynomial(Vec x, const float (&c)[N]) {
  Vec y = splat(c[N - 1]);
  for (int i = N - 2; i >= 0; --i) y = fma(y, x, splat(c[i]));
  return y;
}

// Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
constexpr float kRoundToExponent = 0x1.8p23f + 127;
constexpr float kLog2E = 1.44269504f;

// e^x as 2^n * e^r with |r| <= ln(2) / 2, good to 3e-7. Exactly 1 at 0 and exactly 0 below -87.7;
// it saturates above 88.
inline Vec exp(Vec x) {
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  x = min(splat(88), max(splat(-88), x));
  const Vec biased = fma(x, splat(kLog2E), splat(kRoundToExponent)), n = biased - kRoundToExponent;
  const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  return (Vec)((Words)biased << 23) *
         polynomial(r, {1, 1, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f});
}

// 2^x for x <= 0, good to 3e-7, in two thirds of the steps. Exactly 1 at 0 and exactly 0 from -127
// down, which attention's masks rely on.
inline Vec exp2_below_zero(Vec x) {
  x = max(splat(-127), x);
  const Vec biased = x + kRoundToExponent, r = x - (biased - kRoundToExponent);
  return (Vec)((Words)biased << 23) * polynomial(r, {1, 0.693146978f, 0.240222421f, 0.0555073375f,
                                                     0.00967151305f, 0.00132647273f});
}

inline Vec abs(Vec x) { return (Vec)((Words)x & 0x7FFFFFFF); }

inline Vec tanh(Vec x) {
  // The closed form cancels near zero, where the series is exact to a float.
  const Vec series = x * polynomial(x * x, {1, -1 / 3.f, 2 / 15.f, -17 / 315.f, 62 / 2835.f});
  return abs(x) < 0.25f ? series : 1 - 2 / (exp(x + x) + 1);
}

// The normal distribution's CDF, from formula 7.1.26 of Abramowitz and Stegun.
inline Vec normal_cdf(Vec x) {
  const Vec z = abs(x) * 0.70710678f, t = 1 / fma(z, splat(0.3275911f), splat(1));
  const Vec fit =
      polynomial(t, {0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f});
  const Vec tail = 0.5f * t * fit * exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

inline OCTAVO_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::identity: break;
    case Activation::silu: return x / (1 + exp(-x));
    case Activation::gelu: return x * normal_cdf(x);
    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    case Activation::gelu_tanh:
      return x / (1 + exp(x * polynomial(x * x, {-1.59576912f, -1.59576912f * 0.044715f})));
    case Activation::relu: return max(splat(0), x);
    case Activation::tanh: return tanh(x);
    case Activation::relu2: return max(splat(0), x) * max(splat(0), x);
    case Activation::sigmoid: return 1 / (1 + exp(-x));
  }
  return x;
}

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
