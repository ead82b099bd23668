# Compiles `gpu_kernels` with nvcc.

octavo_check_nvcc(${gpu_compiler})
octavo_keep_buildable_archs(${gpu_compiler} --dryrun -cubin -arch=sm_<arch>)

# Machine code for each architecture, and the newest one's PTX for GPUs that came later.
list(SORT gpu_archs COMPARE NATURAL)
list(TRANSFORM gpu_archs APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(GET gpu_archs -1 newest)
string(REGEX REPLACE "[a-z]$" "" newest ${newest})
list(APPEND CMAKE_CUDA_ARCHITECTURES ${newest}-virtual)

set(CMAKE_CUDA_COMPILER ${gpu_compiler})
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

function(octavo_compile_cuda target architectures)
  set_target_properties(
    ${target}
    PROPERTIES CUDA_ARCHITECTURES "${architectures}"
               CUDA_STANDARD 17
               CUDA_VISIBILITY_PRESET hidden
               CUDA_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
endfunction()

octavo_compile_cuda(gpu_kernels "${CMAKE_CUDA_ARCHITECTURES}")
include(cmake/cutlass.cmake)

# Statically, so that the module imports on a machine with no driver, and beside any torch.
target_link_libraries(_C PRIVATE CUDA::cudart_static)
set_target_properties(_C PROPERTIES CUDA_ARCHITECTURES OFF) # It only links their objects.
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
