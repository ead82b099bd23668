#include "bindings/torch.h"

#include <algorithm>
#include <optional>

#include "bindings/dlpack.h"
#include "core/check.h"
#include "gpu/backend.h"

namespace py = pybind11;

namespace octavo::torch {
namespace {

// Held for the life of the process.
py::handle tensor_type;
py::handle get_num_threads;
const dlpack::ExchangeApi* exchange;

DType dtype_of(const dlpack::Tensor& tensor) {
  static constexpr struct {
    dlpack::TypeCode code;
    DType dtype;
  } kKnown[] = {
      {dlpack::kFloat, DType::f32},   {dlpack::kFloat, DType::f16}, {dlpack::kBfloat, DType::bf16},
      {dlpack::kE4m3fn, DType::e4m3}, {dlpack::kE5m2, DType::e5m2}, {dlpack::kInt, DType::i8},
      {dlpack::kUInt, DType::u8},     {dlpack::kInt, DType::i32},   {dlpack::kInt, DType::i64},
  };
  for (const auto [code, dtype] : kKnown) {
    if (code == tensor.code && size_of(dtype) * 8 == tensor.bits) return dtype;
  }
  throw py::value_error("no op takes this dtype; use float32, float16, bfloat16 or int32");
}

Device device_of(const dlpack::Tensor& tensor) {
  switch (tensor.device_type) {
    case dlpack::kCpu:
    case dlpack::kCudaHost:
    case dlpack::kRocmHost: return {gpu::emulated() ? Device::gpu : Device::cpu, 0};
    case dlpack::kCuda:
    case dlpack::kRocm: return {Device::gpu, tensor.device_id};
  }
  throw py::value_error("tensors must be on the CPU, or on a CUDA or ROCm device");
}

void* dlpack_stream(int device) {
  const auto type = gpu::built().name == "rocm" ? dlpack::kRocm : dlpack::kCuda;
  void* stream;
  if (exchange->current_stream(type, device, &stream) != 0) throw py::error_already_set();
  return stream;
}

py::module_ cuda() { return py::module_::import("torch.cuda"); }

void* handle_of(py::handle stream) {
  return reinterpret_cast<void*>(stream.attr("cuda_stream").cast<uintptr_t>());
}

// Some ROCm builds of torch answer DLPack with the default stream, whichever is current. A graph
// would then be captured without our kernels.
bool dlpack_follows_torch(int device) {
  const py::object side = cuda().attr("Stream")(device), scope = cuda().attr("stream")(side);
  scope.attr("__enter__")();
  const bool follows = dlpack_stream(device) == handle_of(side);
  scope.attr("__exit__")(py::none(), py::none(), py::none());
  return follows;
}

}  // namespace

void connect() {
  const py::module_ torch = py::module_::import("torch");
  tensor_type = py::object(torch.attr("Tensor")).release();
  get_num_threads = py::object(torch.attr("get_num_threads")).release();
  const py::object table = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  if (!py::isinstance<py::capsule>(table)) {
    throw py::import_error("Octavo needs torch 2.10 or later: pip install --upgrade torch");
  }
  exchange = table.cast<py::capsule>().get_pointer<const dlpack::ExchangeApi>();
  if (exchange->major != dlpack::kMajorVersion) {
    throw py::import_error("this torch speaks a newer DLPack than Octavo does; upgrade Octavo");
  }
}

bool is_tensor(py::handle object) { return py::isinstance(object, tensor_type); }

Tensor view_of(py::handle tensor) {
  dlpack::Tensor source;
  if (exchange->view_of(tensor.ptr(), &source) != 0) throw py::error_already_set();
  require(source.ndim <= Tensor::kMaxRank, "no op takes a tensor of more than 5 dimensions");

  Tensor view;
  view.dtype = dtype_of(source);
  view.device = device_of(source);
  view.rank = source.ndim;
  std::copy_n(source.shape, view.rank, view.shape);
  std::copy_n(source.strides, view.rank, view.stride);
  require(source.data || std::count(view.shape, view.shape + view.rank, 0),
          "a fake or meta tensor has no data to compute with");
  view.data = static_cast<char*>(source.data) + source.byte_offset;
  return view;
}

int thread_count() { return get_num_threads().cast<int>(); }

void* current_stream(int device) {
  if (gpu::emulated()) return nullptr;
  static std::optional<bool> follows;  // Under the GIL.
  if (!follows) follows = dlpack_follows_torch(device);
  return *follows ? dlpack_stream(device) : handle_of(cuda().attr("current_stream")(device));
}

}  // namespace octavo::torch
