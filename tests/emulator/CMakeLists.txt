# The GPU kernels as a library for the CPU. The headers under gpu/ here hide their namesakes in csrc.
cmake_minimum_required(VERSION 3.26)
project(octavo_emulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${root}/csrc/gpu/*.cu)
list(FILTER kernels EXCLUDE REGEX "csrc/gpu/(device|cutlass)/")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

add_library(emulator MODULE ${kernels} fibers.cpp runtime.cpp scaled_matmul.cpp collectives.cpp
                            ${root}/csrc/gpu/backend.cpp ${root}/csrc/core/check.cpp)
target_include_directories(emulator PRIVATE . ${root}/csrc)
# A fortified longjmp refuses to change stacks. A misaligned access is a fault on a GPU.
target_compile_options(
  emulator PRIVATE -O1 -march=native -fno-strict-aliasing -U_FORTIFY_SOURCE -fcf-protection=none
                   -fsanitize=alignment -fno-sanitize-recover=all -Wall -Wextra -Wno-unknown-pragmas
                   -Wno-psabi -Wno-maybe-uninitialized)
target_link_options(emulator PRIVATE -fsanitize=alignment LINKER:--no-undefined)
set_source_files_properties(fibers.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
