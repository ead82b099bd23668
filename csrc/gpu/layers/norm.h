// RMSNorm and LayerNorm of a block's row, with the residual add, for any kernel that starts so.
//
// In decoding this is all latency. So a thread keeps its first pack in registers and asks for its
// weights before the reduction: a row of up to 8,192 makes one trip to memory. What lies beyond
// that is read again, from the cache.
#pragma once

#include "core/layer_ops.h"
#include "gpu/device/kernel.h"

namespace octavo::gpu {

constexpr int kMaxRowThreads = 1024;

// Thread t has the packs of N columns numbered t, t + blockDim.x, and so on.
template <class T, int N>
class NormalizedRow {
 public:
  OCTAVO_DEVICE explicit NormalizedRow(const Norm& op) : op_(op) {
    const int64_t token = blockIdx.x, width = op.x.shape[1], step = blockDim.x * N;
    const T* x = at<T>(op.x, token);
    T* residual = at<T>(op.residual, token);
    source_ = op.residual ? residual : x;

    if (first() < width) kept_weight_ = load_any<N>(op.weight, first());
    float sum = 0;
    for (int64_t column = first(); column < width; column += step) {
      Floats<N> y = load<N>(x + column);
      if (op.residual) {
        const Floats<N> trunk = load<N>(residual + column);
#pragma unroll
        for (int i = 0; i < N; ++i) y[i] = widen(narrow<T>(fmaf(y[i], op.branch_scale, trunk[i])));
        store(residual + column, y);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) sum += op.center ? y[i] : y[i] * y[i];
      if (column == first()) kept_ = y;
    }
    sum = block_reduce(sum, Sum{});

    mean_ = op.center ? sum / width : 0;
    if (op.center) {
      sum = 0;
      for (int64_t column = first(); column < width; column += step) {
        const Floats<N> y = input(column);
#pragma unroll
        for (int i = 0; i < N; ++i) sum += (y[i] - mean_) * (y[i] - mean_);
      }
      sum = block_reduce(sum, Sum{});
    }
    scale_ = rsqrtf(sum / width + op.eps);
  }

  // Writes this thread's packs to the op's `out`.
  OCTAVO_DEVICE void write() const {
    for (int64_t column = first(); column < op_.x.shape[1]; column += blockDim.x * N) {
      store(at<T>(op_.out, int64_t{blockIdx.x}) + column, (*this)(column));
    }
  }

  // One of this thread's packs.
  OCTAVO_DEVICE Floats<N> operator()(int64_t column) const {
    Floats<N> y = input(column);
    const Floats<N> weight = column == first() ? kept_weight_ : load_any<N>(op_.weight, column);
    const Floats<N> bias = op_.bias ? load_any<N>(op_.bias, column) : Floats<N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = (y[i] - mean_) * scale_ * weight[i] + bias[i];
    return y;
  }

 private:
  static OCTAVO_DEVICE int64_t first() { return threadIdx.x * N; }

  OCTAVO_DEVICE Floats<N> input(int64_t column) const {
    return column == first() ? kept_ : load<N>(source_ + column);
  }

  const Norm& op_;
  const T* source_;
  Floats<N> kept_{}, kept_weight_{};
  float mean_, scale_;
};

}  // namespace octavo::gpu
