// The choice of an op's kernel for the instruction level in use.
#pragma once

#include <type_traits>

#include "core/attention_ops.h"
#include "cpu/level.h"
#include "cpu/team.h"

namespace octavo::cpu {

// Each file in kernels/ specialises this for its ops, at the level that it is being compiled for.
template <Level level, class Op>
void kernel(const Op& op, Thread& thread);

template <class Op>
Step step_for(const Op& op) {
  const LevelInfo* level = &current_level();
  auto body = kernel<Level::portable, Op>;
#if defined(__x86_64__)
  if (level->base == Level::avx2) body = kernel<Level::avx2, Op>;
  if (level->base == Level::avx512) body = kernel<Level::avx512, Op>;
#if defined(OCTAVO_NEW_LEVELS)
  if constexpr (std::is_same_v<Op, Attention>) {
    if (level->level == Level::avx512_bf16 && op.key_cache.dtype == DType::bf16) {
      body = kernel<Level::avx512_bf16, Op>;
    }
  }
#endif
#endif
  return [op, level, body](Thread& thread) {
    thread.level = level;
    body(op, thread);
  };
}

}  // namespace octavo::cpu
