// One row of logits as a whole block sees it. After the first pass a row comes from the L2 cache,
// so the kernels here pass over it several times, and none of them sorts it.
#pragma once

#include "gpu/device/kernel.h"

namespace octavo::gpu {

constexpr int kRowThreads = 1024;

// A float and a token as one integer: the larger float wins, and then the smaller token.
struct Ranked {
  uint64_t key;

  static OCTAVO_DEVICE Ranked of(float value, int token) {
    const auto bits = bit_cast<uint32_t>(value + 0.0f);  // The sum turns -0 into 0.
    const uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000;
    return {uint64_t{ordered} << 32 | ~static_cast<uint32_t>(token)};
  }

  OCTAVO_DEVICE float value() const {
    const auto ordered = static_cast<uint32_t>(key >> 32);
    return bit_cast<float>(ordered >> 31 ? ordered & 0x7FFFFFFF : ~ordered);
  }
  OCTAVO_DEVICE int token() const { return static_cast<int>(~key); }
  OCTAVO_DEVICE bool operator<(Ranked other) const { return key < other.key; }
};

struct Logits {
  const float* data;
  int size;

  // NaN reads as infinity, which leaves the row with no token to draw and no score.
  OCTAVO_DEVICE float operator[](int token) const { return fminf(data[token], kInfinity); }

  // Calls visit(logit, token) for this thread's tokens, in order. One block has to pull a whole
  // row, so a thread has many loads in flight before it uses the first.
  template <class Visit>
  OCTAVO_DEVICE void each(Visit visit) const {
    constexpr int kBatch = 8;
    for (int first = threadIdx.x; first < size; first += kBatch * kRowThreads) {
      float batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        batch[i] = (*this)[lesser(first + i * kRowThreads, size - 1)];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (const int token = first + i * kRowThreads; token < size) visit(batch[i], token);
      }
    }
  }

  // The sum of term(logit) over the row.
  template <class Term>
  OCTAVO_DEVICE auto sum(Term term) const {
    decltype(term(0.0f)) total{};
    each([&](float logit, int) { total += term(logit); });
    return block_reduce(total, Sum{});
  }

  OCTAVO_DEVICE Ranked best() const {
    float peak = -kInfinity;
    int first = threadIdx.x;
    each([&](float logit, int token) {
      if (logit > peak) peak = logit, first = token;
    });
    return block_reduce(Ranked::of(peak, first), Max{});
  }

  // A bound that exactly k tokens reach, by radix selection on the keys' leading `bits` bits. With
  // 32 of them the tokens play no part, and all that tie with the k-th reach the bound too.
  OCTAVO_DEVICE Ranked bound_of_top(int k, int bits) const {
    constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
    static_assert(kBins == 2 * kRowThreads);
    __shared__ int counts[kBins];
    __shared__ int chosen_digit, still_wanted;
    uint64_t prefix = 0;
    int known = 0;
    while (known < bits && k > 0) {
      const int width = lesser(bits - known, kDigitBits), shift = 64 - known - width;
      const int high = kBins - 1 - 2 * threadIdx.x, low = high - 1;
      counts[high] = counts[low] = 0;
      __syncthreads();
      each([&](float logit, int token) {
        const uint64_t digit = (Ranked::of(logit, token).key ^ prefix) >> shift;
        if (digit >> width == 0) atomicAdd(&counts[digit], 1);
      });
      __syncthreads();
      int above = block_sum_before(counts[high] + counts[low]);
      for (int digit = high; digit >= low; above += counts[digit--]) {
        if (above >= k || above + counts[digit] < k) continue;
        chosen_digit = digit;
        still_wanted = above + counts[digit] == k ? 0 : k - above;  // A whole bin ends the search.
      }
      __syncthreads();
      prefix |= static_cast<uint64_t>(chosen_digit) << shift;
      k = still_wanted;
      known += width;
    }
    return {prefix};
  }
};

OCTAVO_DEVICE Logits own_row(const Tensor& logits) {
  return {at<float>(logits, blockIdx.x), static_cast<int>(logits.shape[1])};
}

inline Launch block_a_row(const Tensor& logits) {
  require(logits.shape[1] <= 1 << 30, "on a GPU, a vocabulary may have at most 2^30 tokens");
  return {{logits.shape[0]}, kRowThreads};
}

}  // namespace octavo::gpu
