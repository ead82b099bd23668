// From keys and values in shared memory to the B operands of mma, for a cache's two widths.
//
// A `column` is 16 channels. One ldmatrix brings 16 keys by kColumns of them.
#pragma once

#include "gpu/attention/ring.h"

namespace octavo::gpu {

// Shared memory holds T, which mma takes as it is.
template <class T, int D>
struct WideOperands {
  using Layout = Swizzled<D>;
  static constexpr int kColumns = 1;
  static constexpr bool kScaled = false;

  OCTAVO_DEVICE WideOperands(const Plan&, int /*kv_head*/) {}

  OCTAVO_DEVICE void load_keys(uint32_t (&b)[1][4], uint32_t row) const {
    load_matrices(b[0], row);
  }
  OCTAVO_DEVICE void load_values(uint32_t (&b)[1][4], uint32_t row) const {
    load_matrices_transposed(b[0], row);
  }

  // This lane's two A registers for one row of a column of queries.
  static OCTAVO_DEVICE Pack<uint32_t, 2> load_query(const T* column) {
    const auto* pairs = reinterpret_cast<const uint32_t*>(column) + lane_index() % 4;
    return {pairs[0], pairs[4]};
  }

  // Calls take(channel, sum, next channel's sum) for this lane's share of one row of a column.
  template <class Take>
  static OCTAVO_DEVICE void for_pairs(const float* first, const float* second, Take take) {
    take(lane_index() % 4 * 2, first[0], first[1]);
    take(lane_index() % 4 * 2 + 8, second[0], second[1]);
  }
};

// Shared memory holds FP8 as the cache does, and each lane widens what ldmatrix gives it.
//
// ldmatrix takes two channels for one element, so a register's even bytes make one operand and its
// odd bytes another. That shuffles the channels within a column. For keys the queries are shuffled
// to match, and for values the sums are put back in order as they leave. Widening is exact, and
// the cache's scales are applied to the float32 results.
template <class T, int D>
class Fp8Operands {
 public:
  using Layout = Swizzled<D / 2>;
  static constexpr int kColumns = 2;
  static constexpr bool kScaled = true;

  float key_scale, value_scale;

  OCTAVO_DEVICE Fp8Operands(const Plan& plan, int kv_head)
      : key_scale(cache_scale(plan.op, false, kv_head)),
        value_scale(cache_scale(plan.op, true, kv_head)) {
    constexpr bool kHalf = std::is_same_v<T, Half>;
    const bool e4m3 = plan.op.key_cache.dtype == DType::e4m3;
    shift_ = (kHalf ? 0 : 3) + e4m3;
    const float rebias = kHalf ? (e4m3 ? 0x1p8f : 1) : (e4m3 ? 0x1p120f : 0x1p112f);
    rebias_ = narrow_pair<T>(rebias, rebias);
  }

  OCTAVO_DEVICE void load_keys(uint32_t (&b)[2][4], uint32_t row) const {
    uint32_t m[4];
    load_matrices(m, row);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      b[i % 2][i / 2 * 2] = even_bytes(m[i]), b[i % 2][i / 2 * 2 + 1] = odd_bytes(m[i]);
    }
  }
  OCTAVO_DEVICE void load_values(uint32_t (&b)[2][4], uint32_t row) const {
    uint32_t m[4];
    load_matrices_transposed(m, row);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      b[i / 2][i % 2] = even_bytes(m[i]), b[i / 2][i % 2 + 2] = odd_bytes(m[i]);
    }
  }

  static OCTAVO_DEVICE Pack<uint32_t, 2> load_query(const T* column) {
    const auto four = reinterpret_cast<const Pack<uint32_t, 2>*>(column)[lane_index() % 4];
    return {pick_bytes(four[0], four[1], 0x5410), pick_bytes(four[0], four[1], 0x7632)};
  }

  template <class Take>
  static OCTAVO_DEVICE void for_pairs(const float* even, const float* odd, Take take) {
    take(lane_index() % 4 * 4, even[0], odd[0]);
    take(lane_index() % 4 * 4 + 2, even[1], odd[1]);
  }

 private:
  // The exponent and the mantissa move to where T has them, and a power of two mends the bias.
  OCTAVO_DEVICE uint32_t odd_bytes(uint32_t bytes) const {
    constexpr uint32_t kSigns = 0x80008000;
    return fma_pairs<T>(and_xor(bytes, kSigns, (bytes & 0x7F007F00) >> shift_), rebias_, kSigns);
  }
  OCTAVO_DEVICE uint32_t even_bytes(uint32_t bytes) const { return odd_bytes(bytes << 8); }

  uint32_t shift_, rebias_;
};

// For a cache whose elements have kBytes, and stay so in shared memory.
template <class T, int kBytes, int D>
using OperandsFor = std::conditional_t<kBytes == 1, Fp8Operands<T, D>, WideOperands<T, D>>;

}  // namespace octavo::gpu
