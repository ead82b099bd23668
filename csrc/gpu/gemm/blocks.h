// GGUF's blocks on a GPU: where their bytes lie, and a warp's product with 16 rows of them.
//
// Blocks keep their bits, and so their size. But a strip's 16 rows alternate every two bytes, so
// that a warp's loads are of whole sectors, and a word serves two rows: `slabs` is
// [blocks of a row][strips][halves of a block][16 rows]. A block of odd size starts one byte in.
//
// Lane 4g + c reads run c of a slab for rows 2g and 2g + 1. A product may take its terms in any
// order, so those are the lane's A operands as they stand, and its B operands are the same 16
// columns of a token. Neither passes through shared memory.
//
// The type is chosen by a branch that the whole grid takes alike, so one kernel serves all types.
#pragma once

#include "core/block_runs.h"
#include "gpu/gemm/slab.h"

#if OCTAVO_PTX
#include "gpu/device/ptx.h"
#endif

namespace octavo::gpu {

constexpr int kSlabRuns = kSlabColumns / kRun;

// Calls body(T{}) with a float type that is known only as the kernel runs.
template <class Body>
OCTAVO_DEVICE auto with_any_float(DType dtype, Body body) {
  return dtype == DType::f32 ? body(float{}) : dtype == DType::f16 ? body(Half{}) : body(BFloat{});
}

// The same run of two rows.
struct RunPair {
  uint32_t codes[2][kRun / 4];
  float scales[2], minimums[2];
  float zero;  // 2^23 plus the type's offset.

  OCTAVO_DEVICE float weight(int row, int k) const {
    const float level = bit_cast<float>(0x4B000000 | (codes[row][k / 4] >> k % 4 * 8 & 255)) - zero;
    return level * scales[row] + minimums[row];
  }
};

// Rows 2 * pair and 2 * pair + 1 of a matrix.
class RowPair {
 public:
  OCTAVO_DEVICE RowPair(Codes codes, const Tensor& slabs, const Tensor& grid, int pair, int expert)
      : type_(type_of(codes)),
        step_(slabs.stride[slabs.rank - 3]),
        words_(at<uint32_t>(slabs, expert) + pair / 8 * slabs.stride[slabs.rank - 2] + pair % 8),
        grid_(reinterpret_cast<const uint32_t*>(at<int8_t>(grid, expert))) {}

  // Columns kRun * run and on, which must exist.
  OCTAVO_DEVICE RunPair read(uint32_t run) const {
    return with_block_type(type_, [&](auto type) { return read_as<decltype(type)::value>(run); });
  }

 private:
  template <int kPadding>
  struct Bytes {
    const uint32_t* words;
    int shift;

    OCTAVO_ANYWHERE uint32_t half(uint32_t i) const {
      return words[(i + kPadding) / 2 * 8] >> shift & 0xFFFF;
    }
    OCTAVO_ANYWHERE uint32_t byte(uint32_t i) const {
      return half(i) >> (i + kPadding) % 2 * 8 & 0xFF;
    }
    OCTAVO_ANYWHERE uint32_t word(uint32_t i) const { return half(i) | half(i + 2) << 16; }
    static OCTAVO_ANYWHERE Signs signs(uint32_t bits, bool parity) { return {bits, parity}; }
  };

  template <BlockType Type>
  OCTAVO_DEVICE RunPair read_as(uint32_t run) const {
    constexpr BlockFormat kFormat = format_of(Type);
    constexpr uint32_t kRuns = kFormat.weights / kRun;
    RunPair pair;
    pair.zero = 0x1p23f + kFormat.offset;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Bytes<kFormat.bytes % 2> block{words_ + run / kRuns * step_, 16 * row};
      const CodeRun own = read_run<Type>(block, run % kRuns, grid_);
#pragma unroll
      for (int w = 0; w < kRun / 4; ++w) pair.codes[row][w] = with_offset<Type>(own.codes[w]);
      const float scale = kFormat.scale == Scale::e8m0 ? bit_cast<float>(own.scale_byte << 23)
                          : kFormat.scale == Scale::e4m3
                              ? widen(E4M3{static_cast<uint8_t>(own.scale_byte)})
                              : half_to_float(own.scale) * own.scale_byte;
      pair.scales[row] = scale * kFormat.unit;
      pair.minimums[row] = kFormat.minimums ? half_to_float(own.minimum) * own.minimum_byte : 0;
    }
    return pair;
  }

  // The levels of four codes, each plus the type's offset.
  template <BlockType Type>
  static OCTAVO_DEVICE uint32_t with_offset(uint32_t codes) {
    constexpr BlockFormat kFormat = format_of(Type);
    if constexpr (kFormat.levels == Levels::even) {
      return codes;
    } else {
      constexpr uint64_t kLow = kFormat.table(0), kHigh = kFormat.table(8);
      const uint32_t upper = (codes >> 3 & 0x01010101) * 255;
      return (look_up(kLow, codes) & ~upper) | (look_up(kHigh, codes) & upper);
    }
  }

  // For each byte of `codes`, the byte of the table that its lowest three bits number.
  static OCTAVO_DEVICE uint32_t look_up(uint64_t table, uint32_t codes) {
#if OCTAVO_PTX
    const uint32_t pairs = (codes | codes >> 4) & 0x00770077;
    return pick_bytes(static_cast<uint32_t>(table), table >> 32, pairs | pairs >> 8);
#else
    return __builtin_amdgcn_perm(table >> 32, static_cast<uint32_t>(table), codes & 0x07070707);
#endif
  }

  BlockType type_;
  int64_t step_;
  const uint32_t *words_, *grid_;
};

// A lane's share of a strip's sums for kTokens tokens, without tensor cores. `input(slot)` is the
// row of x that a token has, or -1 for padding.
template <int Tokens>
class PortableSums {
 public:
  static constexpr int kTokens = Tokens;
  static constexpr bool kAvailable = true;

  template <class Input>
  OCTAVO_DEVICE explicit PortableSums(Input input) {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) inputs_[t] = input(t);
  }

  OCTAVO_DEVICE void add(const RunPair& run, const Tensor& x, int column) {
#pragma unroll
    for (int k = 0; k < kRun; k += 8) {
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (inputs_[t] < 0) continue;
        const Floats<8> own = with_any_float(x.dtype, [&](auto type) {
          return load_clipped<decltype(type), 8>(x, inputs_[t], column + k);
        });
#pragma unroll
        for (int i = 0; i < 16; ++i) sums_[t][i % 2] += run.weight(i % 2, k + i / 2) * own[i / 2];
      }
    }
  }

  // Calls write(token, the sums of the lane's two rows) in one lane for each.
  template <class Write>
  OCTAVO_DEVICE void finish(Write write) const {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      const Floats<2> both{warp_reduce(sums_[t][0], Sum{}, 4), warp_reduce(sums_[t][1], Sum{}, 4)};
      if (threadIdx.x % 4 == 0) write(t, both);
    }
  }

  // Calls body(T{}) with the type of the inputs.
  template <class Body>
  static OCTAVO_DEVICE auto with_element(DType dtype, Body body) {
    return with_any_float(dtype, body);
  }

 private:
  int inputs_[kTokens];
  float sums_[kTokens][2] = {};
};

#if OCTAVO_PTX
// The same on tensor cores. Rows of x must be aligned, and a multiple of 8 wide.
template <class T, int Tokens>
class MmaSums {
 public:
  static constexpr int kTokens = Tokens;
  static constexpr bool kAvailable = kHasMma;

  template <class Input>
  OCTAVO_DEVICE explicit MmaSums(Input input) {
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n) inputs_[n] = input(8 * n + lane_index() / 4);
  }

  OCTAVO_DEVICE void add(const RunPair& run, const Tensor& x, int column) {
#pragma unroll
    for (int k = 0; k < kRun; k += 8) {
      uint32_t a[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int first = k + i / 2 * 2;
        a[i / 4][i % 4] = narrow_pair<T>(run.weight(i % 2, first), run.weight(i % 2, first + 1));
      }
#pragma unroll
      for (int n = 0; n < kTokens / 8; ++n) {
        Bytes16 b{};
        if (inputs_[n] >= 0 && column + k < x.shape[1]) {
          b = *reinterpret_cast<const Bytes16*>(at<T>(x, inputs_[n]) + column + k);
        }
        mma<T>(sums_[n], a[0], b[0], b[1]);
        mma<T>(sums_[n], a[1], b[2], b[3]);
      }
    }
  }

  template <class Write>
  OCTAVO_DEVICE void finish(Write write) const {
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const float* four = sums_[i / 2];
      write(i / 2 * 8 + lane_index() % 4 * 2 + i % 2, Floats<2>{four[i % 2], four[2 + i % 2]});
    }
  }

  template <class Body>
  static OCTAVO_DEVICE void with_element(DType, Body body) {
    body(T{});
  }

 private:
  int inputs_[kTokens / 8];
  float sums_[kTokens / 8][4] = {};
};
#endif

// Adds every `step`th slab from `first` to `end`. Each 32 threads play the lanes of one strip.
template <class Sums>
OCTAVO_DEVICE void add_slabs(Sums& sums, const RowPair& rows, const Tensor& x, int first, int end,
                             int step) {
#pragma unroll 1
  for (int slab = first; slab < end; slab += step) {
    const int run = slab * kSlabRuns + threadIdx.x % 4;
    sums.add(run * kRun < x.shape[1] ? rows.read(run) : RunPair{}, x, run * kRun);
  }
}

template <class T>
struct TypeTag {
  using Type = T;
};

// Calls body(TypeTag<Sums>) with the sums that suit these inputs, so many at a time.
template <class Body>
void with_block_sums([[maybe_unused]] const Tensor& x, [[maybe_unused]] int64_t tokens,
                     [[maybe_unused]] const Stream& stream, Body body) {
#if OCTAVO_PTX
  if (stream.gpu.has_mma() && x.dtype != DType::f32 && rows_aligned(x) && x.shape[1] % 8 == 0) {
    return with_16_bit_type(x.dtype, [&](auto type) {
      using T = decltype(type);
      tokens <= 16 ? body(TypeTag<MmaSums<T, 16>>{}) : body(TypeTag<MmaSums<T, 64>>{});
    });
  }
#endif
  body(TypeTag<PortableSums<8>>{});
}

}  // namespace octavo::gpu
