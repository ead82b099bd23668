// The part of DLPack 1.x that we read. Tensors reach us through its C exchange API, so the module
// needs no torch header and works with any torch from 2.10 on.
#pragma once

#include <cstdint>

namespace octavo::dlpack {

constexpr uint32_t kMajorVersion = 1;

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kRocm = 10, kRocmHost = 11 };

enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBfloat = 4, kE4m3fn = 10, kE5m2 = 12 };

struct Tensor {
  void* data;
  DeviceType device_type;
  int32_t device_id;
  int32_t ndim;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major;
  uint32_t minor;
  const void* previous_api;
  const void* owning_conversions[3];
  int (*view_of)(void* py_object, Tensor* out);
  int (*current_stream)(DeviceType device_type, int32_t device_id, void** stream);
};

}  // namespace octavo::dlpack
