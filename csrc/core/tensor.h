// A borrowed view of a tensor: all that a kernel knows about one.
#pragma once

#include <cstdint>

namespace octavo {

enum class DType : uint8_t { f32, f16, bf16, e4m3, e5m2, i8, u8, i32, i64 };

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::i64: return 8;
    case DType::f32:
    case DType::i32: return 4;
    case DType::f16:
    case DType::bf16: return 2;
    default: return 1;
  }
}

struct Device {
  enum Kind : uint8_t { cpu, gpu } kind = cpu;
  int index = 0;

  bool operator==(Device other) const { return kind == other.kind && index == other.index; }
};

struct Tensor {
  static constexpr int kMaxRank = 5;

  void* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  int rank = -1;  // Negative for an optional argument that was left out.
  int64_t shape[kMaxRank] = {};
  int64_t stride[kMaxRank] = {};  // In elements.

  constexpr explicit operator bool() const { return rank >= 0; }

  // The address of an element. Trailing indices that are left out are zero.
  template <class T = char, class... Index>
  T* at(Index... index) const {
    int64_t offset = 0;
    [[maybe_unused]] int axis = 0;
    ((offset += index * stride[axis++]), ...);
    return reinterpret_cast<T*>(static_cast<char*>(data) + offset * size_of(dtype));
  }
};

}  // namespace octavo
