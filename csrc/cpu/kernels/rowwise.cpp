// Embedding, copies, norms and activations. Threads split tokens, and a row is done in float32
// while it sits in the L1 cache.
#include "cpu/block_steps.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/hadamard.h"
#include "cpu/simd/math.h"
#include "cpu/simd/norm.h"

namespace octavo::cpu {
namespace {

// Elements from `i` on of row `id` of a table, which is plain or packed in panels.
template <class W>
Vec load_float_entry(const Tensor& table, int64_t id, int64_t i, int64_t left) {
  if (table.rank == 2) return load(table.at<W>(id, i), left);
  constexpr int64_t kRun = std::is_same_v<W, BFloat> ? 2 : 1;
  const W* column = table.at<W>(id / kPanel) + id % kPanel * kRun;
  W gathered[kLanes] = {};
  for (int64_t k = i; k < i + std::min<int64_t>(left, kLanes); ++k) {
    gathered[k - i] = column[k / kRun * kRun * kPanel + k % kRun];
  }
  return load(gathered);
}

// Where a quantised table keeps the inputs from `i` on of one output.
struct Group {
  const uint8_t* scale;
  const uint8_t* codes;  // Of the whole panel.
  int64_t first;         // Input `i`, counted from the start of the group.

  Group(const Tensor& table, Encoding encoding, int64_t id, int64_t i) {
    const int64_t size = packed_group_size(table, encoding);
    const uint8_t* start = table.at<uint8_t>(id / kPanel, i / size);
    scale = start + id % kPanel * sizeof(float), codes = start + kScaleBytes, first = i % size;
  }
};

Vec load_fp8_entry(const Tensor& table, int64_t id, int64_t i) {
  const Group group(table, Encoding::e4m3, id, i);
  E4M3 gathered[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    gathered[lane] = E4M3{group.codes[(group.first + lane) * kPanel + id % kPanel]};
  }
  return load(gathered) * kLoadScale<E4M3> * load_bits<float>(group.scale);
}

template <int Bits>
Vec load_integer_entry(const Tensor& table, int64_t id, int64_t i) {
  constexpr int kInWord = 32 / Bits;
  const Group group(table, Bits == 4 ? Encoding::int4 : Encoding::int8, id, i);
  const auto scale_and_zero = load_bits<uint32_t>(group.scale);
  Vec centred;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t k = group.first + lane;
    const int byte = group.codes[(k / kInWord * kPanel + id % kPanel) * 4 + k % 4];
    const int code = byte >> (k % kInWord / 4 * Bits) & ((1 << Bits) - 1);
    centred[lane] = code - static_cast<int>(scale_and_zero & 0xFF);
  }
  return centred * (Vec)(Words{} + (scale_and_zero & ~0xFFu));
}

Vec load_rotated_entry(const Tensor& table, int64_t id, int64_t i) {
  Vec unit[kUnitVecs];
  for (int v = 0; v < kUnitVecs; ++v) {
    unit[v] = load_integer_entry<8>(table, id, i - i % kGroupUnit + v * kLanes);
  }
  hadamard(unit);
  return unit[i % kGroupUnit / kLanes];
}

Vec load_entry(const Embed& op, int64_t id, int64_t i, int64_t left) {
  switch (op.encoding) {
    case Encoding::plain:
    case Encoding::bfloat: break;
    case Encoding::e4m3: return load_fp8_entry(op.table, id, i);
    case Encoding::int8: return load_integer_entry<8>(op.table, id, i);
    case Encoding::int4: return load_integer_entry<4>(op.table, id, i);
    case Encoding::rotated_int8: return load_rotated_entry(op.table, id, i);
  }
  return with_float_type(op.table.dtype, [&](auto stored) {
    return load_float_entry<decltype(stored)>(op.table, id, i, left);
  });
}

// Row `id` of a table of blocks. Its whole panel is widened, which is little beside a model's work.
const float* block_entry(const Tensor& table, BlockType type, int64_t id) {
  const int64_t steps = steps_of(table, type), size = format_of(type).weights;
  const char* panel = table.at(id / kPanel);
  const auto factor = load_bits<float>(panel + steps * step_bytes_of(type) + id % kPanel * 4);
  float *entry = scratch<float>((steps + kPanel) * size), *widened = entry + steps * size;
  for (int64_t step = 0; step < steps; ++step) {
    widen_step<kLevel>(type, panel + step * step_bytes_of(type), widened);
    for (int64_t k = 0; k < size; ++k)
      entry[step * size + k] = widened[k * kPanel + id % kPanel] * factor;
  }
  return entry;
}

template <class T>
void embed(const Embed& op, int64_t token, int64_t id) {
  T* out = op.out.at<T>(token);
  const float* whole =
      has_blocks(op.encoding) ? block_entry(op.table, type_of(op.encoding), id) : nullptr;
  for (int64_t i = 0, left = op.out.shape[1]; left > 0; i += kLanes, left -= kLanes) {
    const Vec entry = (whole ? load(whole + i) : load_entry(op, id, i, left)) * op.scale;
    store(out + i, op.accumulate ? load(out + i, left) + entry : entry, left);
  }
}

template <class T>
void copy_row(const Copy& op, int64_t token) {
  for (int64_t part = 0; part < op.out.shape[1]; ++part) {
    const T* x = op.x.at<T>(token, part);
    T* out = op.out.at<T>(token, part);
    for (int64_t i = 0, left = op.out.shape[2]; left > 0; i += kLanes, left -= kLanes) {
      const Vec value = load(x + i, left);
      store(out + i, op.accumulate ? load(out + i, left) + value : value, left);
    }
  }
}

template <class T, class W>
void norm(const Norm& op, int64_t token) {
  const int64_t width = op.x.shape[1];
  const T* x = op.x.at<T>(token);
  if (op.residual) {
    T* residual = op.residual.at<T>(token);
    const Vec scale = splat(op.branch_scale);
    for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
      store(residual + i, fma(load(x + i, left), scale, load(residual + i, left)), left);
    }
    x = residual;
  }
  normalize(op.out.at<T>(token), x, op.weight.at<W>(), op.bias ? op.bias.at<W>() : nullptr, width,
            op.eps, op.center);
}

template <class T>
void activate_row(const Activate& op, int64_t token) {
  const int64_t width = op.out.shape[1];
  const T* x = op.x.at<T>(token);
  T* out = op.out.at<T>(token);
  for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes) {
    const Vec y = activate(op.activation, load(x + i, left));
    store(out + i, op.gated ? y * load(x + width + i, left) : y, left);
  }
}

// Calls body(T{}, token) for this thread's rows of `out`.
template <class Body>
void for_each_token(const Tensor& out, Thread& thread, Body body) {
  const Range tokens = thread.share(thread.tokens(out.shape[0]));
  with_float_type(out.dtype, [&](auto type) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) body(type, token);
  });
}

}  // namespace

template <>
void kernel<kLevel>(const Embed& op, Thread& thread) {
  const int64_t entries = op.table.shape[0] * (op.table.rank == 3 ? kPanel : 1);
  for_each_token(op.out, thread, [&](auto type, int64_t token) {
    const int64_t id = *op.ids.at<int32_t>(token);
    if (id < 0 || id >= entries) return thread.fail("an id is outside the table");
    embed<decltype(type)>(op, token, id);
  });
}

template <>
void kernel<kLevel>(const Copy& op, Thread& thread) {
  for_each_token(op.out, thread,
                 [&](auto type, int64_t token) { copy_row<decltype(type)>(op, token); });
}

template <>
void kernel<kLevel>(const Norm& op, Thread& thread) {
  for_each_token(op.out, thread, [&](auto type, int64_t token) {
    using T = decltype(type);
    op.weight.dtype == DType::f32 ? norm<T, float>(op, token) : norm<T, T>(op, token);
  });
}

template <>
void kernel<kLevel>(const Activate& op, Thread& thread) {
  for_each_token(op.out, thread,
                 [&](auto type, int64_t token) { activate_row<decltype(type)>(op, token); });
}

}  // namespace octavo::cpu
