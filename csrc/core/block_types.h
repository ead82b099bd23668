// GGUF's quantised types, and the few traits by which kernels tell them apart.
//
// A row is a series of blocks, and a block is one or more groups. In every type, a weight is
//
//   unit * (its group's scale * level(code) + its group's minimum)
//
// where a level is a small integer. block_runs.h reads those terms out of a block as it is stored.
#pragma once

#include <type_traits>

#include "core/layer_ops.h"

namespace octavo {

// clang-format off
enum class BlockType : uint8_t {
  q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4, nvfp4, tq2_0,
  // These are compact: any panel of their codes would be far larger than their blocks.
  tq1_0, iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s,
};
// clang-format on
constexpr int kBlockTypes = static_cast<int>(BlockType::iq3_s) + 1;
constexpr BlockType kFirstCompact = BlockType::tq1_0;
constexpr bool is_compact(BlockType type) { return type >= kFirstCompact; }

// What a group's scale is. If there are minimums, they are of the same kind.
enum class Scale : uint8_t {
  half,      // The block's float16.
  factored,  // That, times the group's int8.
  e8m0,      // The group's byte, as a power of two.
  e4m3,      // The group's byte, as an FP8 number.
};

// What a level is: code - offset, or one of 16 entries of a table.
enum class Levels : uint8_t { even, e2m1, iq4 };

struct BlockFormat {
  const char* name;
  int weights, bytes;  // Of a block, as it is stored.
  int bits, offset;    // Of a code. A table's levels plus the offset are from 0 to 255.
  int group;
  Scale scale;
  bool minimums = false;
  Levels levels = Levels::even;
  float unit = 1;
  int grid_bytes = 0;  // The size of the type's table of int8 vectors, if it has one.

  constexpr int groups() const { return weights / group; }

  // The levels of eight codes from `first` on, each plus the offset, as bytes. E2M1's are doubled.
  constexpr uint64_t table(int first) const {
    constexpr int8_t kE2M1[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    constexpr int8_t kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                               1,    13,   25,  38,  53,  69,  89,  113};
    uint64_t eight = 0;
    for (int code = first + 7; code >= first; --code) {
      eight = eight << 8 | ((levels == Levels::e2m1 ? kE2M1[code] : kIq4[code]) + offset);
    }
    return eight;
  }
};

constexpr BlockFormat compact_format(const char* name, int bytes, float unit, int grid_bytes) {
  return {name, 256, bytes, 8, 128, 16, Scale::factored, false, Levels::even, unit, grid_bytes};
}

constexpr BlockFormat format_of(BlockType type) {
  using T = BlockType;
  using S = Scale;
  switch (type) {
    case T::q4_0: return {"Q4_0", 32, 18, 4, 8, 32, S::half};
    case T::q4_1: return {"Q4_1", 32, 20, 4, 0, 32, S::half, true};
    case T::q5_0: return {"Q5_0", 32, 22, 5, 16, 32, S::half};
    case T::q5_1: return {"Q5_1", 32, 24, 5, 0, 32, S::half, true};
    case T::q8_0: return {"Q8_0", 32, 34, 8, 128, 32, S::half};
    case T::q2_k: return {"Q2_K", 256, 84, 2, 0, 16, S::factored, true};
    case T::q3_k: return {"Q3_K", 256, 110, 3, 4, 16, S::factored};
    case T::q4_k: return {"Q4_K", 256, 144, 4, 0, 32, S::factored, true};
    case T::q5_k: return {"Q5_K", 256, 176, 5, 0, 32, S::factored, true};
    case T::q6_k: return {"Q6_K", 256, 210, 6, 32, 16, S::factored};
    case T::iq4_nl: return {"IQ4_NL", 32, 18, 4, 128, 32, S::half, false, Levels::iq4};
    case T::iq4_xs: return {"IQ4_XS", 256, 136, 4, 128, 32, S::factored, false, Levels::iq4};
    case T::mxfp4: return {"MXFP4", 32, 17, 4, 12, 32, S::e8m0, false, Levels::e2m1, 0.5f};
    case T::nvfp4: return {"NVFP4", 64, 36, 4, 12, 16, S::e4m3, false, Levels::e2m1, 0.5f};
    case T::tq2_0: return {"TQ2_0", 256, 66, 2, 1, 32, S::half};
    case T::tq1_0: return compact_format("TQ1_0", 54, 1, 0);
    case T::iq1_s: return compact_format("IQ1_S", 50, 0.125f, 2048 * 8);
    case T::iq1_m: return compact_format("IQ1_M", 56, 0.125f, 2048 * 8);
    case T::iq2_xxs: return compact_format("IQ2_XXS", 66, 0.125f, 256 * 8);
    case T::iq2_xs: return compact_format("IQ2_XS", 74, 0.125f, 512 * 8);
    case T::iq2_s: return compact_format("IQ2_S", 82, 0.125f, 1024 * 8);
    case T::iq3_xxs: return compact_format("IQ3_XXS", 98, 0.25f, 256 * 4);
    default: return compact_format("IQ3_S", 110, 1, 512 * 4);
  }
}

// Calls body(type), with the type as a compile-time constant. Those after Last are taken as Last.
template <BlockType Last = BlockType::iq3_s, BlockType First = BlockType{}, class Body>
constexpr auto with_block_type(BlockType type, Body body) {
  if constexpr (First == Last) {
    return body(std::integral_constant<BlockType, Last>{});
  } else {
    constexpr int kMiddle = (static_cast<int>(First) + static_cast<int>(Last)) / 2;
    if (static_cast<int>(type) <= kMiddle)
      return with_block_type<BlockType{kMiddle}, First>(type, body);
    return with_block_type<Last, BlockType{kMiddle + 1}>(type, body);
  }
}

// Each type has two Encodings for a CPU: one that multiplies in float32, and one that `rounds` its
// inputs to integers. Both read the same panels.
constexpr int kFirstBlockEncoding = 64;

constexpr Encoding encoding_of(BlockType type, bool rounds) {
  return static_cast<Encoding>(kFirstBlockEncoding + 2 * static_cast<int>(type) + rounds);
}
constexpr bool has_blocks(Encoding encoding) {
  return static_cast<int>(encoding) >= kFirstBlockEncoding;
}
constexpr BlockType type_of(Encoding encoding) {
  return static_cast<BlockType>((static_cast<int>(encoding) - kFirstBlockEncoding) / 2);
}
constexpr bool rounds_for_blocks(Encoding encoding) {
  return has_blocks(encoding) && encoding == encoding_of(type_of(encoding), true);
}

// A matrix of blocks, packed for a CPU, is uint8 [N / kPanel, 1, bytes]. A panel is a step for each
// block of a row, and then a float32 factor for each output, which includes the type's unit. A step
// has those of these fields that its type needs, at the places below:
//
//   scales, minimums          [kPanel] float16
//   scale bytes, min bytes    [groups, kPanel]. With 2-bit codes both fit the first, in halves.
//   codes                     [weights / 32, bits, kPanel, 4]. See cpu/block_steps.h.
//
// A compact type's step is its kPanel blocks as they were stored, and is expanded as it is used.
struct StepLayout {
  int minimums, scale_bytes, minimum_bytes, codes, size;

  constexpr explicit StepLayout(BlockFormat f)
      : minimums(f.scale <= Scale::factored ? 2 * kPanel : 0),
        scale_bytes(minimums + f.minimums * 2 * kPanel),
        minimum_bytes(scale_bytes + (f.scale != Scale::half) * f.groups() * kPanel),
        codes(minimum_bytes + (f.minimums && f.bits > 2) * (minimum_bytes - scale_bytes)),
        size(codes + f.weights * f.bits / 8 * kPanel) {}
};

constexpr int64_t step_bytes_of(BlockType type) {
  return is_compact(type) ? kPanel * format_of(type).bytes : StepLayout(format_of(type)).size;
}

constexpr int64_t panel_bytes_of(BlockType type, int64_t steps) {
  return steps * step_bytes_of(type) + kScaleBytes;
}

constexpr int64_t steps_of(const Tensor& panels, BlockType type) {
  return (panels.shape[2] - kScaleBytes) / step_bytes_of(type);
}

}  // namespace octavo
