// Argument checks. Each throws std::invalid_argument, which Python sees as a ValueError.
#pragma once

#include <initializer_list>
#include <string>

#include "core/tensor.h"

namespace octavo {

constexpr int64_t kAny = -1;  // In an expected shape: an axis of any length.

void require(bool condition, const char* message);

// Checks one tensor: Expect("x", x).floating().shape({tokens, kAny}).dense_rows();
class Expect {
 public:
  Expect(const char* name, const Tensor& tensor);

  const Expect& dtype(std::initializer_list<DType> allowed) const;
  const Expect& dtype(DType only) const { return dtype({only}); }
  const Expect& floating() const { return dtype({DType::f32, DType::f16, DType::bf16}); }
  // Has a dtype that a model computes in on its device.
  const Expect& activations() const {
    return tensor_.device.kind == Device::cpu ? dtype(DType::f32) : floating();
  }
  const Expect& shape(std::initializer_list<int64_t> expected) const;
  // Has the dtype and shape of `other`.
  const Expect& like(const Tensor& other) const;
  // Neighbours along `axis` are neighbours in memory.
  const Expect& dense_along(int axis) const;
  const Expect& dense_rows() const { return dense_along(tensor_.rank - 1); }
  const Expect& contiguous() const;
  const Expect& vector(DType type, int64_t length) const {
    return dtype(type).shape({length}).contiguous();
  }

 private:
  const Expect& shape(const int64_t* expected, int rank) const;
  [[noreturn]] void fail(const std::string& problem) const;

  const char* name_;
  const Tensor& tensor_;
};

}  // namespace octavo
