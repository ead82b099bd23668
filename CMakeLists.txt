cmake_minimum_required(VERSION 3.26)
project(octavo LANGUAGES NONE)

include(cmake/preflight.cmake)
octavo_enable_cxx()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
if(NOT Python_Development.Module_FOUND)
  octavo_stop("Python's headers are missing. Install them (python3-dev), or use a wheel.")
endif()
find_package(pybind11 CONFIG REQUIRED)

include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

file(GLOB sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/gpu/*.cpp)
file(GLOB bindings CONFIGURE_DEPENDS csrc/bindings/*.cpp)
pybind11_add_module(_C NO_EXTRAS ${sources} ${bindings})
# Nearly all of a binding's compile time is pybind11's headers, so they are compiled together.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP bindings)
include(cmake/cpu.cmake)

include(cmake/backend.cmake)
if(NOT backend STREQUAL cpu)
  include(cmake/gpu.cmake)
endif()

install(TARGETS _C LIBRARY DESTINATION octavo)
