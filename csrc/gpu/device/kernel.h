// What every kernel file includes: launching, addressing tensors, and choosing an instantiation.
//
// A kernel cannot raise, so it skips whatever an index puts out of bounds.
#pragma once

#include <initializer_list>

#include "core/check.h"
#include "core/tensor.h"
#include "gpu/device/collective.h"

namespace octavo::gpu {

template <class T>
constexpr T ceil_div(T a, std::common_type_t<T> b) {
  return (a + b - 1) / b;
}

// By value, unlike std::min, so that device code may pass them host constants.
template <class T>
constexpr T lesser(T a, std::common_type_t<T> b) {
  return b < a ? b : a;
}
template <class T>
constexpr T greater(T a, std::common_type_t<T> b) {
  return a < b ? b : a;
}

constexpr bool in_range(int64_t index, int64_t size) { return index >= 0 && index < size; }

// The address of an element, by 64-bit offsets. Trailing indices that are left out are zero.
template <class T, class... Index>
constexpr T* at(const Tensor& tensor, Index... index) {
  int64_t offset = 0;
  [[maybe_unused]] int axis = 0;
  ((offset += index * tensor.stride[axis++]), ...);
  return static_cast<T*>(tensor.data) + offset;
}

struct Grid {
  int64_t x, y = 1, z = 1;
};

struct Launch {
  Grid blocks;
  int threads;
  int shared_bytes = 0;  // For dynamic_shared().
};

// Queues a kernel, unless its grid is empty. Throws if the runtime refuses it.
template <class... Parameter>
void launch(void (*kernel)(Parameter...), const Launch& shape, const Stream& stream,
            const std::common_type_t<Parameter>&... argument) {
  const Grid& grid = shape.blocks;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  require(grid.x <= INT32_MAX && grid.y <= UINT16_MAX && grid.z <= UINT16_MAX,
          "the tensors are too large for one GPU launch");
  enqueue<Parameter...>(kernel, dim3(grid.x, grid.y, grid.z), shape.threads, shape.shared_bytes,
                        stream, argument...);
}

// The fewest threads, in whole warps of either width, that cover `work`; at most `limit`.
constexpr int threads_for(int64_t work, int limit) {
  return static_cast<int>(lesser<int64_t>(ceil_div(greater(work, 1), 64) * 64, limit));
}

// A tensor on the GPU as it is, or one in pinned host memory at the address that the GPU sees.
Tensor mapped(Tensor tensor);

// Whether every row starts at a multiple of 16 bytes. True of a tensor that was left out.
// A lone token counts as one of many, so that it gets the kernel that they would.
inline bool rows_aligned(const Tensor& tensor) {
  auto bits = reinterpret_cast<uintptr_t>(tensor.data);
  for (int axis = 0; axis + 1 < tensor.rank; ++axis) {
    const bool counts = tensor.shape[axis] > 1 || (axis == 0 && tensor.stride[0] > 1);
    if (counts) bits |= tensor.stride[axis] * size_of(tensor.dtype);
  }
  return bits % 16 == 0;
}

// Calls body(Half{}) or body(BFloat{}).
template <class Body>
void with_16_bit_type(DType dtype, Body body) {
  require(dtype == DType::f16 || dtype == DType::bf16, "this kernel takes float16 or bfloat16");
  dtype == DType::f16 ? body(Half{}) : body(BFloat{});
}

template <class Body>
void with_float_type(DType dtype, Body body) {
  dtype == DType::f32 ? body(float{}) : with_16_bit_type(dtype, body);
}

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls body(Constant<8>) if all rows can move in packs of eight, and otherwise body(Constant<1>).
template <class Body>
void with_pack_size(int64_t width, std::initializer_list<Tensor> tensors, Body body) {
  bool wide = width % 8 == 0;
  for (const Tensor& tensor : tensors) wide = wide && rows_aligned(tensor);
  wide ? body(Constant<8>{}) : body(Constant<1>{});
}

// Whether N columns of a row can move as one pack: all exist, and the first is aligned.
template <class T, int N>
OCTAVO_DEVICE bool is_whole_pack(const Tensor& matrix, int64_t row, int column) {
  const auto address = reinterpret_cast<uintptr_t>(at<T>(matrix, row) + column);
  return address % (N * sizeof(T)) == 0 && column + N <= matrix.shape[1];
}

// These leave out whatever lies beyond the end of the row.
template <class T, int N>
OCTAVO_DEVICE Floats<N> load_clipped(const Tensor& matrix, int64_t row, int column) {
  const T* source = at<T>(matrix, row) + column;
  if (is_whole_pack<T, N>(matrix, row, column)) return load<N>(source);
  Floats<N> x;
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = column + i < matrix.shape[1] ? widen(source[i]) : 0;
  return x;
}

template <class T, int N>
OCTAVO_DEVICE void store_clipped(const Tensor& matrix, int64_t row, int column,
                                 const Floats<N>& x) {
  T* target = at<T>(matrix, row) + column;
  if (is_whole_pack<T, N>(matrix, row, column)) return store(target, x);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (column + i < matrix.shape[1]) target[i] = narrow<T>(x[i]);
  }
}

// Loads from a tensor whose float type is known only at run time. For operands such as a norm's
// weight, which are not worth an instantiation each.
template <int N, class... Index>
OCTAVO_DEVICE Floats<N> load_any(const Tensor& tensor, Index... index) {
  if (tensor.dtype == DType::f32) return load<N>(at<float>(tensor, index...));
  if (tensor.dtype == DType::f16) return load<N>(at<Half>(tensor, index...));
  return load<N>(at<BFloat>(tensor, index...));
}

}  // namespace octavo::gpu
