#include "gpu/backend.h"

#include <stdexcept>

#include "core/check.h"

namespace octavo::gpu {
namespace {

const Backend* stand_in = nullptr;

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : previous_(active().exchange_device(device)) {}
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    try {
      active().exchange_device(previous_);
    } catch (const std::runtime_error&) {
      // The device has failed, and the next launch will say so.
    }
  }

 private:
  int previous_;
};

void require_gpu_build() {
  if (active().properties) return;
  throw std::runtime_error(
      "this build of Octavo has CPU kernels only. With nvcc or hipcc on the PATH, rebuild it: "
      "OCTAVO_BACKEND=cuda pip install --force-reinstall --no-deps --no-cache-dir . "
      "(OCTAVO_BACKEND=rocm for an AMD GPU)");
}

}  // namespace

Backend& built() {
  static Backend backend;
  return backend;
}

const Backend& active() { return stand_in ? *stand_in : built(); }

bool emulated() { return stand_in; }

void emulate(const Backend* emulator) { stand_in = emulator; }

Properties properties(int device) {
  require_gpu_build();
  const DeviceGuard guard(device);
  return active().properties(device);
}

bool has_scaled_matmul(int device, DType dtype, bool block_scales) {
  if (!active().has_scaled_matmul) return false;
  const DeviceGuard guard(device);
  return active().has_scaled_matmul(dtype, block_scales);
}

bool& portable_only(const std::string& op_name) {
  static std::unordered_map<std::string, bool> switches;
  return switches[op_name];
}

bool& batch_invariant() {
  thread_local bool on = false;
  return on;
}

void submit(std::string_view op_type, const void* op, int device, void* stream, bool portable) {
  require_gpu_build();
  const auto found = active().launchers.find(op_type);
  require(found != active().launchers.end(), "this op runs on the CPU only, in this build");
  const DeviceGuard guard(device);
  Properties gpu = active().properties(device);
  if (portable) gpu.capability = 0;
  found->second(op, {stream, gpu, batch_invariant()});
}

}  // namespace octavo::gpu
