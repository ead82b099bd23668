// The choice of an op's kernel for the instruction level in use.
#pragma once

#include "cpu/level.h"
#include "cpu/team.h"

namespace octavo::cpu {

// Each file in kernels/ specialises this for its ops, at the level that it is being compiled for.
template <Level level, class Op>
void kernel(const Op& op, Thread& thread);

template <class Op>
Step step_for(const Op& op) {
  auto body = kernel<Level::portable, Op>;
#if defined(__x86_64__)
  if (current_level() == Level::avx2) body = kernel<Level::avx2, Op>;
  if (current_level() >= Level::avx512) body = kernel<Level::avx512, Op>;
#endif
  return [op, body](Thread& thread) { body(op, thread); };
}

}  // namespace octavo::cpu
