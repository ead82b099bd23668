#include "cpu/shared_group.h"

#include <linux/memfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "bindings/bind.h"

namespace octavo {
namespace {

// A method that runs the collective, or records it.
template <class... Tensors>
auto submitting(cpu::Step (cpu::SharedGroup::*collective)(const Tensors&...)) {
  return [collective](cpu::SharedGroup& group, Tensors... tensors) {
    require(((tensors.device.kind == Device::cpu) && ...), "the tensors must be on the CPU");
    const int threads = torch::thread_count();
    const pybind11::gil_scoped_release unlocked;
    cpu::submit((group.*collective)(tensors...), threads);
  };
}

// A Python that was built for an old libc lacks `os.memfd_create`.
int create_memory_file(const std::string& name) {
  const int descriptor = syscall(SYS_memfd_create, name.c_str(), MFD_CLOEXEC);
  if (descriptor >= 0) return descriptor;
  PyErr_SetFromErrno(PyExc_OSError);
  throw pybind11::error_already_set();
}

}  // namespace

void bind_shared_group(pybind11::module_& module) {
  module.def("memfd_create", &create_memory_file);
  using G = cpu::SharedGroup;
  pybind11::class_<G>(module, "SharedGroup")
      .def(pybind11::init<Tensor, int, double>(), pybind11::keep_alive<1, 2>())
      .def("all_reduce", submitting(&G::all_reduce))
      .def("all_gather", submitting(&G::all_gather))
      .def("all_to_all", submitting(&G::all_to_all))
      .def("send", submitting(&G::send))
      .def("receive", submitting(&G::receive));
}

}  // namespace octavo
