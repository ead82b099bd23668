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
  // come down and then across (values), or across and then down (keys).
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

  // A warp copies four rows at a time, 128 contiguous bytes to each 8 lanes.
  static OCTAVO_DEVICE int copied_row() { return lane_index() / 8; }
  static OCTAVO_DEVICE int copied_chunk() { return lane_index() % 8; }

  // Starts this lane's share of the copy of rows `row` to `row + 3`, or writes zeros for it.
  // `first` is where its share of rows 0 to 3 goes, and `source` points at its first chunk.
  static OCTAVO_DEVICE void fetch(uint32_t first, int row, const char* source, bool wanted,
                                  int head_size) {
    const uint32_t target = (first ^ row % 8 * 16) + row / 16 * kStripBytes + row % 16 * 128;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const bool in_head = panel + 1 < kPanels || copied_chunk() * 8 < head_size - panel * 64;
      copy_async(target + panel * kPanelBytes, source + panel * 128, wanted && in_head);
    }
  }
};

// A pipeline of `kSlots` buffers that take keys and values in turn, all but one of them in flight.
// Each warp fetches `kRows` rows of a buffer. They never straddle a page, so that takes a single
// look at the page table, which is made one step ahead.
template <int D, int kRows, int kSlots, int kSlotBytes>
class Ring {
  using Layout = Swizzled<D>;

 public:
  // This warp's keys start at `key` and move on by `stride`; they go to a buffer from `row` on.
  OCTAVO_DEVICE Ring(const Plan& plan, const Tile& tile, uint32_t buffers, int row, int key,
                     int stride)
      : plan_(plan),
        tile_(tile),
        buffers_(buffers),
        target_(Layout::offset(row + Layout::copied_row(), Layout::copied_chunk())),
        key_(key + Layout::copied_row()),
        stride_(stride) {
    look_up_page();
#pragma unroll
    for (int slot = 0; slot < kSlots - 1; ++slot) fetch(slot % 2);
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
    fetch(refill_with_values);
    return buffers_ + target_ / kSlotBytes * kSlotBytes;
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
    const uint32_t page = page_, page_bytes = 2 * cache.stride[0], row_bytes = 2 * plan_.head_size;
    const uint32_t offset = plan_.page_size.remainder(key_);
    const char* source = reinterpret_cast<const char*>(at<uint16_t>(cache, 0, tile_.kv_head)) +
                         uint64_t{page} * page_bytes +
                         (offset * row_bytes + 16 * Layout::copied_chunk());
    // One unsigned comparison tests both ends of the range.
    const uint32_t wanted =
        page < static_cast<uint32_t>(cache.shape[0]) ? tile_.end - tile_.begin : 0;
#pragma unroll
    for (int row = 0; row < kRows; row += 4, source += 4 * row_bytes) {
      source = settled(source);
      Layout::fetch(buffers_ + target_, row, source,
                    static_cast<uint32_t>(key_ + row - tile_.begin) < wanted, plan_.head_size);
    }
  }

  const Plan& plan_;
  const Tile& tile_;
  uint32_t buffers_;
  uint32_t target_;  // This lane's place in the buffer that is read now and filled next.
  int key_, stride_, page_;
};

}  // namespace octavo::gpu
