// Working memory for kernels. It grows to the largest layer and then stays.
#pragma once

#include <cstdint>
#include <memory>

#include "cpu/range.h"

namespace octavo::cpu {

constexpr int64_t kCacheLine = 64;

// Bytes for `size` bytes that are an odd number of lines. Rows this far apart do not compete for
// one set of the cache.
constexpr int64_t odd_lines(int64_t size) { return (ceil_div(size, kCacheLine) | 1) * kCacheLine; }

class Buffer {
 public:
  // At least `size` bytes that start a cache line. Growing loses what they held.
  char* reserve(int64_t size) {
    if (size > size_) {
      lines_.reset(new Line[ceil_div(size, kCacheLine)]);
      size_ = size;
    }
    return data();
  }

  char* data() const { return reinterpret_cast<char*>(lines_.get()); }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };

  std::unique_ptr<Line[]> lines_;
  int64_t size_ = 0;
};

// This thread's buffer for values of one type.
template <class T>
T* scratch(int64_t count) {
  static thread_local Buffer buffer;
  return reinterpret_cast<T*>(buffer.reserve(count * sizeof(T)));
}

}  // namespace octavo::cpu
