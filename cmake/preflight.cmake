# What would otherwise fail late in a long build, or with a page of errors. `cmake -P` can include it.

include_guard()

# Fails with the joined arguments, on one line: CMake does not wrap a line that is indented.
function(octavo_stop)
  message(FATAL_ERROR " Octavo cannot be built: " ${ARGV})
endfunction()

macro(octavo_enable_cxx)
  include(CheckLanguage)
  check_language(CXX)
  if(NOT CMAKE_CXX_COMPILER)
    unset(CMAKE_CXX_COMPILER CACHE) # Or installing one would change nothing.
    octavo_stop("no working C++ compiler was found. Install g++, set CXX to one, or use a wheel.")
  endif()
  enable_language(CXX)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 9)
    octavo_stop("g++ ${CMAKE_CXX_COMPILER_VERSION} is too old. Set CXX to g++ 9 or later, or use "
                "a wheel.")
  endif()
endmacro()

# Stops if `nvcc` is too old, or refuses its host compiler.
function(octavo_check_nvcc nvcc)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE text ERROR_QUIET)
  if(text MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS 11.8)
    octavo_stop("${nvcc} is CUDA ${CMAKE_MATCH_1}. Set CUDA_HOME to CUDA 11.8 or later, build with "
                "OCTAVO_BACKEND=cpu, or use a wheel.")
  endif()
  if(CMAKE_CUDA_HOST_COMPILER)
    set(host -ccbin=${CMAKE_CUDA_HOST_COMPILER})
  endif()
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    set(host -ccbin=$ENV{CUDAHOSTCXX})
  endif()
  set(empty ${CMAKE_CURRENT_BINARY_DIR}/empty.cu)
  file(WRITE ${empty} "")
  execute_process(COMMAND ${nvcc} ${host} -E ${empty} OUTPUT_QUIET ERROR_VARIABLE complaint)
  if(complaint MATCHES "unsupported (GNU|clang) version! ([^!\n]*)")
    octavo_stop("${nvcc} says that ${CMAKE_MATCH_2}. Set CUDAHOSTCXX to an older compiler, or "
                "CUDA_HOME to a newer toolkit.")
  endif()
endfunction()

# Sets `result` to the megabytes that a build may use. A container sees its host's memory, so the
# limit of the control group at `cgroup` counts too.
function(octavo_free_memory result cgroup)
  cmake_host_system_information(RESULT megabytes QUERY AVAILABLE_PHYSICAL_MEMORY)
  foreach(file ${cgroup}/memory.max ${cgroup}/memory/memory.limit_in_bytes)
    if(EXISTS ${file})
      file(STRINGS ${file} limit)
      if(limit MATCHES "^([0-9]+)[0-9][0-9][0-9][0-9][0-9][0-9]$" AND CMAKE_MATCH_1 LESS megabytes)
        set(megabytes ${CMAKE_MATCH_1})
      endif()
    endif()
  endforeach()
  set(${result} ${megabytes} PARENT_SCOPE)
endfunction()

# Sets `result` to how many CUTLASS files to compile at once, for the architectures in `ARGN`.
function(octavo_cutlass_jobs result megabytes)
  set(archs ${ARGN})
  if("90a" IN_LIST archs AND megabytes LESS 4300)
    octavo_stop("a CUTLASS file for sm_90a takes 4300 MB to compile, and ${megabytes} MB are free. "
                "Free more, leave 90a out of OCTAVO_GPU_ARCHS, or use a wheel.")
  endif()
  math(EXPR jobs "${megabytes} / 6000") # The rest is for the other files, which run beside them.
  if(jobs EQUAL 0)
    set(jobs 1)
  endif()
  set(${result} ${jobs} PARENT_SCOPE)
endfunction()
