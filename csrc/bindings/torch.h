// The calls into torch at run time: views of its tensors, the size of its thread pool, its stream.
#pragma once

#include <pybind11/pybind11.h>

#include "core/tensor.h"

namespace octavo::torch {

// Imports torch and finds its DLPack table. Call once, before anything else here.
void connect();

bool is_tensor(pybind11::handle object);
Tensor view_of(pybind11::handle tensor);
int thread_count();
void* current_stream(int device);

}  // namespace octavo::torch

template <>
struct pybind11::detail::type_caster<octavo::Tensor> {
  PYBIND11_TYPE_CASTER(octavo::Tensor, const_name("torch.Tensor | None"));

  bool load(handle object, bool /*convert*/) {
    if (object.is_none()) return true;
    if (!octavo::torch::is_tensor(object)) return false;
    value = octavo::torch::view_of(object);
    return true;
  }
};
