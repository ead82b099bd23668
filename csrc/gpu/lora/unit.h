// Sixteen tokens times a few panels of an adapter: the work of 32 threads, on any GPU.
//
// An adapter's matrices are thin, so nothing is reused enough to be worth shared memory, and
// operands go from global memory straight to registers. A panel keeps the two weights of a pair of
// k together, as mma wants them. The order of k within an instruction and the order of outputs are
// ours to choose, so a lane reads eight neighbouring inputs at once and ends with four neighbouring
// outputs. Without tensor cores, a lane owns the same sums and takes all their terms itself.
#pragma once

#include "core/lora_ops.h"
#include "gpu/device/kernel.h"

#if OCTAVO_PTX
#include "gpu/device/ptx.h"
#endif

namespace octavo::gpu {

constexpr int kUnitThreads = 32, kUnitTokens = 16, kUnitDepth = 32;

// The tokens of one block, all of one slot. The grid is sized for the worst batch.
class TokenTile {
 public:
  int slot = -1;  // If the block has none.

  template <class Op>
  static int64_t most(const Op& op) {
    const int64_t listed = lesser(op.rows.shape[0], op.low.shape[0]);
    return (listed + lesser(listed, op.parts.shape[0]) * (kUnitTokens - 1)) / kUnitTokens;
  }

  template <class Op>
  OCTAVO_DEVICE TokenTile(const Op& op, int64_t index) : limit_(op.low.shape[0]) {
    const int32_t* starts = at<int32_t>(op.starts);
    // No early exit, so that the loads need not wait for each other.
#pragma unroll 4
    for (int s = 0; s < op.parts.shape[0]; ++s) {
      const int64_t begin = greater(starts[s], 0);
      const int64_t size = greater(lesser(op.rows.shape[0], starts[s + 1]) - begin, 0);
      if (in_range(index * kUnitTokens, size)) {
        slot = s;
        rows_ = at<int32_t>(op.rows) + begin + index * kUnitTokens;
        count_ = size - index * kUnitTokens;
      }
      index -= ceil_div(size, kUnitTokens);
    }
  }

  // The row of one of the tile's tokens, or -1.
  OCTAVO_DEVICE int token(int i) const {
    return i < count_ && in_range(rows_[i], limit_) ? rows_[i] : -1;
  }

 private:
  const int32_t* rows_ = nullptr;
  int count_ = 0;
  int64_t limit_;
};

// Some neighbouring panels of one matrix.
struct Panels {
  const Tensor& bank;
  int64_t offset;  // In elements.
  int count, depth;

  // Where the weights of k and k + 1 start, for an even k.
  OCTAVO_DEVICE int64_t at(int panel, int k, int output) const {
    return offset + (int64_t{panel} * (depth + depth % 2) + k) * kPanel + 2 * output;
  }
};

// N elements of a tensor whose type is known only at run time.
template <int N>
OCTAVO_DEVICE Floats<N> load_at(const Tensor& tensor, int64_t offset) {
  if (tensor.dtype == DType::f32) return load<N>(at<float>(tensor) + offset);
  if (tensor.dtype == DType::f16) return load<N>(at<Half>(tensor) + offset);
  return load<N>(at<BFloat>(tensor) + offset);
}

// Some columns of a matrix, as inputs. Whatever lies beyond them reads as zero.
template <class T>
struct Inputs {
  const Tensor& matrix;
  int first, depth;

  // Eight of them, from k on.
  OCTAVO_DEVICE Pack<T, 8> read(int row, int k) const {
    Pack<T, 8> x = {};
    if (row < 0 || k >= depth) return x;
    const T* source = at<T>(matrix, row) + first + k;
    if (k + 8 <= depth && reinterpret_cast<uintptr_t>(source) % 16 == 0) {
      return bit_cast<Pack<T, 8>>(*reinterpret_cast<const WordsOf<Pack<T, 8>>*>(source));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (k + i < depth) x[i] = source[i];
    }
    return x;
  }
};

// With kMma, the weights are of type T, and inputs are rounded to it.
template <class T, bool kMma, int kPanels>
class Unit {
 public:
  // A lane has outputs column() to column() + 3 of each panel, for two tokens.
  int tokens[2];
  Floats<4> sums[kPanels][2] = {};

  static OCTAVO_DEVICE int column() { return threadIdx.x % 4 * 4; }
  static OCTAVO_DEVICE int place(int half) { return threadIdx.x % kUnitThreads / 4 + 8 * half; }

  OCTAVO_DEVICE explicit Unit(const TokenTile& tile)
      : tokens{tile.token(place(0)), tile.token(place(1))} {}

  // Adds the terms from k to k + kUnitDepth.
  template <class X>
  OCTAVO_DEVICE void add(const Inputs<X>& x, const Panels& w, int k) {
    if constexpr (!kMma) {
      add_by_lane(x, w, k);
#if OCTAVO_PTX
    } else if constexpr (kHasMma) {
      add_by_mma(x, w, k + threadIdx.x % 4 * 8);
#endif
    }
  }

 private:
  template <class X>
  OCTAVO_DEVICE void add_by_lane(const Inputs<X>& x, const Panels& w, int first) {
    if (tokens[0] < 0 && tokens[1] < 0) return;
#pragma unroll 1
    for (int k = first; k < lesser(first + kUnitDepth, w.depth); k += 8) {
      const Pack<X, 8> inputs[] = {x.read(tokens[0], k), x.read(tokens[1], k)};
#pragma unroll
      for (int i = 0; i < 4 * kPanels; ++i) {
        const int panel = i / 4, j = i % 4 * 2;
        if (panel >= w.count || k + j >= w.depth) continue;
        const Floats<8> weights = load_at<8>(w.bank, w.at(panel, k + j, column()));
#pragma unroll
        for (int n = 0; n < 16; ++n) {
          sums[panel][n / 8][n % 8 / 2] += widen(inputs[n / 8][j + n % 2]) * weights[n % 8];
        }
      }
    }
  }

#if OCTAVO_PTX
  template <class X>
  static OCTAVO_DEVICE Bytes16 operand(const Pack<X, 8>& x) {
    return bit_cast<Bytes16>(x);
  }
  static OCTAVO_DEVICE Bytes16 operand(const Floats<8>& x) {
    Bytes16 pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = narrow_pair<T>(x[2 * i], x[2 * i + 1]);
    return pairs;
  }

  // Tokens are the A operand. One instruction takes a panel's even outputs, and another its odd.
  template <class X>
  OCTAVO_DEVICE void add_by_mma(const Inputs<X>& x, const Panels& w, int k) {
    using Words = Pack<uint32_t, 2>;
    Words b[kPanels][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kPanels; ++i) {
      const int panel = i / 4, j = k + i % 4 * 2;
      if (panel >= w.count || j >= w.depth) continue;
      b[panel][i % 4] =
          *reinterpret_cast<const Words*>(at<T>(w.bank) + w.at(panel, j, 2 * place(0)));
    }
    const Bytes16 upper = operand(x.read(tokens[0], k)), lower = operand(x.read(tokens[1], k));
#pragma unroll
    for (int i = 0; i < 4 * kPanels; ++i) {
      const int panel = i / 4, j = i & 2, odd = i % 2;
      auto& [top, bottom] = sums[panel];
      float d[] = {top[odd], top[2 + odd], bottom[odd], bottom[2 + odd]};
      const uint32_t a[] = {upper[j], lower[j], upper[j + 1], lower[j + 1]};
      mma<T>(d, a, b[panel][j][odd], b[panel][j + 1][odd]);
      top[odd] = d[0], top[2 + odd] = d[1], bottom[odd] = d[2], bottom[2 + odd] = d[3];
    }
  }
#endif
};

// Calls body(T{}, std::bool_constant<kMma>{}) for these activations and weights.
template <class Body>
void with_unit_type(const Tensor& activations, const Tensor& weights, const Stream& stream,
                    Body body) {
  require(rows_aligned(weights), "adapters must start at a multiple of 16 bytes");
  with_float_type(activations.dtype, [&](auto type) {
    if constexpr (OCTAVO_PTX && sizeof type == 2) {
      if (stream.gpu.has_mma() && weights.dtype == activations.dtype) {
        return body(type, std::true_type{});
      }
    }
    body(type, std::false_type{});
  });
}

}  // namespace octavo::gpu
