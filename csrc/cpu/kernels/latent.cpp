// The ops on either side of attention over rows: preparing a row, and per-head projections.
#include <array>

#include "core/latent_ops.h"
#include "cpu/products/blocked.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/norm.h"
#include "cpu/simd/rotary.h"

namespace octavo::cpu {
namespace {

constexpr auto kOnes = [] {
  std::array<float, kMaxRotatedWidth> ones{};
  for (float& one : ones) one = 1;
  return ones;
}();

template <class C>
void cache_row(const RotateRows& op, const float* row, int64_t head, int64_t slot) {
  const int64_t width = op.x.shape[2], entries = op.cache.shape[2];
  const float scale = op.cache_scales ? *op.cache_scales.at<float>(head) : 1;
  C* target = op.cache.at<C>(slot / entries, head, slot % entries);
  for (int64_t c = 0; c < width; c += kLanes) {
    const Vec x = load(row + c, width - c) / scale;
    store(target + c, min(splat(kLargest<C>), max(splat(-kLargest<C>), x)), width - c);
  }
}

template <class T>
void rotate_row(const RotateRows& op, Thread& thread, int64_t token, int64_t head) {
  const int64_t width = op.x.shape[2], slot = op.cache ? *op.slots.at<int32_t>(token) : -1;
  float row[kMaxRotatedWidth];
  convert(row, op.x.at<T>(token, head), width);
  if (op.norm_size) {
    const float* weight = op.weight ? op.weight.at<float>() : kOnes.data();
    const float* bias = op.bias ? op.bias.at<float>() : nullptr;
    normalize(row, row, weight, bias, op.norm_size, op.eps, op.center);
  }
  if (op.cos_sin) {
    const int64_t position = *op.positions.at<int32_t>(token);
    if (position < 0 || position >= op.cos_sin.shape[0]) {
      return thread.fail("a position is outside the cos_sin table");
    }
    rotate(row + op.rotary_start, op.cos_sin.at<float>(position), op.cos_sin.shape[1] / 2,
           op.interleaved, op.inverse ? -1 : 1);
  }
  if (op.out) convert(op.out.at<T>(token, head), row, width);
  if (slot < 0) return;
  if (slot >= op.cache.shape[0] * op.cache.shape[2]) {
    return thread.fail("a slot is outside the cache");
  }
  with_cache_type(op.cache.dtype,
                  [&](auto cached) { cache_row<decltype(cached)>(op, row, head, slot); });
}

}  // namespace

template <>
void kernel<kLevel>(const RotateRows& op, Thread& thread) {
  const int64_t heads = op.x.shape[1];
  const Range tasks = thread.share(thread.tokens(op.x.shape[0]) * heads);
  with_float_type(op.x.dtype, [&](auto type) {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      rotate_row<decltype(type)>(op, thread, task / heads, task % heads);
    }
  });
}

// A task is one panel of one block of rows of one group, in the order of the weights in memory.
template <>
void kernel<kLevel>(const GroupedLinear& op, Thread& thread) {
  const int64_t tokens = thread.tokens(op.x.shape[0]), blocks = ceil_div(tokens, kBlockRows);
  const int64_t panels = op.weight.shape[1], total = op.weight.shape[0] * blocks * panels;
  const Product product = thread.level->product(op.layer_of(0));
  int64_t prepared = -1;
  thread.balance(total, tokens < kComputeRows ? total : kGroupPanels, [&](Range tasks, bool more) {
    for (int64_t task = tasks.begin; task < tasks.end;) {
      const int64_t input = task / panels, first = task % panels;
      const int64_t end = std::min(panels, first + tasks.end - task);
      const Linear layer = op.layer_of(input / blocks);
      const Range rows = split(tokens, blocks, input % blocks);
      const Block block{scratch<char>(product.block_bytes(layer, rows.size())), rows.size()};
      if (std::exchange(prepared, input) != input) {
        prepare_block(product, layer, block, rows, rows,
                      [&](int64_t row) { return layer.x.at<float>(row); });
      }
      product.multiply(layer, block, rows.begin, {{first, end}, more && end < panels});
      task += end - first;
    }
  });
}

}  // namespace octavo::cpu
