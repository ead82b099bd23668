// Packing weights into panels. A panel is the transpose of kPanel rows, taken in runs of
// neighbouring inputs that stay together. Threads split panels.
#include "core/packing_ops.h"
#include "cpu/block_steps.h"
#include "cpu/simd/vec.h"

namespace octavo::cpu {
namespace {

// The rows of a matrix that go into a panel. The last panel of each half may have too few.
Range rows_of(int64_t panel, const Tensor& matrix, bool gated) {
  const int64_t halves = gated ? 2 : 1, height = matrix.shape[0] / halves;
  const int64_t half = panel % halves * height, first = panel / halves * kPanel;
  return {half + first, half + std::min(first + kPanel, height)};
}

// out[run][row] = read(row, run). A row is read a cache line at a time, since the rows of a wide
// matrix compete for one set of the cache.
template <class Read>
inline OCTAVO_INLINE void transpose(void* out, int64_t rows, int64_t runs, Read read) {
  using Run = decltype(read(0, 0));
  constexpr int64_t kBlock = kCacheLine / sizeof(Run);
  const auto move = [&](int64_t row, int64_t run) OCTAVO_INLINE {
    store_bits(static_cast<Run*>(out) + run * kPanel + row, read(row, run));
  };
  int64_t first = 0;
  for (; first + kBlock <= runs; first += kBlock) {
    for (int64_t row = 0; row < rows; ++row) {
#pragma GCC unroll 16
      for (int64_t run = 0; run < kBlock; ++run) move(row, first + run);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t run = first; run < runs; ++run) move(row, run);
  }
}

// Element is an unsigned integer as wide as a weight, and Run one as wide as a run of them.
template <class Element, class Run>
void pack_panel(void* out, const Tensor& x, Range rows) {
  constexpr int64_t kRun = sizeof(Run) / sizeof(Element);
  const Element* const first = x.at<Element>(rows.begin);
  const int64_t down = x.stride[0], across = x.stride[1], depth = x.shape[1];
  if (across == 1 && depth % kRun == 0) {
    return transpose(out, rows.size(), depth / kRun, [=](int64_t row, int64_t run) {
      return load_bits<Run>(first + row * down + run * kRun);
    });
  }
  transpose(out, rows.size(), ceil_div(depth, kRun), [=](int64_t row, int64_t run) {
    Element gathered[kRun] = {};
    for (int64_t i = 0; i < kRun && run * kRun + i < depth; ++i) {
      gathered[i] = load_bits<Element>(first + row * down + (run * kRun + i) * across);
    }
    return load_bits<Run>(gathered);
  });
}

// Packs `size` codes of each row, which lie `down` bytes apart.
void pack_group(void* out, const uint8_t* codes, int64_t down, int64_t rows, int64_t size,
                const PackCodes& op) {
  const auto word = [=](int64_t row, int64_t index) {
    return load_bits<uint32_t>(codes + row * down + 4 * index);
  };
  if (op.encoding == Encoding::e4m3) {
    transpose(out, rows, size, [=](int64_t row, int64_t k) { return codes[row * down + k]; });
  } else if (op.encoding == Encoding::int4) {
    transpose(out, rows, size / 8, [=](int64_t row, int64_t run) {
      return word(row, 2 * run) | word(row, 2 * run + 1) << 4;
    });
  } else {
    const uint32_t offset = op.codes.dtype == DType::i8 ? 0x80808080 : 0;
    transpose(out, rows, size / 4,
              [=](int64_t row, int64_t run) { return word(row, run) ^ offset; });
  }
}

// The 16 significant bits that a zero point leaves hold a float16 or bfloat16 scale exactly.
uint32_t scale_word(const PackCodes& op, int64_t row, int64_t owner) {
  const auto bits = load_bits<uint32_t>(op.scales.at(row, owner));
  if (op.encoding == Encoding::e4m3) return bits;
  return ((bits + 0x80) & ~0xFFu) | *op.zero_points.at<uint8_t>(row, owner);
}

}  // namespace

template <>
void kernel<kLevel>(const PackFloats& op, Thread& thread) {
  const auto pack = op.x.dtype == DType::f32    ? pack_panel<uint32_t, uint32_t>
                    : op.x.dtype == DType::bf16 ? pack_panel<uint16_t, uint32_t>
                                                : pack_panel<uint16_t, uint16_t>;
  const Range panels = thread.share(op.out.shape[0]);
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    pack(op.out.at(panel), op.x, rows_of(panel, op.x, false));
  }
}

template <>
void kernel<kLevel>(const PackCodes& arguments, Thread& thread) {
  const PackCodes op = arguments;  // No store can change a copy, so its fields stay in registers.
  const int64_t size = packed_group_size(op.out, op.encoding);
  const Range panels = thread.share(op.out.shape[0]);
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    const Range rows = rows_of(panel, op.codes, op.gated);
    for (int64_t group = 0; group < op.out.shape[1]; ++group) {
      const int64_t owner = *op.owners.at<int64_t>(group);
      if (owner < 0 || owner >= op.scales.shape[1]) return thread.fail("a group has no scale");
      char* const out = op.out.at(panel, group);
      for (int64_t row = 0; row < rows.size(); ++row) {
        store_bits(out + row * sizeof(float), scale_word(op, rows.begin + row, owner));
      }
      const uint8_t* const codes = op.codes.at<uint8_t>(rows.begin, group * size);
      const int64_t down = op.codes.stride[0], left = op.codes.shape[1] - group * size;
      if (left >= size) {
        pack_group(out + kScaleBytes, codes, down, rows.size(), size, op);
        continue;
      }
      uint8_t padded[kPanel][kMaxGroupSize] = {};
      for (int64_t row = 0; row < rows.size(); ++row) {
        std::memcpy(padded[row], codes + row * down, left);
      }
      pack_group(out + kScaleBytes, padded[0], kMaxGroupSize, rows.size(), size, op);
    }
  }
}

template <>
void kernel<kLevel>(const PackBlocks& op, Thread& thread) {
  const BlockType type = type_of(op.encoding);
  const BlockFormat format = format_of(type);
  const int64_t steps = steps_of(op.out, type), step_bytes = step_bytes_of(type);
  const int64_t down = op.blocks.stride[0];
  if (format.grid_bytes) keep_grid(type, op.grid.data);
  const Range panels = thread.share(op.out.shape[0]);
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    const Range rows = rows_of(panel, op.blocks, op.gated);
    const uint8_t* blocks = op.blocks.at<uint8_t>(rows.begin);
    char* out = op.out.at(panel);
    for (int64_t step = 0; step < steps; ++step, out += step_bytes, blocks += format.bytes) {
      if (!is_compact(type)) pack_step(type, out, blocks, down, rows.size());
      for (int64_t row = 0; is_compact(type) && row < rows.size(); ++row) {
        std::memcpy(out + row * format.bytes, blocks + row * down, format.bytes);
      }
    }
    for (int64_t row = rows.begin; row < rows.end; ++row, out += sizeof(float)) {
      store_bits(out, load_bits<float>(op.scales.at(row)) * format.unit);
    }
  }
}

}  // namespace octavo::cpu
