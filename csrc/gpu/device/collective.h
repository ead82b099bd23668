// Reductions and scans over a warp of either width, and over a block. Their order is fixed, so the
// same inputs give the same bits. Every thread must take part, and every thread gets the result.
#pragma once

#include "gpu/device/numeric.h"

namespace octavo::gpu {

constexpr int kMaxWarps = 32;  // In a block.

OCTAVO_DEVICE int lane_index() { return threadIdx.x % warp_size(); }
OCTAVO_DEVICE int warp_index() { return threadIdx.x / warp_size(); }
OCTAVO_DEVICE int warp_count() { return blockDim.x / warp_size(); }

template <class T, class Move>
OCTAVO_DEVICE T word_by_word(T value, Move move) {
  auto words = bit_cast<Pack<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
  for (unsigned i = 0; i < sizeof(T) / 4; ++i) words[i] = move(words[i]);
  return bit_cast<T>(words);
}

// The value that `lane` holds.
template <class T>
OCTAVO_DEVICE T shuffle(T value, int lane) {
  return word_by_word(value, [&](uint32_t bits) { return shuffle_bits(bits, lane); });
}

// Shows the compiler that all lanes agree, so that it may keep one copy for the warp.
template <class T>
OCTAVO_DEVICE T uniform(T value) {
  return shuffle(value, 0);
}

// The value that lane `lane_index() ^ mask` holds.
template <class T>
OCTAVO_DEVICE T shuffle_xor(T value, int mask) {
  return word_by_word(value, [&](uint32_t bits) { return shuffle_xor_bits(bits, mask); });
}

struct Sum {
  template <class T>
  OCTAVO_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  OCTAVO_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  template <class T>
  OCTAVO_DEVICE T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

// Reduces each aligned group of `lanes` lanes, a power of two.
template <class T, class Combine>
OCTAVO_DEVICE T warp_reduce(T value, Combine combine, int lanes = warp_size()) {
#pragma unroll
  for (int mask = lanes / 2; mask > 0; mask /= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

// The sum over the lanes before this one.
template <class T>
OCTAVO_DEVICE T warp_sum_before(T value) {
  T before{};
#pragma unroll
  for (int mask = 1; mask < warp_size(); mask *= 2) {
    const T other = shuffle_xor(value, mask);
    if (lane_index() & mask) before = before + other;
    value = value + other;
  }
  return before;
}

// `identity` is the value that changes nothing: zero for a sum.
template <class T, class Combine>
OCTAVO_DEVICE T block_reduce(T value, Combine combine, T identity = {}) {
  __shared__ T of_warp[kMaxWarps];
  value = warp_reduce(value, combine);
  __syncthreads();  // The previous reduction has been read.
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  return warp_reduce(lane_index() < warp_count() ? of_warp[lane_index()] : identity, combine);
}

// Counts this block's arrival, and tells whether it is the last of `blocks`. That one sees all that
// the others wrote before they arrived, and leaves the ticket at zero for the next launch.
OCTAVO_DEVICE bool arrives_last(int32_t* ticket, int blocks) {
  __shared__ bool last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    last = atomicAdd(ticket, 1) == blocks - 1;
    if (last) *ticket = 0;
  }
  __syncthreads();
  __threadfence();
  return last;
}

// The sum over the threads before this one.
template <class T>
OCTAVO_DEVICE T block_sum_before(T value) {
  __shared__ T of_warp[kMaxWarps];
  const T before = warp_sum_before(value);
  __syncthreads();
  if (lane_index() == warp_size() - 1) of_warp[warp_index()] = before + value;
  __syncthreads();
  return before + warp_reduce(lane_index() < warp_index() ? of_warp[lane_index()] : T{}, Sum{});
}

}  // namespace octavo::gpu
