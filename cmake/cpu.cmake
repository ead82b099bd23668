# The CPU backend: one set of kernel sources, compiled once for each instruction level.

include(CheckCXXSourceCompiles)

cmake_path(SET cpu_dir NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../csrc/cpu)
file(GLOB cpu_common CONFIGURE_DEPENDS ${cpu_dir}/*.cpp)
file(GLOB cpu_kernels CONFIGURE_DEPENDS ${cpu_dir}/kernels/*.cpp)
set(floats ${cpu_dir}/products/floats.cpp ${cpu_dir}/products/block_floats.cpp)
set(integers ${cpu_dir}/products/integers.cpp ${cpu_dir}/products/block_integers.cpp)
set(bfloats ${cpu_dir}/products/bfloats.cpp)
list(APPEND cpu_kernels ${floats} ${integers})

find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  octavo_stop("${CMAKE_CXX_COMPILER} has no OpenMP. Set CXX=g++, or install libomp-dev for clang.")
endif()
target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
target_sources(_C PRIVATE ${cpu_common})

function(octavo_cpu_level level sources)
  add_library(cpu_${level} OBJECT ${sources})
  target_compile_definitions(cpu_${level} PRIVATE OCTAVO_LEVEL=${level})
  # Only the source may fuse a multiply with an add. Left to the compiler, two tile shapes could
  # round differently, and an answer would depend on its batch.
  target_compile_options(cpu_${level} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(_C PRIVATE $<TARGET_OBJECTS:cpu_${level}>)
endfunction()

# Sets `new_levels` if the compiler takes these flags, and its assembler this instruction.
function(octavo_check_new_levels flags instruction)
  set(CMAKE_REQUIRED_FLAGS "${flags}")
  check_cxx_source_compiles("int main() { asm(\"${instruction}\"); }" new_levels)
  if(new_levels)
    target_compile_definitions(_C PRIVATE OCTAVO_NEW_LEVELS)
  else()
    message(WARNING "This compiler or its assembler lacks ${flags}, so the newest CPUs will run "
                    "slower kernels. Use g++ 11 and binutils 2.36, or later.")
  endif()
endfunction()

# Lowest level first. Of an inline function that several levels share, the linker keeps the first
# copy, and every machine that reaches the function must be able to run that copy.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  octavo_check_new_levels("-mavxvnni -mavx512bf16 -mamx-bf16"
                          "{vex} vpdpbusd %ymm0, %ymm0, %ymm0")
  set(portable -march=x86-64)  # Overrides a -march in CXXFLAGS, which would give every level more.
  set(avx2 ${portable} -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_vnni ${avx512} -mavx512vnni)
  set(avx512_bf16 ${avx512_vnni} -mavx512bf16)
  set(amx -mamx-tile -mamx-bf16 -mamx-int8)
  octavo_cpu_level(portable "${cpu_kernels}" ${portable})
  octavo_cpu_level(avx2 "${cpu_kernels}" ${avx2})
  if(new_levels)
    octavo_cpu_level(avx_vnni "${integers}" ${avx2} -mavxvnni)
  endif()
  octavo_cpu_level(avx512 "${cpu_kernels}" ${avx512})
  octavo_cpu_level(avx512_vnni "${integers}" ${avx512_vnni})
  if(new_levels)
    octavo_cpu_level(avx512_bf16 "${bfloats};${cpu_dir}/kernels/attention.cpp" ${avx512_bf16})
    octavo_cpu_level(amx ${cpu_dir}/products/amx.cpp ${avx512_bf16} ${amx})
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  set(neon_dot -march=armv8.2-a+dotprod)
  octavo_check_new_levels(${neon_dot}+i8mm+bf16 "usmmla v0.4s, v1.16b, v2.16b")
  octavo_cpu_level(portable "${cpu_kernels}")
  if(new_levels)
    octavo_cpu_level(neon_dot "${integers}" ${neon_dot})
    octavo_cpu_level(neon_i8mm "${integers}" ${neon_dot}+i8mm)
    octavo_cpu_level(neon_bf16 ${bfloats} ${neon_dot}+i8mm+bf16)
  endif()
else()
  octavo_cpu_level(portable "${cpu_kernels}")
endif()
