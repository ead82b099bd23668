// The way of keys and values from their pages into shared memory, for the tensor-core kernels.
#pragma once

#include "gpu/attention/plan.h"
#include "gpu/device/ptx.h"

namespace octavo::gpu {

// Calls body(Constant<D>) with the next width that kernels are built for. Channels between the
// head size and D are zeros that never come from memory.
template <class Body>
void with_head_width(int head_size, Body body) {
  if (head_size <= 64) return body(Constant<64>{});
  if (head_size <= 96) return body(Constant<96>{});
  if (head_size <= 128) return body(Constant<128>{});
  if (head_size <= 192) return body(Constant<192>{});
  body(Constant<256>{});
}

// Rows of D 16-bit channels in shared memory: [strip of 16 rows][panel of 64 channels][row][chunk],
// where a chunk is 16 bytes and lies at `chunk ^ row % 8`. A row of a panel covers every bank once,
// and so does one chunk of 8 rows: neither cp.async nor ldmatrix meets a conflict.
// Every buffer starts at a multiple of 128 bytes, so the XOR can be applied to whole addresses.
template <int D>
struct Swizzled {
  static constexpr int kPanels = ceil_div(D, 64), kPanelBytes = 16 * 128;
  static constexpr int kStripBytes = kPanels * kPanelBytes;

  static OCTAVO_DEVICE uint32_t offset(uint32_t row, uint32_t chunk) {
    return row / 16 * kStripBytes + chunk / 8 * kPanelBytes + row % 16 * 128 +
           (chunk ^ row) % 8 * 16;
  }

  // The row that this lane names to ldmatrix in the first 16 x 16 square, so that the four matrices
  // come down and then across (queries and values), or across and then down (keys).
  static OCTAVO_DEVICE uint32_t down_first() {
    return offset(lane_index() % 16, lane_index() / 16);
  }
  static OCTAVO_DEVICE uint32_t across_first() {
    return offset(lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2);
  }

  // From such an address to that in another square. Unrolled, it costs four registers in all.
  static OCTAVO_DEVICE uint32_t square(uint32_t first, int strip, int column) {
    return (first ^ column % 4 * 32) + strip * kStripBytes + column / 4 * kPanelBytes;
  }

  // Starts a warp's copy of `kRows` rows, 128 contiguous bytes to each 8 lanes. source_of(row) is
  // where a row starts, and those that are not wanted(row) become zeros.
  template <int kRows, class SourceOf, class Wanted>
  static OCTAVO_DEVICE void fetch(uint32_t target, int head_size, SourceOf source_of,
                                  Wanted wanted) {
    const int chunk = lane_index() % 8, first_row = lane_index() / 8;
    target += offset(first_row, chunk);
#pragma unroll
    for (int row = 0; row < kRows; row += 4) {
      const auto* source = source_of(first_row + row) + chunk * 8;
      const uint32_t into = (target ^ row % 8 * 16) + row / 16 * kStripBytes + row % 16 * 128;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_async(into + panel * kPanelBytes, source + panel * 64,
                   wanted(first_row + row) && panel * 64 + chunk * 8 < head_size);
      }
    }
  }
};

// A pipeline of `kSlots` buffers that take keys and values in turn, all but one of them in flight.
// Each warp fetches `kRows` rows of a buffer. They never straddle a page, so that takes a single
// look at the page table, which is made one step ahead.
template <class T, int D, int kRows, int kSlots, int kSlotBytes>
class Ring {
 public:
  // This warp's rows start at `key` and move on by `stride`; they go `share` bytes into a buffer.
  OCTAVO_DEVICE Ring(const Plan& plan, const Tile& tile, uint32_t buffers, uint32_t share, int key,
                     int stride)
      : plan_(plan), tile_(tile), buffers_(buffers), share_(share), key_(key), stride_(stride) {
    look_up_page();
#pragma unroll
    for (int slot = 0; slot < kSlots - 1; ++slot) fetch(slot % 2, slot * kSlotBytes);
  }

  // Each waits for the next buffer and returns its address. `sync` joins the warps that share the
  // ring; past it, all are done with the previous buffer, which is refilled.
  template <class Sync>
  OCTAVO_DEVICE uint32_t next_keys(Sync sync) {
    return next((kSlots - 1) % 2, sync);
  }
  template <class Sync>
  OCTAVO_DEVICE uint32_t next_values(Sync sync) {
    return next(kSlots % 2, sync);
  }

 private:
  template <class Sync>
  OCTAVO_DEVICE uint32_t next(bool refill_with_values, Sync sync) {
    await_copies<kSlots - 2>();
    sync();
    fetch(refill_with_values, in_use_);
    in_use_ = in_use_ == (kSlots - 1) * kSlotBytes ? 0 : in_use_ + kSlotBytes;
    return buffers_ + in_use_;
  }

  OCTAVO_DEVICE void look_up_page() {
    page_ = key_ < tile_.end ? plan_.page_of(tile_.sequence.index, key_) : -1;
  }

  OCTAVO_DEVICE void fetch(bool values, uint32_t slot) {
    const Tensor& cache = values ? plan_.op.value_cache : plan_.op.key_cache;
    const bool cached = in_range(page_, cache.shape[0]);
    const T* source =
        at<T>(cache, cached ? page_ : 0, tile_.kv_head, plan_.page_size.remainder(key_));
    const int row_stride = cache.stride[2];
    const int first = tile_.begin - key_, end = cached ? tile_.end - key_ : 0;
    Swizzled<D>::template fetch<kRows>(
        buffers_ + slot + share_, plan_.head_size,
        [&](int row) { return source + row * row_stride; },
        [&](int row) { return row >= first && row < end; });
    commit_copies();
    if (!values) return;
    key_ += stride_;
    look_up_page();
  }

  const Plan& plan_;
  const Tile& tile_;
  uint32_t buffers_, share_, in_use_ = (kSlots - 1) * kSlotBytes;
  int key_, stride_, page_;
};

}  // namespace octavo::gpu
