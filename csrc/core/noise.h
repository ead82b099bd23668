// Sampling noise: a pure function of seed, position and token, and the same on every backend.
// Everything is constexpr, which GPU compilers accept as device code.
#pragma once

#include <cstdint>

namespace octavo {

class Noise {
 public:
  constexpr Noise(int64_t seed, int32_t position)
      : key_(mix64(mix64(static_cast<uint64_t>(seed)) + static_cast<uint32_t>(position))) {}

  // 31 random bits for a token, or for a vector of tokens. u = (bits + 0.5) / 2^31.
  template <class U32>
  constexpr U32 bits(U32 token) const {
    const auto low = static_cast<uint32_t>(key_), high = static_cast<uint32_t>(key_ >> 32);
    return mix32(mix32(token ^ low) + high) >> 1;
  }

 private:
  // One step of SplitMix64.
  static constexpr uint64_t mix64(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  // MurmurHash3's finaliser.
  template <class U32>
  static constexpr U32 mix32(U32 x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return x ^ (x >> 16);
  }

  uint64_t key_;
};

}  // namespace octavo
