#include "cpu/layout.h"

#include <algorithm>

#include "core/check.h"

namespace octavo {

void Layout::check() const {
  Expect("page_tables", page_tables).dtype(DType::i32).shape({kAny, kAny, kAny}).dense_rows();
  const int64_t sequences = page_tables.shape[1];
  if (history) Expect("history", history).dtype(DType::i32).shape({sequences, max_length});
  Expect("shared", shared).vector(DType::i32, sequences);
  Expect("source_lengths", source_lengths).vector(DType::i32, sequences);
  Expect("by_token", by_token).dtype(DType::i32).shape({kAny, kAny}).dense_rows();
  Expect("by_sequence", by_sequence).dtype(DType::i32).shape({3, sequences + 1}).dense_rows();
  Expect("step_tables", step_tables).like(page_tables).dense_rows();
  require(by_token.shape[0] >= 2 && by_token.shape[0] - 2 <= page_tables.shape[0],
          "by_token must have two rows, and one for each cache group");
  require(page_size > 0, "page_size must be positive");
}

int64_t Layout::fill(const List& seq_indices, const List& starts, const List& counts,
                     int64_t padded) const {
  const int64_t sequences = seq_indices.size(), capacity = page_tables.shape[1];
  require(starts.size() == seq_indices.size() && counts.size() == seq_indices.size() &&
              sequences <= capacity && padded <= by_token.shape[1],
          "the plan does not fit the buffers");
  const auto of_token = [&](int64_t row) { return by_token.at<int32_t>(row); };
  const auto of_sequence = [&](int64_t row) { return by_sequence.at<int32_t>(row); };

  int64_t token = 0, widest = 0;
  for (int64_t s = 0; s < sequences; ++s) {
    const int64_t index = seq_indices[s], start = starts[s], length = start + counts[s];
    require(index >= 0 && index < capacity, "the plan names a sequence that does not exist");
    const int64_t source = *source_lengths.at<int32_t>(index);
    const int64_t columns = (std::max(length, source) + page_size - 1) / page_size;
    require(start >= 0 && start <= length && length <= max_length &&
                columns <= page_tables.shape[2] && token + counts[s] <= padded,
            "the plan has more tokens than there is room for");
    of_sequence(0)[s] = token, of_sequence(1)[s] = length, of_sequence(2)[s] = source;
    for (int64_t table = 0; table < page_tables.shape[0]; ++table) {
      std::copy_n(page_tables.at<int32_t>(table, index), columns,
                  step_tables.at<int32_t>(table, s));
    }
    widest = std::max(widest, columns);

    for (int64_t position = start; position < length; ++position, ++token) {
      of_token(0)[token] =
          history ? *history.at<int32_t>(index, position) : index * max_length + position;
      of_token(1)[token] = position;
      const bool written = position >= *shared.at<int32_t>(index);
      for (int64_t row = 2; row < by_token.shape[0]; ++row) {
        const int64_t page = *page_tables.at<int32_t>(row - 2, index, position / page_size);
        of_token(row)[token] = written ? page * page_size + position % page_size : -1;
      }
    }
  }

  for (int64_t row = 0; row < by_token.shape[0]; ++row) {
    std::fill_n(of_token(row) + token, padded - token, row < 2 ? 0 : -1);
  }
  for (int64_t row = 0; row < 3; ++row) {
    std::fill_n(of_sequence(row) + sequences, capacity + 1 - sequences, row ? 0 : token);
  }
  return widest;
}

}  // namespace octavo
