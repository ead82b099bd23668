#include "cpu/block_steps.h"

#include <array>
#include <cstring>
#include <mutex>
#include <utility>

#include "core/block_runs.h"

namespace octavo::cpu {
namespace {

constexpr int kLargestGrid = format_of(BlockType::iq1_s).grid_bytes;
uint32_t grids[kBlockTypes][kLargestGrid / 4];

// The first 256 are of eight stored bits, and the others of seven.
constexpr auto kSigns = [] {
  std::array<Signs, 256 + 128> all{};
  for (uint32_t i = 0; i < all.size(); ++i) all[i] = Signs(i, i >= 256);
  return all;
}();

struct Bytes {
  const uint8_t* first;

  template <class T>
  T read(uint32_t i) const {
    T value;
    std::memcpy(&value, first + i, sizeof value);
    return value;
  }
  uint32_t byte(uint32_t i) const { return first[i]; }
  uint32_t half(uint32_t i) const { return read<uint16_t>(i); }
  uint32_t word(uint32_t i) const { return read<uint32_t>(i); }
  static Signs signs(uint32_t bits, bool parity) {
    return kSigns[parity ? 256 + bits % 128 : bits];
  }
};

template <int Bits, int Word, int Bit = 0>
void place(uint32_t* lines, uint32_t codes) {
  constexpr Piece kPiece = piece_of(Bits, Word, Bit);
  lines[kPiece.line] |= (codes & kPiece.mask()) >> Bit << kPiece.line_bit;
  if constexpr (Bit + kPiece.count < Bits) place<Bits, Word, Bit + kPiece.count>(lines, codes);
}

template <int Bits, int... Word>
void pack_unit(char* target, const CodeRun (&runs)[2], std::integer_sequence<int, Word...>) {
  uint32_t lines[Bits] = {};
  (place<Bits, Word>(lines, runs[Word / 4].codes[Word % 4]), ...);
#pragma GCC unroll 8
  for (int line = 0; line < Bits; ++line) std::memcpy(target + 4 * kPanel * line, lines + line, 4);
}

template <BlockType Type>
__attribute__((flatten)) void pack_block(char* __restrict step, int row, Bytes block) {
  constexpr BlockFormat kFormat = format_of(Type);
  constexpr StepLayout kLayout(kFormat);
  const uint32_t* grid = grids[static_cast<int>(Type)];
  const auto pack_scales = [&](const CodeRun& run, int group) {
    if (group == 0 && kLayout.minimums) std::memcpy(step + 2 * row, &run.scale, 2);
    if (group == 0 && kFormat.minimums) {
      std::memcpy(step + kLayout.minimums + 2 * row, &run.minimum, 2);
    }
    if (kFormat.scale == Scale::half) return;
    char* bytes = step + group * kPanel + row;
    const bool apart = kLayout.minimum_bytes < kLayout.codes;
    bytes[kLayout.scale_bytes] = run.scale_byte | (kFormat.minimums && !apart) * run.minimum_byte
                                                      << 4;
    if (apart) bytes[kLayout.minimum_bytes] = run.minimum_byte;
  };
#pragma GCC unroll 8
  for (int unit = 0; unit < kFormat.weights / kGroupUnit; ++unit) {
    const CodeRun runs[] = {read_run<Type>(block, 2 * unit, grid),
                            read_run<Type>(block, 2 * unit + 1, grid)};
    pack_scales(runs[0], unit * kGroupUnit / kFormat.group);
    if (kFormat.group == kRun) pack_scales(runs[1], 2 * unit + 1);
    pack_unit<kFormat.bits>(step + kLayout.codes + 4 * (unit * kFormat.bits * kPanel + row), runs,
                            std::make_integer_sequence<int, kUnitWords>{});
  }
}

}  // namespace

void pack_step(BlockType type, char* step, const uint8_t* blocks, int64_t stride, int64_t rows) {
  const auto pack = with_block_type(type, [](auto each) { return &pack_block<each()>; });
  for (int row = 0; row < rows; ++row) pack(step, row, {blocks + row * stride});
}

void keep_grid(BlockType type, const void* grid) {
  static std::once_flag kept[kBlockTypes];
  const int index = static_cast<int>(type);
  std::call_once(kept[index], [&] { std::memcpy(grids[index], grid, format_of(type).grid_bytes); });
}

}  // namespace octavo::cpu
