# Chooses the backend and its architectures, from the environment or from what this machine has.
# Sets `backend` (cpu, cuda or rocm), `gpu_archs` and `gpu_compiler`. `cmake -P` runs it alone.

include(${CMAKE_CURRENT_LIST_DIR}/preflight.cmake)

foreach(option OCTAVO_BACKEND OCTAVO_GPU_ARCHS)
  if(NOT DEFINED ${option})
    set(${option} "$ENV{${option}}")
  endif()
endforeach()

# What `OCTAVO_GPU_ARCHS=release` stands for, and what is built when no device is there to ask.
set(cuda_release_archs 75 80 89 90a 100 120)
set(rocm_release_archs gfx906 gfx908 gfx90a gfx942 gfx1030 gfx1100)

find_program(cuda_compiler NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH
             PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
find_program(rocm_compiler hipcc HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES bin NO_CACHE)

# Sets `result` to the distinct matches of `pattern` in what a program prints, if it runs at all.
function(octavo_ask result pattern program)
  find_program(found ${program} HINTS ENV ROCM_PATH PATHS /opt/rocm PATH_SUFFIXES bin NO_CACHE)
  set(matches "")
  if(found)
    execute_process(COMMAND ${found} ${ARGN} OUTPUT_VARIABLE text RESULT_VARIABLE status
                    ERROR_QUIET TIMEOUT 60)
    if(status EQUAL 0)
      string(REGEX MATCHALL "${pattern}" matches "${text}")
      list(REMOVE_DUPLICATES matches)
    endif()
  endif()
  set(${result} "${matches}" PARENT_SCOPE)
endfunction()

octavo_ask(cuda_devices "[0-9]+\\.[0-9]" nvidia-smi --query-gpu=compute_cap --format=csv,noheader)
list(TRANSFORM cuda_devices REPLACE "\\." "")
list(TRANSFORM cuda_devices REPLACE "^90$" "90a")
octavo_ask(rocm_devices "gfx[1-9][0-9a-f]+" rocm_agent_enumerator)

set(backend "${OCTAVO_BACKEND}")
set(reason "OCTAVO_BACKEND says so")
if(NOT backend)
  set(backend cpu)
  set(reason "no GPU was found")
  foreach(candidate rocm cuda)
    if(${candidate}_devices AND ${candidate}_compiler)
      set(backend ${candidate})
      set(reason "found a device and ${${candidate}_compiler}")
    elseif(${candidate}_devices AND backend STREQUAL cpu)
      set(reason "there is a ${candidate} device, but its compiler (nvcc or hipcc) was not found")
    endif()
  endforeach()
elseif(NOT backend MATCHES "^(cpu|cuda|rocm)$")
  octavo_stop("OCTAVO_BACKEND must be cpu, cuda or rocm, not '${backend}'.")
endif()
message(STATUS "Octavo: building the ${backend} backend (${reason})")
if(backend STREQUAL cpu)
  return()
endif()

set(gpu_compiler "${${backend}_compiler}")
if(NOT gpu_compiler)
  octavo_stop("the ${backend} backend needs its compiler. Put nvcc or hipcc on the PATH, "
              "set CUDA_HOME or ROCM_PATH, or build with OCTAVO_BACKEND=cpu.")
endif()

string(REGEX REPLACE "[ ,]+" ";" gpu_archs "${OCTAVO_GPU_ARCHS}")
if(NOT gpu_archs)
  set(gpu_archs ${${backend}_devices})
endif()
if(NOT gpu_archs OR gpu_archs STREQUAL release)
  set(gpu_archs ${${backend}_release_archs})
endif()
list(REMOVE_DUPLICATES gpu_archs)

# Keeps the architectures for which the compiler, given `ARGN` with each <arch> filled in, accepts
# an empty source.
function(octavo_keep_buildable_archs)
  set(kept "")
  set(empty ${CMAKE_CURRENT_BINARY_DIR}/empty.cu)
  file(WRITE ${empty} "")
  foreach(arch IN LISTS gpu_archs)
    string(REPLACE <arch> ${arch} command "${ARGN}")
    execute_process(COMMAND ${command} ${empty} -o ${empty}.out RESULT_VARIABLE status
                    OUTPUT_QUIET ERROR_VARIABLE complaint)
    if(status EQUAL 0)
      list(APPEND kept ${arch})
    else()
      message(WARNING "Octavo: dropping ${arch}, which this toolkit cannot build: ${complaint}")
    endif()
  endforeach()
  if(NOT kept)
    list(JOIN gpu_archs " " asked)
    octavo_stop("this toolkit can build none of '${asked}'. Use a newer one (90a needs "
                "CUDA 12), or set OCTAVO_GPU_ARCHS, as in '80,89' or 'gfx906,gfx90a'.")
  endif()
  message(STATUS "Octavo: GPU architectures ${kept}")
  set(gpu_archs ${kept} PARENT_SCOPE)
endfunction()
