#include "core/pooling_ops.h"

#include "core/check.h"

namespace octavo {

void PoolGroups::check() const {
  Expect("pending", pending).floating().shape({kAny, 1, kAny, kAny}).dense_rows();
  Expect("entries", entries)
      .dtype({pending.dtype, DType::e4m3, DType::e5m2})
      .shape({kAny, 1, kAny, kAny})
      .dense_rows();
  require(entries.shape[2] > 0 && page_size() > 0 && page_size() % entries.shape[2] == 0,
          "a page must hold a whole number of groups");
  require(width() > 0 && width() <= kMaxPooledWidth && width() % 16 == 0,
          "the width of an entry must be a multiple of 16, up to 512");

  const int64_t channels = width() * (overlap ? 2 : 1);
  Expect("values", values).activations().shape({kAny, channels}).dense_rows();
  const int64_t tokens = values.shape[0];
  if (gates) Expect("gates", gates).like(values).dense_rows();
  if (position_bias) {
    require(static_cast<bool>(gates), "position_bias needs gates");
    Expect("position_bias", position_bias)
        .dtype(DType::f32)
        .shape({ratio(), channels})
        .contiguous();
  }
  if (norm_weight) Expect("norm_weight", norm_weight).vector(DType::f32, width());
  if (cos_sin) {
    Expect("cos_sin", cos_sin).dtype(DType::f32).shape({kAny, kAny}).dense_rows();
    require(rotary_size() % 2 == 0 && rotary_size() <= width(),
            "cos_sin must have an even number of columns, and no more than an entry");
  }
  require(!step_angles || (cos_sin && cos_sin.shape[0] >= tokens),
          "step_angles needs a row of cos_sin for each token");
  require(pending.shape[3] >= angles_column() + (step_angles ? rotary_size() : 0),
          "a row of pending is too short for a token's inputs");

  Expect("positions", positions).vector(DType::i32, tokens);
  Expect("pending_slots", pending_slots).vector(DType::i32, tokens);
  Expect("entry_slots", entry_slots).vector(DType::i32, tokens);
  Expect("page_table", page_table).dtype(DType::i32).shape({kAny, kAny}).dense_rows();
  Expect("query_starts", query_starts).vector(DType::i32, page_table.shape[0] + 1);
  require(page_table.shape[0] > 0 || tokens == 0, "tokens need a sequence");
}

}  // namespace octavo
