# Makes the x86 levels of `_C` run on any machine with AVX2. The compiler is no longer allowed their
# instructions, while the sources see the macros that say it is, and this folder's immintrin.h.

foreach(level avx_vnni avx512 avx512_vnni avx512_bf16 amx)
  get_target_property(options cpu_${level} COMPILE_OPTIONS)
  set(macros ${options})
  list(FILTER options EXCLUDE REGEX "^-m(avx512|avxvnni|amx)")
  list(FILTER macros INCLUDE REGEX "^-m(avx512|avxvnni)")
  list(TRANSFORM macros REPLACE "^-m(.*)" "__\\1__")
  list(TRANSFORM macros TOUPPER)
  set_target_properties(cpu_${level} PROPERTIES COMPILE_OPTIONS "${options}")
  target_compile_definitions(cpu_${level} PRIVATE ${macros})
  target_include_directories(cpu_${level} SYSTEM PRIVATE ${CMAKE_CURRENT_LIST_DIR})
endforeach()

get_target_property(sources _C SOURCES)
list(FILTER sources EXCLUDE REGEX "/detect.cpp$")
set_target_properties(_C PROPERTIES SOURCES "${sources};${CMAKE_CURRENT_LIST_DIR}/model.cpp")
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/model.cpp
                            PROPERTIES COMPILE_OPTIONS "-O2;-mavx2;-mfma;-mf16c;-ffp-contract=off")
