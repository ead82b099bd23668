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
  pretended = {capability, processors, shared_bytes, 1};
  octavo::gpu::Backend& backend = octavo::gpu::built();
  backend.name = "emulator";
  backend.properties = [](int) { return pretended; };
  backend.exchange_device = [](int device) { return device; };
  return &backend;
}

void configure(bool last_block_first, bool idle, bool faulty_mma) {
  emulator::settings = {last_block_first, idle, faulty_mma};
  emulator::launches.clear();
}

// Since the last `configure`.
int64_t launch_count() { return emulator::launches.size(); }
const emulator::LaunchRecord* launches() { return emulator::launches.data(); }

int64_t bank_conflicts() { return emulator::bank_conflicts; }
}
