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
  body(Constant<kWidestWarp>{});
}

// Calls body(Constant<bytes>) with the size of a cache's elements.
template <class Body>
void with_cache_width(const Tensor& cache, Body body) {
  size_of(cache.dtype) == 1 ? body(Constant<1>{}) : body(Constant<2>{});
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
  // come down and then across (values), or across and then down (keys).
  static OCTAVO_DEVICE uint32_t down_first() {
    return offset(fresh_lane() % 16, fresh_lane() / 16);
  }
  static OCTAVO_DEVICE uint32_t across_first() {
    return offset(fresh_lane() % 8 + fresh_lane() / 16 * 8, fresh_lane() / 8 % 2);
  }

  // From such an address to that in another square. Unrolled, it costs four registers in all.
  static OCTAVO_DEVICE uint32_t square(uint32_t first, int strip, int column) {
    return (first ^ column % 4 * 32) + strip * kStripBytes + column / 4 * kPanelBytes;
  }

  // A warp copies four rows at a time, 128 contiguous bytes to each 8 lanes.
  static OCTAVO_DEVICE int copied_row() { return fresh_lane() / 8; }
  static OCTAVO_DEVICE int copied_chunk() { return fresh_lane() % 8; }

  // Starts this lane's share of the copy of rows `row` to `row + 3`, or writes zeros for it.
  // `first` is where its share of rows 0 to 3 goes, and `source` points at its first chunk.
  // A row has `chunks` of them. Those of 8 bytes fill the first half of their place.
  template <int kChunkBytes>
  static OCTAVO_DEVICE void fetch(uint32_t first, int row, const char* source, bool wanted,
                                  int chunks) {
    const uint32_t target = copied(first, row);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const bool in_head = panel + 1 < kPanels || copied_chunk() < chunks - panel * 8;
      if constexpr (kChunkBytes == 16) {
        copy_async(target + panel * kPanelBytes, source + panel * 128, wanted && in_head);
      } else {
        copy_8_async(target + panel * kPanelBytes, source + panel * 64, wanted && in_head);
      }
    }
  }

  static OCTAVO_DEVICE uint32_t copied(uint32_t first, int row) {
    return (first ^ row % 8 * 16) + row / 16 * kStripBytes + row % 16 * 128;
  }
};

// Turns the eight FP8 values at the start of a chunk into the chunk's eight of type T.
// An e5m2 is the upper byte of a float16, and so is an e4m3 / 256, but for a shift.
template <class T>
OCTAVO_DEVICE void widen_chunk(void* chunk, bool e4m3, float scale) {
  const auto bytes = *static_cast<const Pack<uint32_t, 2>*>(chunk);
  scale *= e4m3 ? 256 : 1;
  Bytes16 pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t halves = pick_bytes(bytes[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
    halves = and_xor(halves, 0x80008000, (halves & 0x7F007F00) >> e4m3);
    pairs[i] = narrow_pair<T>(scale * half_to_float(halves), scale * half_to_float(halves >> 16));
  }
  *static_cast<Bytes16*>(chunk) = pairs;
}

// A pipeline of `kSlots` buffers that take keys and values in turn, all but one of them in flight.
// Each warp fetches `kRows` rows of a buffer. They never straddle a page, so that takes a single
// look at the page table, which is made one step ahead.
//
// An FP8 cache has `kBytes` 1. With `kWidens`, each lane widens what it fetched, in place, before
// the barrier that hands the buffer over: once for all the warps that read it.
template <class T, int kBytes, class Layout, int kRows, int kSlots, int kSlotBytes, bool kWidens>
class Ring {
  static constexpr int kChunkBytes = kWidens ? 8 : 16;

 public:
  // This warp's keys start at `key` and move on by `stride`; they go to a buffer from `row` on.
  // Of each it takes the channels from `channel` on.
  OCTAVO_DEVICE Ring(const Plan& plan, const Tile& tile, uint32_t buffers, int row, int key,
                     int stride, int channel = 0)
      : plan_(plan),
        tile_(tile),
        buffers_(buffers),
        target_(Layout::offset(row + Layout::copied_row(), Layout::copied_chunk())),
        key_(key + Layout::copied_row()),
        stride_(stride),
        channel_(channel) {
    look_up_page();
#pragma unroll
    for (int slot = 0; slot < kSlots - 1; ++slot) fetch(slot % 2);
  }

  // Each waits for the next buffer and returns its address. `sync` joins the warps that share the
  // ring; past it, all are done with the previous buffer, which is refilled.
  template <class Sync>
  OCTAVO_DEVICE uint32_t next_keys(Sync sync) {
    return next(false, sync);
  }
  template <class Sync>
  OCTAVO_DEVICE uint32_t next_values(Sync sync) {
    return next(true, sync);
  }

 private:
  template <class Sync>
  OCTAVO_DEVICE uint32_t next(bool values, Sync sync) {
    [[maybe_unused]] const float scale = kWidens ? cache_scale(plan_.op, values, tile_.kv_head) : 1;
    await_copies<kSlots - 2>();
    if constexpr (kWidens) widen_next(scale);
    sync();
    fetch((kSlots - 1 + values) % 2);
    return buffers_ + target_ / kSlotBytes * kSlotBytes;
  }

  OCTAVO_DEVICE void widen_next(float scale) const {
    const bool wraps = target_ >= (kSlots - 1) * kSlotBytes;
    const uint32_t first = buffers_ + target_ + (wraps ? 1 - kSlots : 1) * kSlotBytes;
#pragma unroll
    for (int i = 0; i < kRows / 4 * Layout::kPanels; ++i) {
      const uint32_t chunk = Layout::copied(first, i / Layout::kPanels * 4) +
                             i % Layout::kPanels * Layout::kPanelBytes;
      widen_chunk<T>(shared_pointer(chunk), plan_.op.key_cache.dtype == DType::e4m3, scale);
    }
  }

  OCTAVO_DEVICE void look_up_page() {
    page_ = key_ < tile_.end ? plan_.page_of(tile_.sequence.index, key_) : -1;
  }

  OCTAVO_DEVICE void fetch(bool values) {
    start_copies(values);
    commit_copies();
    target_ += kSlotBytes;
    if (target_ >= kSlots * kSlotBytes) target_ -= kSlots * kSlotBytes;
    if (values) key_ += stride_;
    look_up_page();  // Even the same one again: to keep its address would take another register.
  }

  OCTAVO_DEVICE void start_copies(bool values) const {
    const Tensor& cache = values ? plan_.op.value_cache : plan_.op.key_cache;
    const uint32_t page = page_, page_bytes = kBytes * cache.stride[0],
                   row_bytes = kBytes * plan_.head_size;
    const uint32_t offset = plan_.page_size.remainder(key_);
    const char* source =
        reinterpret_cast<const char*>(at<char[kBytes]>(cache, 0, tile_.kv_head)) +
        uint64_t{page} * page_bytes +
        (offset * row_bytes + kBytes * channel_ + kChunkBytes * Layout::copied_chunk());
    // One unsigned comparison tests both ends of the range.
    const uint32_t wanted =
        page < static_cast<uint32_t>(cache.shape[0]) ? tile_.end - tile_.begin : 0;
#pragma unroll
    for (int row = 0; row < kRows; row += 4, source += 4 * row_bytes) {
      source = settled(source);
      Layout::template fetch<kChunkBytes>(buffers_ + target_, row, source,
                                          static_cast<uint32_t>(key_ + row - tile_.begin) < wanted,
                                          row_bytes / kChunkBytes);
    }
  }

  const Plan& plan_;
  const Tile& tile_;
  uint32_t buffers_;
  uint32_t target_;  // This lane's place in the buffer that is read now and filled next.
  int key_, stride_, channel_, page_;
};

}  // namespace octavo::gpu
