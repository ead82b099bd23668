// One thread's part of a linear layer, for the kernels that are built from linear layers.
#pragma once

#include "core/layer_ops.h"
#include "cpu/simd/vec.h"

namespace octavo::cpu {

// multiply_block for the integer encodings: the only kernel that is also built for avx512_vnni.
template <Level level>
void multiply_integers(const Linear& op, Range rows, Range panels);

inline namespace OCTAVO_LEVEL {

// Writes these rows of op.out, in the columns that these panels of op.weight give. Gated panels go
// in pairs. It takes up to kBlockRows rows and any encoding, and waits for no other thread.
void multiply_block(const Linear& op, Range rows, Range panels);

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
