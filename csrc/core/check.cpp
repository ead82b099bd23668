#include "core/check.h"

#include <algorithm>
#include <stdexcept>

namespace octavo {
namespace {

const char* describe(DType dtype) {
  switch (dtype) {
    case DType::f32: return "float32";
    case DType::f16: return "float16";
    case DType::bf16: return "bfloat16";
    case DType::e4m3: return "float8_e4m3fn";
    case DType::e5m2: return "float8_e5m2";
    case DType::i8: return "int8";
    case DType::u8: return "uint8";
    case DType::i32: return "int32";
    case DType::i64: return "int64";
  }
  return "unknown";
}

std::string describe(const int64_t* shape, int rank) {
  std::string text = "[";
  for (int axis = 0; axis < rank; ++axis) {
    if (axis) text += ", ";
    text += shape[axis] == kAny ? "*" : std::to_string(shape[axis]);
  }
  return text + "]";
}

bool is_empty(const Tensor& tensor) {
  return std::count(tensor.shape, tensor.shape + tensor.rank, 0) > 0;
}

}  // namespace

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

Expect::Expect(const char* name, const Tensor& tensor) : name_(name), tensor_(tensor) {
  if (!tensor) fail("must be a tensor, not None");
}

const Expect& Expect::dtype(std::initializer_list<DType> allowed) const {
  if (std::count(allowed.begin(), allowed.end(), tensor_.dtype)) return *this;
  std::string names;
  for (DType type : allowed) names += (names.empty() ? "" : " or ") + std::string(describe(type));
  fail("must be " + names + ", not " + describe(tensor_.dtype));
}

const Expect& Expect::shape(std::initializer_list<int64_t> expected) const {
  return shape(expected.begin(), static_cast<int>(expected.size()));
}

const Expect& Expect::like(const Tensor& other) const {
  return dtype(other.dtype).shape(other.shape, other.rank);
}

const Expect& Expect::shape(const int64_t* expected, int rank) const {
  const auto matches = [](int64_t want, int64_t have) { return want == kAny || want == have; };
  if (rank == tensor_.rank && std::equal(expected, expected + rank, tensor_.shape, matches)) {
    return *this;
  }
  fail("must have shape " + describe(expected, rank) + ", not " +
       describe(tensor_.shape, tensor_.rank));
}

const Expect& Expect::dense_along(int axis) const {
  if (is_empty(tensor_) || tensor_.shape[axis] == 1 || tensor_.stride[axis] == 1) return *this;
  fail("must have stride 1 along axis " + std::to_string(axis) + ", not " +
       std::to_string(tensor_.stride[axis]));
}

const Expect& Expect::contiguous() const {
  if (is_empty(tensor_)) return *this;
  int64_t step = 1;
  for (int axis = tensor_.rank - 1; axis >= 0; step *= tensor_.shape[axis--]) {
    if (tensor_.shape[axis] > 1 && tensor_.stride[axis] != step) {
      fail("must be contiguous; call .contiguous() on it");
    }
  }
  return *this;
}

void Expect::fail(const std::string& problem) const {
  throw std::invalid_argument(name_ + (" " + problem));
}

}  // namespace octavo
