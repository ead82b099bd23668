// The integer products of a level whose dot products are in vector registers.
#include "cpu/products/integers.h"

#include "cpu/block_steps.h"

namespace octavo::cpu {

template <>
Product integer_product<kLevel>(const Linear& op) {
  if (has_blocks(op.encoding)) return block_integer_product<kLevel>(op);
  if (op.encoding == Encoding::int4) return product_of<Integers<4, BestDot<4, false>>>();
  if (op.encoding == Encoding::int8) return product_of<Integers<8, BestDot<8, false>>>();
  return product_of<Integers<8, BestDot<8, true>>>();
}

}  // namespace octavo::cpu
