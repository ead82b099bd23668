# Finds CUTLASS's headers, and adds the kernels of csrc/gpu/cutlass to `_C`.

include(cmake/cutlass_kernels.cmake)

if(NOT "$ENV{CUTLASS_DIR}" STREQUAL "") # Remembered, for when ninja configures again.
  set(CUTLASS_DIR "$ENV{CUTLASS_DIR}" CACHE PATH "A copy of CUTLASS" FORCE)
endif()
if(CUTLASS_DIR)
  set(places ${CUTLASS_DIR})
else()
  # The wheel is only looked up. Importing it would need its dependencies.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(*u.find_spec('cutlass_library').submodule_search_locations)"
    OUTPUT_VARIABLE wheel OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  list(TRANSFORM wheel APPEND /source)
  set(places ${PROJECT_SOURCE_DIR}/third_party/cutlass ${wheel})
endif()
find_path(cutlass_include cutlass/cutlass.h PATHS ${places} PATH_SUFFIXES include NO_DEFAULT_PATH
          NO_CACHE)
if(NOT cutlass_include)
  message(FATAL_ERROR "CUTLASS's headers are not in ${places}. Set CUTLASS_DIR to a copy of CUTLASS "
                      "4.2, or run `git submodule update --init --checkout`, or "
                      "`pip install --no-deps nvidia-cutlass==4.2.0.0`.")
endif()
message(STATUS "Octavo: CUTLASS from ${cutlass_include}")

target_sources(gpu_kernels PRIVATE csrc/gpu/cutlass/scaled_mm.cu)

octavo_free_memory(megabytes /sys/fs/cgroup)
octavo_cutlass_jobs(jobs ${megabytes} ${gpu_archs})
message(STATUS "Octavo: ${megabytes} MB of free memory allow ${jobs} CUTLASS jobs at once")
set_property(GLOBAL APPEND PROPERTY JOB_POOLS cutlass=${jobs})

foreach(family sm80 sm89 sm90a)
  octavo_cutlass_architectures(archs ${family} ${CMAKE_CUDA_COMPILER_VERSION} ${gpu_archs})
  if(NOT archs)
    message(STATUS "Octavo: no ${family} CUTLASS kernels, for this toolkit and these architectures")
    continue()
  endif()
  file(GLOB family_sources CONFIGURE_DEPENDS csrc/gpu/cutlass/${family}_*.cu)
  add_library(cutlass_${family} OBJECT ${family_sources})
  octavo_compile_cuda(cutlass_${family} "${archs}")
  set_target_properties(cutlass_${family} PROPERTIES JOB_POOL_COMPILE cutlass)
  target_include_directories(cutlass_${family} SYSTEM PRIVATE ${cutlass_include})
  # Its assertions are calls, and a call makes the compiler wait for every wgmma in turn.
  target_compile_definitions(cutlass_${family} PRIVATE NDEBUG)
  target_sources(_C PRIVATE $<TARGET_OBJECTS:cutlass_${family}>)
endforeach()
