// What the indexer and attention over rows have in common: whose a token is, and where its entries
// lie. Blocks work these out from the lengths in memory, so one captured launch serves any batch.
#pragma once

#include "core/sparse_ops.h"
#include "gpu/device/kernel.h"

namespace octavo::gpu {

// The tokens of a step that one sequence owns.
struct Run {
  int sequence, first_token, tokens, first_position;

  OCTAVO_DEVICE int position_of(int token) const { return first_position + token - first_token; }
};

struct Runs {
  const int32_t *starts, *lengths;
  int sequences, tokens;

  template <class Op>
  static Runs of(const Op& op) {
    require(op.query.shape[0] * op.query.shape[1] < 1 << 30,
            "on a GPU, tokens times heads must be below 2^30");
    return {at<int32_t>(op.query_starts), at<int32_t>(op.lengths),
            static_cast<int>(op.lengths.shape[0]), static_cast<int>(op.query.shape[0])};
  }

  // A sequence whose numbers are out of bounds has no tokens.
  OCTAVO_DEVICE Run operator[](int s) const {
    const int first = starts[s], end = starts[s + 1], length = lengths[s];
    const bool sound = first >= 0 && first <= end && end <= tokens && length >= end - first;
    return sound ? Run{s, first, end - first, length - (end - first)} : Run{};
  }

  // The run that passes a test, or else one with no tokens. A whole warp looks for it.
  template <class Test>
  OCTAVO_DEVICE Run find(Test test) const {
    int found = -1;
    for (int s = lane_index(); s < sequences; s += warp_size()) {
      if (const Run run = (*this)[s]; run.tokens && test(run)) found = s;
    }
    found = warp_reduce(found, Max{});
    return found < 0 ? Run{} : (*this)[found];
  }

  OCTAVO_DEVICE Run owner_of(int token) const {
    return find([&](Run run) { return in_range(token - run.first_token, run.tokens); });
  }
};

// How many entries the token at a position sees.
OCTAVO_DEVICE int seen_at(const RowSource& source, int position) {
  return lesser<int64_t>((position + 1) / static_cast<int>(source.ratio), source.capacity());
}

OCTAVO_DEVICE int page_of(const RowSource& source, int sequence, int entry) {
  return at<int32_t>(source.page_table, sequence)[entry / static_cast<int>(source.keys.shape[2])];
}

// An entry's row in a cache, or null if its page does not exist.
OCTAVO_DEVICE const char* row_in(const Tensor& cache, int page, int kv_head, int entry) {
  if (!in_range(page, cache.shape[0])) return nullptr;
  const int64_t offset = page * cache.stride[0] + kv_head * cache.stride[1] +
                         entry % static_cast<int>(cache.shape[2]) * cache.stride[2];
  return static_cast<const char*>(cache.data) + offset * size_of(cache.dtype);
}

// N channels of a row whose type is known only at run time. The branch is the same for all threads,
// and spares the portable kernels an instantiation for each pair of types.
template <int N>
OCTAVO_DEVICE Floats<N> load_channels(const char* row, DType dtype, int channel) {
  switch (dtype) {
    case DType::f32: return load<N>(reinterpret_cast<const float*>(row) + channel);
    case DType::f16: return load<N>(reinterpret_cast<const Half*>(row) + channel);
    case DType::bf16: return load<N>(reinterpret_cast<const BFloat*>(row) + channel);
    case DType::e4m3: return load<N>(reinterpret_cast<const E4M3*>(row) + channel);
    default: return load<N>(reinterpret_cast<const E5M2*>(row) + channel);
  }
}

inline void check_rows(const RowSource& source, const Tensor& query) {
  require(source.keys.dtype == query.dtype || size_of(source.keys.dtype) == 1,
          "on a GPU, the cache must have the dtype of the activations, or be FP8");
  require(rows_aligned(query) && rows_aligned(source.keys) && rows_aligned(source.values),
          "on a GPU, every head and row must start at a multiple of 16 bytes");
  require(source.capacity() < 1 << 29, "on a GPU, a sequence must have fewer than 2^29 entries");
}

}  // namespace octavo::gpu
