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
  switch (current_level()) {  // No default: the levels are no chain, so each needs its own case.
    case Level::portable: break;
    case Level::avx2: body = kernel<Level::avx2, Op>; break;
    case Level::avx512:
    case Level::avx512_vnni:  // kernels/linear.cpp picks its integer products.
      body = kernel<Level::avx512, Op>;
      break;
  }
#endif
  return [op, body](Thread& thread) { body(op, thread); };
}

}  // namespace octavo::cpu
