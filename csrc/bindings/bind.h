// Turns an op's struct into a Python function that checks it and hands it to a backend.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "bindings/torch.h"
#include "core/check.h"
#include "cpu/kernel.h"

namespace octavo {

// Finds the one device that an op's tensors are on.
class CommonDevice {
 public:
  void add(const Tensor& tensor) {
    if (!tensor) return;
    require(!device_ || *device_ == tensor.device, "all tensors must be on the same device");
    device_ = tensor.device;
  }
  template <class Scalar>
  void add(const Scalar&) {}

  Device get() const { return *device_; }

 private:
  std::optional<Device> device_;
};

template <class Op>
void submit(const Op& op, Device device) {
  require(device.kind == Device::cpu, "this build of Octavo has CPU kernels only");
  const int threads = torch::thread_count();
  const pybind11::gil_scoped_release unlocked;
  cpu::submit(cpu::step_for(op), threads);
}

// Defines `name`, whose positional arguments are the given fields.
template <class Op, class... Field>
void bind(pybind11::module_& module, const char* name, Field Op::*... field) {
  module.def(name, [name, field...](Field... argument) {
    try {
      Op op{};
      CommonDevice device;
      ((op.*field = argument, device.add(argument)), ...);
      op.check();
      submit(op, device.get());
    } catch (const std::invalid_argument& error) {
      throw pybind11::value_error(std::string(name) + ": " + error.what());
    }
  });
}

void bind_layer_ops(pybind11::module_& module);
void bind_attention_ops(pybind11::module_& module);
void bind_sampling_ops(pybind11::module_& module);

}  // namespace octavo
