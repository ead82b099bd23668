// From a slab's codes to the operands of mma, in registers. See slab.h for the layout.
//
// No integer is converted. Its bits are planted in the mantissa of a power of two whose last place
// is worth 1, and that power is subtracted along with the zero point: all exact, two at a time.
// Only the product with the scale rounds, as it does in a 16-bit copy of the weight.
#pragma once

#include "gpu/device/ptx.h"
#include "gpu/gemm/slab.h"

namespace octavo::gpu {

// The scale and zero point of one row and group.
template <class T, Codes C>
class Dequantizer {
 public:
  OCTAVO_DEVICE explicit Dequantizer(uint32_t word) {
    float scale = bit_cast<float>(word);  // The zero point lies far below what is kept of it.
    if constexpr (C == Codes::e4m3) scale *= kHalf ? 0x1p8f : 0x1p120f;  // The exponents' biases.
    scale_ = narrow_pair<T>(scale, scale);
    if constexpr (kInTwoParts) {
      const float offset = 128 - static_cast<int>(word & 0xFF);
      offset_ = narrow_pair<T>(offset, offset);
    } else {
      offset_ = pick_bytes(word, kPower | kSigns, 0x5050);
    }
  }

  OCTAVO_DEVICE uint32_t operator()(uint32_t pair) const {
    uint32_t x;
    if constexpr (C == Codes::e4m3) {
      x = and_xor(pair << 8, kSigns, (pair & 0x007F007F) << (kHalf ? 7 : 4));
    } else if constexpr (kInTwoParts) {
      // Seven bits on top of 128, and the eighth, in the exponent, turns -256 into -128.
      x = add(add(and_xor(pair, 0x007F007F, kPower), and_xor(pair, 0x00800080, 0xC380C380)),
              offset_);
    } else {
      x = add(and_xor(pair, bits_of(C) == 4 ? 0x000F000F : 0x00FF00FF, kPower), offset_);
    }
    return fma_pairs<T>(x, scale_, kSigns);
  }

 private:
  static constexpr bool kHalf = std::is_same_v<T, Half>;
  static constexpr bool kInTwoParts = !kHalf && bits_of(C) == 8;  // The mantissa is too short.
  static constexpr uint32_t kSigns = 0x80008000;
  static constexpr uint32_t kPower = kHalf ? 0x64006400 : 0x43004300;  // 1024, or 128.

  // sm_80 has no other arithmetic on bfloat16.
  static OCTAVO_DEVICE uint32_t add(uint32_t a, uint32_t b) {
    return fma_pairs<T>(a, kHalf ? 0x3C003C00 : 0x3F803F80, b);
  }

  uint32_t scale_, offset_;
};

// A warp's 16 rows by 32 columns of a weight, ready to multiply.
template <class T, Codes C>
class Fragment {
  using U = Unit<C>;

 public:
  // `scales` points at the entry of the slab's first row, in the unit's group.
  OCTAVO_DEVICE void load(const uint32_t* slab, int unit, const uint32_t* scales) {
    const U codes = U::load(slab, unit, lane_index());
    const ScaleWords words = reinterpret_cast<const ScaleWords*>(scales)[lane_index() / 4];
    const Dequantizer<T, C> even(words[0]), odd(words[1]);
#pragma unroll
    for (int i = 0; i < 4 * U::kSquares; ++i) {
      a_[i / 4][i % 4] = i % 2 ? odd(codes.pair(i)) : even(codes.pair(i));
    }
    if constexpr (U::kSparse) {
      // Places must ascend even in a slab of zeros beyond the last row. No valid word is lower.
      places_ = greater(U::places(slab, lane_index()), 0x44444444u);
    }
  }

  // `x` is 8 tokens by 32 columns, as load_matrices gives four matrices side by side. With
  // g = lane / 4 and c = 2 * (lane % 4), `sums` are (row, token) = (2g, c), (2g, c + 1),
  // (2g + 1, c), (2g + 1, c + 1). They lack their rows' scales. `unit` must unroll to a constant.
  OCTAVO_DEVICE void multiply(float (&sums)[4], const uint32_t (&x)[4], int unit) const {
    if constexpr (U::kSparse) {
      unit == 0 ? sparse_mma<T, 0>(sums, a_[0], x, places_)
                : sparse_mma<T, 1>(sums, a_[0], x, places_);
    } else {
      mma<T>(sums, a_[0], x[0], x[1]);
      mma<T>(sums, a_[1], x[2], x[3]);
    }
  }

 private:
  uint32_t a_[U::kSquares][4], places_;
};

}  // namespace octavo::gpu
