# The GPU backend: every .cu file under csrc/gpu, for CUDA or for HIP. The kernels are a target of
# their own, so no include path of Python or pybind11 reaches the GPU compiler.

file(GLOB_RECURSE gpu_sources CONFIGURE_DEPENDS csrc/gpu/*.cu)
list(FILTER gpu_sources EXCLUDE REGEX "csrc/gpu/cutlass/")
add_library(gpu_kernels OBJECT ${gpu_sources})
target_sources(_C PRIVATE $<TARGET_OBJECTS:gpu_kernels>)
set_target_properties(_C PROPERTIES LINKER_LANGUAGE CXX)

include(cmake/${backend}.cmake)

list(JOIN gpu_archs " " arch_names)
set_property(SOURCE csrc/gpu/device/runtime.cu APPEND PROPERTY COMPILE_DEFINITIONS
                                                               OCTAVO_GPU_ARCHS="${arch_names}")
