// The steps of a panel of GGUF's blocks (core/block_types.h): how they are made, and what reads
// them.
#pragma once

#include <algorithm>

#include "core/block_types.h"
#include "cpu/level.h"

namespace octavo::cpu {

// A unit is the codes of 32 inputs: eight words of four bytes for each output. They are packed into
// `bits` lines, which have one word for each output. A byte of line i has a code of word i in its
// lowest bits, where a mask alone finds it. What that leaves of all the lines is filled, in order,
// by pieces of the other words' codes.
constexpr int kUnitWords = kGroupUnit / 4;

struct Piece {
  int line, line_bit, code_bit, count;

  constexpr uint32_t mask() const { return (((1u << count) - 1) << code_bit) * 0x01010101u; }
};

// The piece of a word's codes that starts at `code_bit`.
constexpr Piece piece_of(int bits, int word, int code_bit) {
  if (word < bits) return {word, 0, 0, bits};
  const int spare = 8 - bits, place = (word - bits) * bits + code_bit;
  const int count = std::min(spare - place % spare, bits - code_bit);
  return {place / spare, bits + place % spare, code_bit, count};
}

// Writes one step from a block of each of `rows` rows, which lie `stride` bytes apart. For a
// compact type, that is the step as it is expanded.
void pack_step(BlockType type, char* step, const uint8_t* blocks, int64_t stride, int64_t rows);

// Keeps a type's grid for the life of the process. It is a constant of the format.
void keep_grid(BlockType type, const void* grid);

// The products that round their inputs, and that do not. Each has a file in products/.
template <Level level>
Product block_integer_product(const Linear& op);
template <Level level>
Product block_float_product(const Linear& op);

// Writes the float32 [weights of a block, kPanel] that one step holds, but for their rows' factors.
template <Level level>
void widen_step(BlockType type, const char* step, float* weights);

}  // namespace octavo::cpu
