# Which CUTLASS kernels a toolkit can build, and for what. It needs no compiler, so `cmake -P` can
# include it.

# Sets `result` to the CUDA_ARCHITECTURES for the kernels of `family` (sm80, sm89 or sm90a), given
# the toolkit's version and the ascending architectures in `ARGN`. Empty if they are to be left out.
function(octavo_cutlass_architectures result family version)
  set(archs ${ARGN})
  set(chosen "")
  if(family STREQUAL sm90a)
    # TMA and wgmma came with CUDA 12, and no other GPU has this form of them.
    if("90a" IN_LIST archs AND version VERSION_GREATER_EQUAL 12.0)
      set(chosen 90a-real)
    endif()
  elseif(family STREQUAL sm80 OR version VERSION_GREATER_EQUAL 12.4) # For mma on FP8.
    string(REPLACE sm "" lowest ${family})
    list(REMOVE_ITEM archs 90a) # It has kernels of its own.
    foreach(arch IN LISTS archs)
      string(REGEX REPLACE "[a-z]$" "" number ${arch})
      if(number GREATER_EQUAL lowest)
        list(APPEND chosen ${arch}-real)
        set(newest ${number})
      endif()
    endforeach()
    if(chosen)
      list(APPEND chosen ${newest}-virtual)
    endif()
  endif()
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()
