// Pooling groups of tokens. Every token's inputs are cached first, and entries are then made from
// the cache alone. Lanes are channels, and each takes a group's tokens in order.
#include "core/pooling_ops.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/math.h"
#include "cpu/simd/norm.h"
#include "cpu/simd/rotary.h"

namespace octavo::cpu {
namespace {

template <class C>
void store_saturated(C* target, const float* x, int64_t count) {
  for (int64_t c = 0; c < count; c += kLanes) {
    const Vec fitted = min(splat(kLargest<C>), max(splat(-kLargest<C>), load(x + c, count - c)));
    store(target + c, fitted, count - c);
  }
}

template <class C>
C* pending_row(const PoolGroups& op, int64_t slot) {
  return op.pending.at<C>(slot / op.page_size(), 0, slot % op.page_size());
}

template <class C>
void keep(const PoolGroups& op, int64_t token, int64_t slot) {
  C* row = pending_row<C>(op, slot);
  const int64_t channels = op.values.shape[1];
  store_saturated(row, op.values.at<float>(token), channels);
  if (op.gates) store_saturated(row + op.gates_column(), op.gates.at<float>(token), channels);
  if (op.step_angles) {
    convert(row + op.angles_column(), op.cos_sin.at<float>(token), op.rotary_size());
  }
}

// `own` and `before` are the rows of the first tokens of a group and, if it overlaps one, of that.
template <class C>
void pool(const PoolGroups& op, const C* own, const C* before, float* entry) {
  const int64_t ratio = op.ratio(), stride = op.pending.stride[2];
  for (int64_t c = 0; c < op.width(); c += kLanes) {
    const auto for_each_token = [&](auto body) {
      const auto of_group = [&](const C* rows, int64_t column) {
        for (int64_t i = 0; i < ratio; ++i) {
          const C* value = rows + i * stride + column;
          Vec gate = op.gates ? load(value + op.gates_column()) : Vec{};
          if (op.position_bias) gate += load(op.position_bias.at<float>(i, column));
          body(load(value), gate);
        }
      };
      if (before) of_group(before, c);
      of_group(own, op.overlap ? op.width() + c : c);
    };
    Vec highest = splat(-kInfinity), sum{}, total{};
    for_each_token([&](Vec, Vec gate) { highest = max(highest, gate); });
    for_each_token([&](Vec value, Vec gate) {
      const Vec weight = exp(gate - highest);
      sum = fma(weight, value, sum), total += weight;
    });
    store(entry + c, sum / total);
  }
}

// For the last token of a group.
template <class C>
void write_entry(const PoolGroups& op, Thread& thread, int64_t token, int64_t slot) {
  const int64_t ratio = op.ratio(), page_size = op.page_size(), first_slot = slot + 1 - ratio;
  const int64_t first = *op.positions.at<int32_t>(token) + 1 - ratio;
  const int64_t entry_slot = *op.entry_slots.at<int32_t>(token);
  if (entry_slot < 0) return;
  if (entry_slot >= op.entries.shape[0] * page_size) {
    return thread.fail("a slot is outside the entries");
  }
  if (op.cos_sin && !op.step_angles && (first < 0 || first >= op.cos_sin.shape[0])) {
    return thread.fail("a position is outside the cos_sin table");
  }
  const C *own = pending_row<C>(op, first_slot), *before = nullptr;
  if (op.overlap && first > 0) {
    const int64_t earlier = op.slot_before(op.sequence_of(token), first, first_slot);
    if (earlier < 0) return thread.fail("the page table names a page outside the cache");
    before = pending_row<C>(op, earlier);
  }

  float entry[kMaxPooledWidth], kept[kMaxPooledWidth];
  pool(op, own, before, entry);
  if (op.norm_weight) {
    const float* weight = op.norm_weight.at<float>();
    normalize<float, float>(entry, entry, weight, nullptr, op.width(), op.eps, false);
  }
  if (op.step_angles) convert(kept, own + op.angles_column(), op.rotary_size());
  if (op.cos_sin) {
    rotate(op.trailing ? entry + op.width() - op.rotary_size() : entry,
           op.step_angles ? kept : op.cos_sin.at<float>(first), op.rotary_size() / 2,
           op.interleaved);
  }
  const int64_t page = entry_slot / page_size, row = entry_slot % page_size / ratio;
  with_cache_type(op.entries.dtype, [&](auto type) {
    store_saturated(op.entries.at<decltype(type)>(page, 0, row), entry, op.width());
  });
}

}  // namespace

template <>
void kernel<kLevel>(const PoolGroups& op, Thread& thread) {
  const Range tokens = thread.share(thread.tokens(op.values.shape[0]));
  const auto for_each_slot = [&](auto body) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int64_t slot = *op.pending_slots.at<int32_t>(token);
      if (slot >= op.pending.shape[0] * op.page_size()) {
        return thread.fail("a slot is outside the pending inputs");
      }
      if (slot >= 0) body(token, slot);
    }
  };
  with_float_type(op.pending.dtype, [&](auto type) {
    using C = decltype(type);
    for_each_slot([&](int64_t token, int64_t slot) { keep<C>(op, token, slot); });
    thread.barrier();
    for_each_slot([&](int64_t token, int64_t slot) {
      if ((slot + 1) % op.ratio() == 0) write_entry<C>(op, thread, token, slot);
    });
  });
}

}  // namespace octavo::cpu
