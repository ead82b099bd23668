#include "core/sampling_ops.h"

#include "core/check.h"

namespace octavo {
namespace {

int64_t check_logits(const Tensor& logits) {
  Expect("logits", logits).dtype(DType::f32).shape({kAny, kAny}).dense_rows();
  require(logits.shape[1] > 0, "logits must have at least one column");
  return logits.shape[0];
}

}  // namespace

void Penalize::check() const {
  const int64_t rows = check_logits(logits);
  Expect("history", history).dtype(DType::i32).shape({kAny, kAny}).dense_rows();
  Expect("slots", slots).vector(DType::i32, rows);
  Expect("prompt_lengths", prompt_lengths).vector(DType::i32, rows);
  Expect("lengths", lengths).vector(DType::i32, rows);
  Expect("repetition", repetition).vector(DType::f32, rows);
  Expect("presence", presence).vector(DType::f32, rows);
  Expect("frequency", frequency).vector(DType::f32, rows);
  Expect("counts", counts).dtype(DType::i32).shape({rows, logits.shape[1]}).contiguous();
}

void Sample::check() const {
  const int64_t rows = check_logits(logits);
  Expect("tokens", tokens).vector(DType::i32, rows);
  Expect("temperature", temperature).vector(DType::f32, rows);
  Expect("min_p", min_p).vector(DType::f32, rows);
  Expect("top_k", top_k).vector(DType::i32, rows);
  Expect("top_p", top_p).vector(DType::f32, rows);
  Expect("seeds", seeds).vector(DType::i64, rows);
  Expect("positions", positions).vector(DType::i32, rows);
  if (!history && !slots) return;
  Expect("history", history).dtype(DType::i32).shape({kAny, kAny}).dense_rows();
  Expect("slots", slots).vector(DType::i32, rows);
}

void Logprobs::check() const {
  const int64_t rows = check_logits(logits);
  Expect("targets", targets).vector(DType::i32, rows);
  Expect("logprobs", logprobs).vector(DType::f32, rows);
  Expect("ranks", ranks).vector(DType::i32, rows);
  Expect("top_tokens", top_tokens).dtype(DType::i32).shape({rows, kAny}).contiguous();
  const int64_t count = top_tokens.shape[1];
  Expect("top_logprobs", top_logprobs).dtype(DType::f32).shape({rows, count}).contiguous();
  require(count <= logits.shape[1], "more top tokens were asked for than the vocabulary has");
}

}  // namespace octavo
