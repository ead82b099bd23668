// What the bindings know of the GPU kernels. Plain C++, and part of every build: in a CPU-only one
// the backend simply has no kernels.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <typeinfo>
#include <unordered_map>

#include "core/tensor.h"

namespace octavo::gpu {

struct Properties {
  int capability;    // Of the code that runs there, as in sm_80; 0 on AMD.
  int processors;    // Streaming multiprocessors, or compute units.
  int shared_bytes;  // The most shared memory that a block may have.
  int driver;        // The newest runtime that the driver serves, as in 13000.

  // Whether the instructions of device/ptx.h exist.
  bool has_mma() const { return capability >= 80; }
};

// Where a kernel is to run. Its device is the current one.
struct Stream {
  void* handle;
  Properties gpu;
  bool invariant;  // See batch_invariant().
};

struct Backend {
  using Launcher = std::function<void(const void* op, const Stream&)>;

  std::string name = "cpu";
  std::string architectures;
  // Throws if the device can run none of the code that was built.
  Properties (*properties)(int device) = nullptr;
  // Makes a device the current one, and returns the one that was.
  int (*exchange_device)(int device) = nullptr;
  // Whether the current device has such a kernel. Null in a build without CUTLASS.
  bool (*has_scaled_matmul)(DType, bool block_scales) = nullptr;
  std::unordered_map<std::string_view, Launcher> launchers;  // By the op's type name.
};

// The backend that was linked in. Its sources fill it as the module loads.
Backend& built();

// The backend in use: the built one, unless tests have put their emulator in its place.
// While they have, tensors in host memory count as being on a GPU.
const Backend& active();
bool emulated();
void emulate(const Backend* emulator);

Properties properties(int device);
bool has_scaled_matmul(int device, DType dtype, bool block_scales);

// The switch that keeps an op off the tensor cores, by the op's name in Python. Its launcher then
// takes the portable kernel. Only a thread that holds the GIL may touch it.
bool& portable_only(const std::string& op_name);

// The calling thread's switch for batch invariance. While it is on, the order of a sum may follow a
// weight's shape and a token's position, but not the other tokens of a launch.
bool& batch_invariant();

void submit(std::string_view op_type, const void* op, int device, void* stream, bool portable);

template <class Op>
void submit(const Op& op, int device, void* stream, bool portable) {
  submit(typeid(Op).name(), &op, device, stream, portable);
}

// A kernel file ends with `const Registration kNorm(norm);`, and that is all that an op needs to
// run on a GPU. A launcher neither allocates nor waits, so that a graph can capture it.
struct Registration {
  template <class Op>
  explicit Registration(void (*launcher)(const Op&, const Stream&)) {
    built().launchers[typeid(Op).name()] = [launcher](const void* op, const Stream& stream) {
      launcher(*static_cast<const Op*>(op), stream);
    };
  }
};

}  // namespace octavo::gpu
