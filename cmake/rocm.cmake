# Compiles `gpu_kernels` as HIP. CMake wants the clang behind hipcc, not hipcc itself.

file(REAL_PATH ${gpu_compiler} hipcc)
cmake_path(GET hipcc PARENT_PATH rocm)
cmake_path(GET rocm PARENT_PATH rocm)

find_program(hip_clang clang++ PATHS ${rocm}/lib/llvm/bin ${rocm}/llvm/bin NO_DEFAULT_PATH NO_CACHE)
set(hip_flags --rocm-path=${rocm})
if(NOT hip_clang)
  # Debian spreads ROCm over /usr and uses one of the system's versioned clangs: ask which.
  set(ENV{HIP_PLATFORM} amd) # Or hipcc turns to nvcc.
  octavo_ask(version "clang version [0-9]+" ${hipcc} --version)
  string(REGEX MATCH "[0-9]+" version "${version}")
  find_program(hip_clang NAMES clang++-${version} clang++ REQUIRED NO_CACHE)
  file(GLOB bitcode ${rocm}/lib/*/amdgcn/bitcode
       ${rocm}/lib/llvm-${version}/lib/clang/*/amdgcn/bitcode)
  list(TRANSFORM bitcode PREPEND --rocm-device-lib-path=)
  list(APPEND hip_flags ${bitcode})
endif()

octavo_keep_buildable_archs(${hip_clang} ${hip_flags} "-###" -c --offload-arch=<arch> -xhip)

set(CMAKE_HIP_COMPILER ${hip_clang})
set(CMAKE_HIP_PLATFORM amd)
set(CMAKE_HIP_ARCHITECTURES ${gpu_archs})
list(JOIN hip_flags " " CMAKE_HIP_FLAGS_INIT)
enable_language(HIP)

set_source_files_properties(${gpu_sources} PROPERTIES LANGUAGE HIP)
set_target_properties(
  gpu_kernels
  PROPERTIES HIP_ARCHITECTURES "${gpu_archs}"
             HIP_STANDARD 17
             HIP_VISIBILITY_PRESET hidden
             HIP_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
find_library(hip_runtime amdhip64 HINTS ${rocm}/lib REQUIRED)
target_link_libraries(_C PRIVATE ${hip_runtime})
