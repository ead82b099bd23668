// The instruction levels that kernels are built for, and the choice among them at run time.
//
// The first three levels each have a build of every kernel. The others add instructions for dot
// products, and build only what gains from those. All levels read the same packed weights.
#pragma once

#include <string>
#include <vector>

#include "cpu/products/product.h"

namespace octavo::cpu {

enum class Level {
  portable,
  avx2,
  avx512,
  avx_vnni,
  avx512_vnni,
  avx512_bf16,
  amx,
  neon_dot,
  neon_i8mm,
  neon_bf16,
};

// Whether this machine and its system can run a level, and would gain from it.
bool machine_runs(Level level);

// Each file in products/ specialises one of these, at the level that it is being compiled for.
template <Level level>
Product float_product(const Linear& op);
template <Level level>
Product bfloat_product(const Linear& op);
template <Level level>
Product integer_product(const Linear& op);

// Where a level takes each of its kernels from.
struct LevelInfo {
  Level level;
  const char* name;
  Level base;  // For all but the products.
  Product (*floats)(const Linear&), (*integers)(const Linear&), (*bfloats)(const Linear&);

  // The level's way to multiply by this op's weights.
  Product product(const Linear& op) const;
};

// The best level that this machine has, unless set_level chose another.
const LevelInfo& current_level();
std::vector<std::string> supported_levels();
void set_level(const std::string& name);

}  // namespace octavo::cpu
