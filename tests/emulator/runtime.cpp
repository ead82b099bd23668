// Stands in for csrc/gpu/device/runtime.cu, and gives Python its way in.
#include "gpu/device/kernel.h"

namespace {
octavo::gpu::Properties pretended;
}

int64_t emulator::bank_conflicts = 0;

octavo::Tensor octavo::gpu::mapped(Tensor tensor) { return tensor; }

#pragma GCC visibility push(default)
extern "C" {

// The backend to hand to `_C.emulate_gpu`, set up as the given GPU.
const void* emulated_backend(int warp_width, int capability, int processors, int shared_bytes) {
  emulator::warp_width = warp_width;
  pretended = {capability, processors, shared_bytes};
  octavo::gpu::Backend& backend = octavo::gpu::built();
  backend.name = "emulator";
  backend.properties = [](int) { return pretended; };
  backend.exchange_device = [](int device) { return device; };
  return &backend;
}

int64_t bank_conflicts() { return emulator::bank_conflicts; }
}
