// Paged attention for any mix of prefill and decode: how threads divide it.
//
// They take whole Tasks (attention_task.h) where there are enough to go round. A few long sequences
// that decode have too few, so then threads take blocks of keys, and fold them after a barrier.
#include "cpu/kernels/attention_task.h"

namespace octavo::cpu {
namespace {

constexpr const char* kBadPage = "page_table names a page outside the cache";

template <class Body>
void for_each_sequence(const Attention& op, Body body) {
  for (int64_t s = 0; s < op.lengths.shape[0]; ++s) {
    const int32_t* starts = op.query_starts.at<int32_t>(s);
    if (starts[0] != starts[1]) body(SequenceRows{op, s});
  }
}

// Those of `tasks` that are among the `count` from `first` on, counted from there.
Range among(Range tasks, int64_t first, int64_t count) {
  return intersect({tasks.begin - first, tasks.end - first}, {0, count});
}

template <class T>
void by_rows(const Attention& op, Thread& thread) {
  const int64_t kv_heads = op.key_cache.shape[1];
  int64_t task = thread.claim(), passed = 0;
  for_each_sequence(op, [&](const SequenceRows& sequence) {
    const int64_t rows = sequence.count(), parts = ceil_div(rows, kTaskRows);
    for (; task < passed + kv_heads * parts; task = thread.claim()) {
      // Late rows see the most keys, so they go first and the short tasks even out the end.
      const int64_t first = (parts - 1 - (task - passed) % parts) * kTaskRows;
      const Range part{first, std::min(first + kTaskRows, rows)};
      if (!Task<T>(sequence, (task - passed) / parts, part).run()) thread.fail(kBadPage);
    }
    passed += kv_heads * parts;
  });
}

// What a step has of each thing, for one KV head.
struct Totals {
  int64_t sequences = 0, rows = 0, most_rows = 0, blocks = 0, partials = 0;
};

// The workspace is Partials: [sequences, KV heads, the sequence's blocks, its rows].
template <class T>
void by_blocks(const Attention& op, const Totals& totals, float* workspace, Thread& thread) {
  const int64_t kv_heads = op.key_cache.shape[1], floats = Partial::floats_for(op.query.shape[2]);
  // Calls body(task, sequence, partials, own) for each KV head of each sequence. Each of these has
  // count_of(sequence) parts, and `own` are those among `parts`.
  const auto for_each_task = [&](Range parts, auto count_of, auto body) {
    int64_t passed = 0;
    float* partials = workspace;
    for_each_sequence(op, [&](const SequenceRows& sequence) {
      const Range blocks = sequence.blocks();
      for (int64_t head = 0, count = count_of(sequence); head < kv_heads; ++head, passed += count) {
        if (const Range own = among(parts, passed, count); own.size() > 0) {
          Task<T> task(sequence, head, {0, sequence.count()});
          body(task, sequence, partials, own);
        }
        partials += blocks.size() * sequence.count() * floats;
      }
    });
  };

  const auto blocks_of = [](const SequenceRows& sequence) { return sequence.blocks().size(); };
  thread.balance(kv_heads * totals.blocks, 1, [&](Range parts, bool) {
    for_each_task(parts, blocks_of, [&](auto& task, auto& sequence, float* partials, Range own) {
      const int64_t first = sequence.blocks().begin;
      partials += own.begin * sequence.count() * floats;
      if (!task.run_blocks({first + own.begin, first + own.end}, partials)) thread.fail(kBadPage);
    });
  });
  thread.barrier();
  const auto rows_of = [](const SequenceRows& sequence) { return sequence.count(); };
  const Range rows = thread.share(kv_heads * totals.rows);
  for_each_task(rows, rows_of, [&](auto& task, auto& sequence, float* partials, Range own) {
    for (int64_t r = own.begin; r < own.end; ++r)
      task.fold_blocks(r, blocks_of(sequence), partials);
  });
}

template <class T>
void attend(const Attention& op, Thread& thread) {
  constexpr int64_t kEnoughTasks = 4, kMostWorkspace = 64 << 20;  // For each thread; bytes.
  Totals totals;
  for_each_sequence(op, [&](const SequenceRows& sequence) {
    const int64_t rows = sequence.count(), blocks = sequence.blocks().size();
    totals.most_rows = std::max(totals.most_rows, rows);
    totals.sequences += 1, totals.rows += rows;
    totals.blocks += blocks, totals.partials += blocks * rows;
  });
  const int64_t kv_heads = op.key_cache.shape[1];
  const int64_t bytes =
      kv_heads * totals.partials * Partial::floats_for(op.query.shape[2]) * sizeof(float);
  const bool few = thread.count() > 1 && totals.most_rows <= kTaskRows &&
                   kv_heads * totals.sequences < kEnoughTasks * thread.count();
  if (few && totals.blocks > totals.sequences && bytes <= kMostWorkspace) {
    by_blocks<T>(op, totals, reinterpret_cast<float*>(thread.shared_buffer(bytes)), thread);
  } else {
    by_rows<T>(op, thread);
  }
}

const char* find_fault(const Attention& op, int64_t tokens) {
  const int64_t capacity = op.page_table.shape[1] * op.key_cache.shape[2];
  const int32_t* starts = op.query_starts.at<int32_t>();
  for (int64_t s = 0; s < op.lengths.shape[0]; ++s) {
    const int64_t queries = int64_t{starts[s + 1]} - starts[s], length = *op.lengths.at<int32_t>(s);
    if (queries == 0) continue;
    if (queries < 0 || starts[s] < 0 || starts[s + 1] > tokens) {
      return "query_starts must rise from zero to at most the number of tokens";
    }
    if (length < (op.causal ? queries : 1) || length > capacity) {
      return "a length must cover its sequence's queries and fit its page table";
    }
    const SequenceRows rows{op, s};
    for (int64_t position = length - queries + 1; op.last_keys && position < length; ++position) {
      if (rows.end_for(position - 1) > rows.end_for(position)) {
        return "last_keys lets a query see further than the next one does";
      }
    }
  }
  return nullptr;
}

}  // namespace

template <>
void kernel<kLevel>(const Attention& op, Thread& thread) {
  if (const char* fault = find_fault(op, thread.tokens(op.query.shape[0]))) {
    return thread.fail(fault);
  }
#if defined(__AVX512BF16__)
  static_assert(kLevel == Level::avx512_bf16, "remove -mavx512bf16 from CXXFLAGS");
  attend<BFloat>(op, thread);  // kernel.h sends this level no other cache.
#else
  with_cache_type(op.key_cache.dtype, [&](auto type) { attend<decltype(type)>(op, thread); });
#endif
}

}  // namespace octavo::cpu
