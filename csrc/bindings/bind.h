// Turns an op's struct into a Python function that checks it and hands it to a backend.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>

#include "bindings/torch.h"
#include "core/check.h"
#include "cpu/kernel.h"
#include "gpu/backend.h"

namespace octavo {

// Where an op runs. It has a GPU kernel if a file under csrc/gpu registers one.
enum class Runs {
  anywhere,
  on_gpu_only,     // It has no CPU kernel.
  across_devices,  // On a GPU, some of its tensors may be in pinned host memory.
};

// Finds the one device that an op runs on.
class CommonDevice {
 public:
  explicit CommonDevice(Runs runs) : reaches_host_(runs == Runs::across_devices) {}

  void add(const Tensor& tensor) {
    if (!tensor) return;
    const bool mixed = found_ && device_.kind != tensor.device.kind;
    require(!found_ || device_ == tensor.device || (mixed && reaches_host_),
            "all tensors must be on the same device");
    if (!found_ || tensor.device.kind == Device::gpu) device_ = tensor.device;
    found_ = true;
  }
  template <class Scalar>
  void add(const Scalar&) {}

  Device get() const { return device_; }

 private:
  bool reaches_host_, found_ = false;
  Device device_{};
};

template <Runs runs, class Op>
void submit(const Op& op, Device device, bool portable) {
  if (device.kind == Device::gpu) {
    void* stream = torch::current_stream(device.index);
    const pybind11::gil_scoped_release unlocked;  // A launch waits when the queue is full.
    gpu::submit(op, device.index, stream, portable);
  } else if constexpr (runs == Runs::on_gpu_only) {
    require(false, "this op runs on a GPU only");
  } else {
    const int threads = torch::thread_count();
    const pybind11::gil_scoped_release unlocked;
    cpu::submit(cpu::step_for(op), threads);
  }
}

// Defines `name`, whose positional arguments are the given fields.
template <Runs runs = Runs::anywhere, class Op, class... Field>
void bind(pybind11::module_& module, const char* name, Field Op::*... field) {
  const bool* portable = &gpu::portable_only(name);
  module.def(name, [name, portable, field...](Field... argument) {
    try {
      Op op{};
      CommonDevice device(runs);
      ((op.*field = argument, device.add(argument)), ...);
      op.check();
      submit<runs>(op, device.get(), *portable);
    } catch (const std::invalid_argument& error) {
      throw pybind11::value_error(std::string(name) + ": " + error.what());
    }
  });
}

void bind_layer_ops(pybind11::module_& module);
void bind_attention_ops(pybind11::module_& module);
void bind_gated_stream_ops(pybind11::module_& module);
void bind_gemm_ops(pybind11::module_& module);
void bind_library_ops(pybind11::module_& module);
void bind_lora_ops(pybind11::module_& module);
void bind_moe_ops(pybind11::module_& module);
void bind_ngram_ops(pybind11::module_& module);
void bind_packing_ops(pybind11::module_& module);
void bind_recurrent_ops(pybind11::module_& module);
void bind_sampling_ops(pybind11::module_& module);
void bind_shared_group(pybind11::module_& module);
void bind_sparse_ops(pybind11::module_& module);
void bind_stream_ops(pybind11::module_& module);
void bind_split_norm_ops(pybind11::module_& module);

}  // namespace octavo
