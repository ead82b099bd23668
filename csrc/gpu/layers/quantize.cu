// A linear layer's 8-bit inputs, straight from the norm, activation or gate that makes them. A
// block does a row.
//
// A token's scale needs the whole row first. A thread keeps its first pack meanwhile, and works out
// any others twice, from the cache. Static scales and block scales take a single pass.
#include "core/fused_ops.h"
#include "gpu/layers/activation.h"
#include "gpu/layers/gate.h"
#include "gpu/layers/norm.h"

namespace octavo::gpu {
namespace {

constexpr int kPack = 8;

OCTAVO_DEVICE float magnitude(const Floats<kPack>& y) {
  float most = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) most = fmaxf(most, fabsf(y[i]));
  return most;
}

// row(column) gives one of this thread's packs. They are rounded to T first, as the inputs from
// which a checkpoint's scales were calibrated had been.
template <class T, class Row>
OCTAVO_DEVICE void quantize(const QuantizedRows& out, const Row& row) {
  const int64_t token = blockIdx.x;
  const int width = out.values.shape[1], first = threadIdx.x * kPack, step = blockDim.x * kPack;
  const bool integers = out.values.dtype == DType::i8, by_block = out.scales.shape[1] > 1;
  const auto scale_for = [&](float most) { return fmaxf(most, 1e-30f) / (integers ? 127 : 448); };
  const auto rounded = [&](int column) {
    Floats<kPack> y = column < width ? row(column) : Floats<kPack>{};
#pragma unroll
    for (int i = 0; i < kPack; ++i) y[i] = widen(narrow<T>(y[i]));
    return y;
  };

  Floats<kPack> y = rounded(first);
  float scale = out.static_scale;
  if (scale == 0 && !by_block) {
    float most = magnitude(y);
    for (int column = first + step; column < width; column += step) {
      most = fmaxf(most, magnitude(rounded(column)));
    }
    scale = scale_for(block_reduce(most, Max{}));
  }

  for (int column = first; column - first < width; column += step) {  // Whole warps, to shuffle.
    if (column != first) y = rounded(column);
    if (by_block) scale = scale_for(warp_reduce(magnitude(y), Max{}, kScaleBlock / kPack));
    if (column >= width) continue;
    if (by_block ? column % kScaleBlock == 0 : column == 0) {
      *at<float>(out.scales, token, column / kScaleBlock) = scale;
    }
    const float inverse = 1 / scale;
#pragma unroll
    for (int i = 0; i < kPack; ++i) y[i] = y[i] * inverse + out.zero_point;
    integers ? store(at<int8_t>(out.values, token) + column, y)
             : store(at<E4M3>(out.values, token) + column, y);
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxRowThreads) norm_quantize_kernel(const NormAndQuantize op) {
  quantize<T>(op, NormalizedRow<T, kPack>(op));
}

template <class T>
__global__ void __launch_bounds__(kMaxRowThreads)
    activate_quantize_kernel(const ActivateAndQuantize op) {
  quantize<T>(op, [&](int column) {
    return activate<kPack>(op, at<T>(op.x, int64_t{blockIdx.x}) + column, op.values.shape[1]);
  });
}

// A thread reads back only the packs that it wrote itself, so the two norms need no barrier.
template <class T>
__global__ void __launch_bounds__(kMaxRowThreads) sandwich_norm_kernel(const SandwichNorm op) {
  const Norm inner = op.inner();
  NormalizedRow<T, kPack>(inner).write();
  if (op.values) return quantize<T>(op, NormalizedRow<T, kPack>(op));
  if (op.out) return NormalizedRow<T, kPack>(op).write();
  for (int column = threadIdx.x * kPack; column < op.x.shape[1]; column += blockDim.x * kPack) {
    T* residual = at<T>(op.residual, int64_t{blockIdx.x}) + column;
    const Floats<kPack> branch = load<kPack>(at<T>(op.x, int64_t{blockIdx.x}) + column);
    Floats<kPack> y = load<kPack>(residual);
#pragma unroll
    for (int i = 0; i < kPack; ++i) y[i] += branch[i];
    store(residual, y);
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxRowThreads, 1)
    gate_quantize_kernel(const GateAndQuantize op, int lanes) {
  for (int first = 0; first < op.x.shape[1]; first += blockDim.x / lanes) {
    gate_group<T, kPack>(op, first + threadIdx.x / lanes, lanes);
  }
  __syncthreads();
  quantize<T>(op,
              [&](int column) { return load<kPack>(at<T>(op.out, int64_t{blockIdx.x}) + column); });
}

Launch block_a_row(const Tensor& values, std::initializer_list<Tensor> operands) {
  bool aligned = rows_aligned(values);
  for (const Tensor& tensor : operands) aligned = aligned && rows_aligned(tensor);
  require(aligned, "every row must start at a multiple of 16 bytes");
  return {{values.shape[0]}, threads_for(values.shape[1] / kPack, kMaxRowThreads)};
}

void launch_norm_quantize(const NormAndQuantize& op, const Stream& stream) {
  const Launch shape = block_a_row(op.values, {op.x, op.residual, op.weight, op.bias});
  with_float_type(op.x.dtype, [&](auto type) {
    launch(norm_quantize_kernel<decltype(type)>, shape, stream, op);
  });
}

void launch_activate_quantize(const ActivateAndQuantize& op, const Stream& stream) {
  with_float_type(op.x.dtype, [&](auto type) {
    launch(activate_quantize_kernel<decltype(type)>, block_a_row(op.values, {op.x}), stream, op);
  });
}

void launch_sandwich_norm(const SandwichNorm& op, const Stream& stream) {
  require(op.x.shape[1] % kPack == 0, "8 must divide the width");
  const Launch shape = block_a_row(
      op.x, {op.out, op.values, op.residual, op.weight, op.bias, op.inner_weight, op.inner_bias});
  with_float_type(op.x.dtype, [&](auto type) {
    launch(sandwich_norm_kernel<decltype(type)>, shape, stream, op);
  });
}

void launch_gate_quantize(const GateAndQuantize& op, const Stream& stream) {
  require(op.x.shape[2] % kPack == 0, "8 must divide a group's size");
  Launch shape = block_a_row(op.values, {op.out, op.x, op.gate, op.weight});
  int lanes = gate_lanes(op.x.shape[2] / kPack);
  if (lanes > kMostGateLanes) {  // A large group has the whole block: for a norm, the usual one.
    lanes = shape.threads = op.weight ? lanes : shape.threads;
  }
  with_float_type(op.x.dtype, [&](auto type) {
    launch(gate_quantize_kernel<decltype(type)>, shape, stream, op, lanes);
  });
}

const Registration kNormAndQuantize(launch_norm_quantize),
    kActivateAndQuantize(launch_activate_quantize), kSandwichNorm(launch_sandwich_norm),
    kGateAndQuantize(launch_gate_quantize);

}  // namespace
}  // namespace octavo::gpu
