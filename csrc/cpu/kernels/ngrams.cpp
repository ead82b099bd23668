// Hashing n-grams, and fetching their rows. Threads split sequences for the first, so that each
// state has one reader and writer, and the rows of all tokens for the second.
#include "core/ngram_ops.h"
#include "cpu/kernels/sequences.h"
#include "cpu/simd/fp8.h"

namespace octavo::cpu {
namespace {

void hash_sequence(const HashNgrams& op, const Sequence& sequence) {
  const int64_t remembered = op.states.shape[1], first = sequence.rows.begin;
  int32_t earlier[kMaxNgram - 1];
  for (int64_t i = 0; i < remembered; ++i) {
    earlier[i] = sequence.source < 0 ? -1 : *op.states.at<float>(sequence.source, i) - 1;
  }
  const RecentIds ids{op.ids.at<int32_t>(first), earlier + remembered};
  for (int64_t token = 0; token < sequence.rows.size(); ++token) {
    for (int64_t head = 0; head < op.out.shape[1]; ++head) {
      const uint64_t hash = op.hash(ids, token, head, op.multipliers.at<uint64_t>());
      *op.out.at<int32_t>(first + token, head) =
          *op.offsets.at<int32_t>(head) + hash % *op.sizes.at<int32_t>(head);
    }
    const int64_t target = *op.targets.at<int32_t>(first + token);
    for (int64_t i = 0; target >= 0 && i < remembered; ++i) {
      *op.states.at<float>(target, i) = ids[token + 1 - remembered + i] + 1;
    }
  }
}

template <class T>
Vec widened(const T* source, int64_t left) {
  return load(source, left) * kLoadScale<T>;
}

// The elements of a row from `i` on.
Vec entry(const GatherRows& op, int64_t row, int64_t i, int64_t left) {
  if (!op.block_scales) {
    return with_cache_type(op.table.dtype, [&](auto stored) {
      return widened(op.table.at<decltype(stored)>(row, i), left);
    });
  }
  Vec levels{};
  for (int lane = 0; lane < kLanes; ++lane) {
    levels[lane] = GatherRows::e2m1(op.table.at<uint8_t>(row), i + lane);
  }
  return levels * widened(op.block_scales.at<E4M3>(row, i / GatherRows::kBlock), 1)[0];
}

}  // namespace

template <>
void kernel<kLevel>(const HashNgrams& op, Thread& thread) {
  const int32_t* sizes = op.sizes.at<int32_t>();
  if (*std::min_element(sizes, sizes + op.sizes.shape[0]) < 1) {
    return thread.fail("each head must have a positive size");
  }
  const auto& sequences = sequences_of(op, thread);
  const Range own = thread.share(sequences.size());
  for (int64_t s = own.begin; s < own.end; ++s) hash_sequence(op, sequences[s]);
}

template <>
void kernel<kLevel>(const GatherRows& op, Thread& thread) {
  const int64_t heads = op.out.shape[1];
  const Range own = thread.share(thread.tokens(op.out.shape[0]) * heads);
  for (int64_t n = own.begin; n < own.end; ++n) {
    const int64_t row = *op.ids.at<int32_t>(n / heads, n % heads) - op.first;
    const bool held = row >= 0 && row < op.table.shape[0];
    float* out = op.out.at<float>(n / heads, n % heads);
    for (int64_t i = 0, left = op.out.shape[2]; left > 0; i += kLanes, left -= kLanes) {
      store(out + i, held ? entry(op, row, i, left) * op.scale : Vec{}, left);
    }
  }
}

}  // namespace octavo::cpu
