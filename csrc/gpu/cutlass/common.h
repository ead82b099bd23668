// What the kernels on CUTLASS's 2.x and 3.x interfaces share.
#pragma once

#include <cutlass/array.h>
#include <cutlass/cutlass.h>
#include <cutlass/numeric_conversion.h>
#include <cutlass/numeric_types.h>

#include <stdexcept>
#include <string>

#include "core/check.h"
#include "gpu/cutlass/kernels.h"

namespace octavo::gpu {

using Fp8 = cutlass::float_e4m3_t;

template <class Element>
constexpr DType kDTypeOf = std::is_same_v<Element, Fp8> ? DType::e4m3 : DType::i8;

template <class Element>
using Accumulator = std::conditional_t<std::is_same_v<Element, Fp8>, float, int32_t>;

// CUTLASS only moves the outputs, so it is told that they are all float16, and the epilogue decides
// at run time what their bits are. That halves the number of kernels.
using OutputBits = cutlass::half_t;

struct OutputType {
  bool bfloat;
};

// The epilogue, as a functor on fragments of floats.
template <class Floats>
struct Rescale {
  using Arguments = OutputType;

  CUTLASS_HOST_DEVICE auto operator()(const Floats& sums, const Floats& x_scales,
                                      const Floats& weight_scales, const Floats& bias,
                                      OutputType type) const {
    constexpr int N = Floats::kElements;
    const Floats y = cutlass::multiply_add<Floats>{}(cutlass::multiplies<Floats>{}(sums, x_scales),
                                                     weight_scales, bias);
    if (!type.bfloat) return cutlass::NumericArrayConverter<OutputBits, float, N>{}(y);
    const auto bits = cutlass::NumericArrayConverter<cutlass::bfloat16_t, float, N>{}(y);
    return reinterpret_cast<const cutlass::Array<OutputBits, N>&>(bits);
  }
};

// From row to row. torch leaves the stride of a single row arbitrary, and TMA would refuse it.
inline int64_t pitch(const Tensor& matrix) {
  return matrix.shape[0] > 1 ? matrix.stride[0] : matrix.shape[1];
}

template <class Gemm>
void run_gemm(const typename Gemm::Arguments& arguments, const Tensor& workspace,
              const Stream& stream) {
  const auto expect = [](cutlass::Status status) {
    if (status == cutlass::Status::kSuccess) return;
    throw std::runtime_error(std::string("CUTLASS: ") + cutlassGetStatusString(status));
  };
  expect(Gemm::can_implement(arguments));
  require(Gemm::get_workspace_size(arguments) <= static_cast<size_t>(workspace.shape[0]),
          "the workspace is too small");
  expect(Gemm{}(arguments, workspace.data, static_cast<cudaStream_t>(stream.handle)));
}

}  // namespace octavo::gpu
