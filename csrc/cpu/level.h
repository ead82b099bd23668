// The instruction levels that kernels are built for, and the choice among them at run time.
//
// A new level is a name here, a test in level.cpp, a case in kernel.h, compiler flags in
// cmake/cpu.cmake, and its instructions in simd/. All levels read the same packed weights, and
// Python learns their names from supported_levels().
#pragma once

#include <string>
#include <vector>

namespace octavo::cpu {

enum class Level { portable, avx2, avx512, avx512_vnni };

// The best level that this machine has, unless set_level chose another.
Level current_level();
std::string current_level_name();
std::vector<std::string> supported_levels();
void set_level(const std::string& name);

}  // namespace octavo::cpu
