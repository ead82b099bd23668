#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/bind.h"
#include "cpu/layout.h"
#include "cpu/level.h"
#include "cpu/team.h"

namespace py = pybind11;

template <class... Field>
static octavo::Layout checked_layout(Field... field) {
  const octavo::Layout layout{field...};
  layout.check();
  return layout;
}

PYBIND11_MODULE(_C, module) {
  using namespace octavo;
  torch::connect();

  bind_layer_ops(module);
  bind_attention_ops(module);
  bind_gated_stream_ops(module);
  bind_gemm_ops(module);
  bind_library_ops(module);
  bind_lora_ops(module);
  bind_moe_ops(module);
  bind_ngram_ops(module);
  bind_packing_ops(module);
  bind_recurrent_ops(module);
  bind_sampling_ops(module);
  bind_shared_group(module);
  bind_sparse_ops(module);
  bind_stream_ops(module);
  bind_split_norm_ops(module);

  module.def("cpu_levels", &cpu::supported_levels);
  module.def("cpu_level", [] { return cpu::current_level().name; });
  module.def("set_cpu_level", &cpu::set_level);

  py::module_ numa = module.def_submodule("numa");
  numa.def("set_nodes", &cpu::Nodes::set);
  numa.def("first_touch", [](Tensor zeros) {
    const int threads = torch::thread_count();
    const py::gil_scoped_release unlocked;
    cpu::first_touch(zeros, threads);
  });

  module.def("backend", [] { return gpu::built().name; });
  module.def("gpu_architectures", [] { return gpu::built().architectures; });
  module.def("gpu_processors", [](int device) { return gpu::properties(device).processors; });
  module.def("gpu_capability", [](int device) { return gpu::properties(device).capability; });
  module.def("gpu_driver", [](int device) { return gpu::properties(device).driver; });
  module.def("gpu_stream",
             [](int device) { return reinterpret_cast<uintptr_t>(torch::current_stream(device)); });
  module.def("set_portable_only",
             [](const std::string& op, bool portable) { gpu::portable_only(op) = portable; });
  module.def("batch_invariant", [] { return gpu::batch_invariant(); });
  module.def("set_batch_invariant", [](bool on) { gpu::batch_invariant() = on; });
  module.def("gpu_is_emulated", &gpu::emulated);
  module.def("emulate_gpu", [](uintptr_t backend) {
    gpu::emulate(reinterpret_cast<const gpu::Backend*>(backend));
  });

  py::class_<Layout>(module, "Layout")
      .def(py::init(&checked_layout<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int64_t,
                                    int64_t>))
      .def("fill", &Layout::fill);

  py::class_<cpu::Recording>(module, "Recording")
      .def(py::init())
      .def("start", &cpu::Recording::start)
      .def("stop", &cpu::Recording::stop)
      .def("replay", [](const cpu::Recording& recording, int64_t tokens) {
        const int threads = torch::thread_count();
        const py::gil_scoped_release unlocked;
        recording.replay(tokens, threads);
      });
}
