// Intel's tile registers, as the 2 x 2 tiles of sums of one matrix product.
//
// A tile is up to 16 rows of 64 bytes. Registers 0 to 3 hold the sums, 4 and 5 two tiles of input
// rows, and 6 and 7 the lines of two panels, which are already in the layout that AMX takes.
#pragma once

#include "cpu/simd/vec.h"

namespace octavo::cpu {
inline namespace OCTAVO_LEVEL {

constexpr int kAmxRows = 16;

// Gives this thread's tiles their shapes, for as long as it lives.
class TileShapes {
 public:
  // `bytes` of each of `rows` input rows are multiplied at a time.
  TileShapes(int64_t rows, int64_t bytes) {
    struct alignas(kCacheLine) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile) {
      config.rows[tile] = tile < 6 ? rows : bytes / sizeof(uint32_t);
      config.bytes[tile] = tile == 4 || tile == 5 ? bytes : kCacheLine;
    }
    before_reading(&config);
    _tile_loadconfig(&config);
  }
  TileShapes(const TileShapes&) = delete;
  ~TileShapes() { _tile_release(); }

  // GCC does not know what memory these instructions read, and would drop or delay writes to it.
  static OCTAVO_INLINE void before_reading(const void* memory) {
    asm volatile("" : : "r"(memory) : "memory");
  }
};

// The sums of one or two tiles of rows, by one or two panels. Inputs are BFloat or int8_t.
// The intrinsics take only literal register numbers.
template <class Input, int RowTiles, int Panels>
struct AmxSums {
  static constexpr bool kTall = RowTiles == 2, kWide = Panels == 2;

  static OCTAVO_INLINE void clear() {
    _tile_zero(0);
    if (kWide) _tile_zero(1);
    if (kTall) _tile_zero(2);
    if (kTall && kWide) _tile_zero(3);
  }

  // Rows of `sums` are `stride` elements apart.
  static OCTAVO_INLINE void read(const float* sums, int64_t stride) {
    const float* lower = sums + kAmxRows * stride;
    const int64_t bytes = stride * sizeof(float);
    TileShapes::before_reading(sums);
    _tile_loadd(0, sums, bytes);
    if (kWide) _tile_loadd(1, sums + kPanel, bytes);
    if (kTall) _tile_loadd(2, lower, bytes);
    if (kTall && kWide) _tile_loadd(3, lower + kPanel, bytes);
  }

  template <class Sum>
  static OCTAVO_INLINE void write(Sum* sums, int64_t stride) {
    Sum* lower = sums + kAmxRows * stride;
    const int64_t bytes = stride * sizeof(Sum);
    _tile_stored(0, sums, bytes);
    if (kWide) _tile_stored(1, sums + kPanel, bytes);
    if (kTall) _tile_stored(2, lower, bytes);
    if (kTall && kWide) _tile_stored(3, lower + kPanel, bytes);
  }

  static OCTAVO_INLINE void add(const Input* x, int64_t stride, const char* w, int64_t panel_bytes) {
    const int64_t bytes = stride * sizeof(Input);
    TileShapes::before_reading(w);
    _tile_loadd(4, x, bytes);
    _tile_loadd(6, w, kCacheLine);
    if (kWide) _tile_loadd(7, w + panel_bytes, kCacheLine);
    if (kTall) _tile_loadd(5, x + kAmxRows * stride, bytes);
    if constexpr (std::is_same_v<Input, BFloat>) {
      _tile_dpbf16ps(0, 4, 6);
      if (kWide) _tile_dpbf16ps(1, 4, 7);
      if (kTall) _tile_dpbf16ps(2, 5, 6);
      if (kTall && kWide) _tile_dpbf16ps(3, 5, 7);
    } else {
      _tile_dpbsud(0, 4, 6);
      if (kWide) _tile_dpbsud(1, 4, 7);
      if (kTall) _tile_dpbsud(2, 5, 6);
      if (kTall && kWide) _tile_dpbsud(3, 5, 7);
    }
  }
};

}  // namespace OCTAVO_LEVEL
}  // namespace octavo::cpu
