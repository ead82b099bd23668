# The CPU kernels as a program, for levels that this machine lacks. It is cross-compiled for Arm, or
# built for AVX2 with the models in x86/ in place of newer instructions.
cmake_minimum_required(VERSION 3.26)
project(octavo_levels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

include_directories(${root}/csrc)
add_compile_options(-O1 -Wall -Wextra -Wno-psabi -Wno-maybe-uninitialized)
file(GLOB core CONFIGURE_DEPENDS ${root}/csrc/core/*.cpp)
add_executable(_C driver.cpp ${core})
include(${root}/cmake/cpu.cmake)

if(CMAKE_CROSSCOMPILING)
  target_link_options(_C PRIVATE -static)
else()
  include(x86/modelled.cmake)
  # The model copies tiles with memcpy, whose bounds this checks.
  target_link_options(_C PRIVATE -fsanitize=address)
endif()
