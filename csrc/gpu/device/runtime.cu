// The calls into the CUDA or HIP runtime that are not launches.
#include <map>
#include <mutex>
#include <stdexcept>

#include "core/check.h"
#include "gpu/device/kernel.h"

namespace octavo::gpu {
namespace {

// Built like every other kernel, so it tells which of the architectures a device will run.
__global__ void probe() {}

// Clears the runtime's record of a failure that we are about to report ourselves.
bool failed(OCTAVO_RUNTIME(Error_t) status) {
  if (status == OCTAVO_RUNTIME(Success)) return false;
  static_cast<void>(OCTAVO_RUNTIME(GetLastError)());
  return true;
}

[[noreturn]] void refuse(const std::string& name, const std::string& architecture) {
  throw std::runtime_error("this build of Octavo has kernels for " + built().architectures +
                           ", which the " + name +
                           " cannot run. Rebuild it: OCTAVO_GPU_ARCHS=" + architecture +
                           " pip install --force-reinstall --no-deps " + "--no-cache-dir .");
}

int driver_version() {
  int version;
  check(OCTAVO_RUNTIME(DriverGetVersion)(&version));
  return version;
}

#if OCTAVO_PTX

Properties measure(int device) {
  cudaDeviceProp gpu;
  check(cudaGetDeviceProperties(&gpu, device));
  cudaFuncAttributes code;
  const cudaError_t status = cudaFuncGetAttributes(&code, probe);
  if (failed(status) &&
      (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction)) {
    refuse(gpu.name, std::to_string(gpu.major * 10 + gpu.minor) + (gpu.major == 9 ? "a" : ""));
  }
  check(status);
  return {code.ptxVersion, gpu.multiProcessorCount, static_cast<int>(gpu.sharedMemPerBlockOptin),
          driver_version()};
}

#else

// HIP aborts the process when it finds no code for a device, so the names are compared first.
Properties measure(int device) {
  hipDeviceProp_t gpu;
  check(hipGetDeviceProperties(&gpu, device));
  const std::string target = gpu.gcnArchName, architecture = target.substr(0, target.find(':'));
  if (built().architectures.find(architecture) == std::string::npos) refuse(gpu.name, architecture);
  hipFuncAttributes code;
  check(hipFuncGetAttributes(&code, reinterpret_cast<const void*>(probe)));
  return {0, gpu.multiProcessorCount, static_cast<int>(gpu.sharedMemPerBlock), driver_version()};
}

#endif

Properties remembered_properties(int device) {
  static std::mutex mutex;
  static std::map<int, Properties> known;
  const std::lock_guard<std::mutex> lock(mutex);
  if (!known.count(device)) known.emplace(device, measure(device));
  return known[device];
}

int exchange_device(int device) {
  int previous;
  check(OCTAVO_RUNTIME(GetDevice)(&previous));
  if (device != previous) check(OCTAVO_RUNTIME(SetDevice)(device));
  return previous;
}

[[maybe_unused]] const bool kDescribed = [] {
  Backend& backend = built();
  backend.name = OCTAVO_PTX ? "cuda" : "rocm";
  backend.architectures = OCTAVO_GPU_ARCHS;
  backend.properties = remembered_properties;
  backend.exchange_device = exchange_device;
  return true;
}();

}  // namespace

void check(OCTAVO_RUNTIME(Error_t) status) {
  if (!failed(status)) return;
  throw std::runtime_error(built().name + " error: " + OCTAVO_RUNTIME(GetErrorString)(status));
}

Tensor mapped(Tensor tensor) {
  if (tensor.device.kind == Device::gpu) return tensor;
  require(!failed(OCTAVO_RUNTIME(HostGetDevicePointer)(&tensor.data, tensor.data, 0)),
          "a GPU can reach only pinned host memory");
  return tensor;
}

}  // namespace octavo::gpu
