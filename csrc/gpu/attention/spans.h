// The order of batch-invariant attention.
//
// Keys are cut into spans at absolute positions. Each span has a softmax of its own, in steps of 16
// keys, and a row's spans are folded from first to last. One block may take all the spans of a
// tile, or each may have a block and a slot of the workspace. The bits are the same, so that choice
// is free to follow the batch.
#pragma once

#include "gpu/attention/split.h"

namespace octavo::gpu {

// Spans start short, and double in length after each kSpansOfALength, so that a long context has
// few to fold. They stop growing where a window would have fewer than that.
class Spans {
 public:
  constexpr explicit Spans(int window) {
    while (int64_t{kShortest} * kSpansOfALength << (most_doublings_ + 1) <= window) {
      ++most_doublings_;
    }
  }

  // The number of the span that has this key.
  constexpr int of(int key) const {
    int doublings = 0;
    while (doublings < most_doublings_ && key / kShortest >> doublings >= 2 * kSpansOfALength) {
      ++doublings;
    }
    return doublings * kSpansOfALength + (key / kShortest >> doublings);
  }

  constexpr int first_key(int span) const {
    const int doublings = lesser(greater(span / kSpansOfALength - 1, 0), most_doublings_);
    return (span - doublings * kSpansOfALength) * kShortest << doublings;
  }

  static constexpr int kShortest = 128;

 private:
  static constexpr int kSpansOfALength = 8;
  int most_doublings_ = 0;
};

// One step of a row's fold. Its fused multiply-add is written out, so that no two callers differ.
struct Fold {
  float peak, earlier, later;

  OCTAVO_DEVICE Fold(float earlier_peak, float later_peak)
      : peak(fmaxf(earlier_peak, later_peak)),
        earlier(fast_exp2(earlier_peak - peak)),
        later(fast_exp2(later_peak - peak)) {}

  OCTAVO_DEVICE float operator()(float so_far, float next) const {
    return fmaf(so_far, earlier, next * later);
  }
};

// This block's tile: whole, or with the keys of one span. See Part::find.
template <int Demand::* counted>
OCTAVO_DEVICE Part find_spans(const Plan& plan, Spans spans) {
  const auto oldest_key = [&](Sequence s) {
    return greater(s.length - s.queries - plan.window + 1, 0);
  };
  int longest_whole = 2 * Spans::kShortest;
  const auto spans_of = [&](Sequence s) {
    const int oldest = oldest_key(s);
    return s.length - oldest > longest_whole ? spans.of(s.length - 1) - spans.of(oldest) + 1 : 1;
  };
  const auto demand_of = [&](Sequence s) { return Demand::of(s.tiles(plan), spans_of(s)); };

  // The longest sequences are split, as far as there are slots for them.
  for (; longest_whole < 1 << 30; longest_whole *= 4) {
    int slots = 0;
    for_own_sequences(plan, [&](Sequence s) { slots += demand_of(s).slots; });
    if (warp_reduce(slots, Sum{}) <= plan.tiling.slots) break;
  }

  const Owner owner = find_owner<counted>(plan, demand_of);
  if (owner.sequence < 0) return {};
  const Sequence sequence = Sequence::read(plan, owner.sequence);
  Part part = Part::of<counted>(plan, sequence, owner, spans_of(sequence));
  if (part.count > 1) {
    const int span = spans.of(oldest_key(sequence)) + part.index;
    part.keep_keys(spans.first_key(span), spans.first_key(span + 1));
  }
  return part;
}

}  // namespace octavo::gpu
