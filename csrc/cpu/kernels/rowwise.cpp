// Embedding, copies, norms and activations. Threads split tokens, and a row is done in float32
// while it sits in the L1 cache.
#include "cpu/simd/hadamard.h"
#include "cpu/simd/math.h"
#include "cpu/simd/norm.h"

namespace octavo::cpu {
namespace {

// Elements from `i` on of row `id` of a table, which is plain or packed in panels.
template <class W>
Vec load_entry(const Tensor& table, int64_t id, int64_t i, int64_t left) {
  if (table.rank == 2) return load(table.at<W>(id, i), left);
  constexpr int64_t kRun = std::is_same_v<W, BFloat> ? 2 : 1;
  const W* column = table.at<W>(id / kPanel) + id % kPanel * kRun;
  W gathered[kLanes] = {};
  for (int64_t k = i; k < i + std::min<int64_t>(left, kLanes); ++k) {
    gathered[k - i] = column[k / kRun * kRun * kPanel + k % kRun];
  }
  return load(gathered);
}

template <>
Vec load_entry<uint8_t>(const Tensor& table, int64_t id, int64_t i, int64_t) {
  const int64_t size = packed_group_size(table, Encoding::int8);
  const uint8_t* header = table.at<uint8_t>(id / kPanel, i / size) + id % kPanel * 4;
  const uint8_t* codes = header + kScaleBytes + i % size * kPanel;
  const auto both = load_bits<uint32_t>(header);
  Vec centred;
  for (int k = 0; k < kLanes; ++k)
    centred[k] = codes[k / 4 * 4 * kPanel + k % 4] - int(both & 0xFF);
  return centred * (Vec)(Words{} + (both & ~0xFFu));
}

struct Rotated;

template <>
Vec load_entry<Rotated>(const Tensor& table, int64_t id, int64_t i, int64_t) {
  Vec unit[kUnitVecs];
  for (int v = 0; v < kUnitVecs; ++v) {
    unit[v] = load_entry<uint8_t>(table, id, i - i % kGroupUnit + v * kLanes, kLanes);
  }
  hadamard(unit);
  return unit[i % kGroupUnit / kLanes];
}

template <class T, class W>
void embed(const Embed& op, int64_t token, int64_t id) {
  T* out = op.out.at<T>(token);
  for (int64_t i = 0, left = op.out.shape[1]; left > 0; i += kLanes, left -= kLanes) {
    const Vec entry = load_entry<W>(op.table, id, i, left) * op.scale;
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
    if (op.rotated) return embed<decltype(type), Rotated>(op, token, id);
    if (op.table.dtype == DType::u8) return embed<decltype(type), uint8_t>(op, token, id);
    with_float_type(op.table.dtype,
                    [&](auto stored) { embed<decltype(type), decltype(stored)>(op, token, id); });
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
