# The CPU backend: one set of kernel sources, compiled once for each instruction level.

find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  octavo_stop("${CMAKE_CXX_COMPILER} has no OpenMP. Set CXX=g++, or install libomp-dev for clang.")
endif()
target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
target_sources(_C PRIVATE csrc/cpu/layout.cpp csrc/cpu/level.cpp csrc/cpu/team.cpp)

file(GLOB cpu_kernels CONFIGURE_DEPENDS csrc/cpu/kernels/*.cpp)

function(octavo_cpu_level level sources)
  add_library(cpu_${level} OBJECT ${sources})
  target_compile_definitions(cpu_${level} PRIVATE OCTAVO_LEVEL=${level})
  # Only the source may fuse a multiply with an add. Left to the compiler, two tile shapes could
  # round differently, and an answer would depend on its batch.
  target_compile_options(cpu_${level} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(_C PRIVATE $<TARGET_OBJECTS:cpu_${level}>)
endfunction()

# Lowest level first. Of an inline function that several levels share, the linker keeps the first
# copy, and every machine that reaches the function must be able to run that copy.
octavo_cpu_level(portable "${cpu_kernels}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  octavo_cpu_level(avx2 "${cpu_kernels}" ${avx2})
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  octavo_cpu_level(avx512 "${cpu_kernels}" ${avx512})
  # Only integer products gain from VNNI. For all else, this level runs avx512's kernels.
  octavo_cpu_level(avx512_vnni csrc/cpu/kernels/linear_integer.cpp ${avx512} -mavx512vnni)
endif()
