#include "core/stream_ops.h"

#include "core/check.h"

namespace octavo {
namespace {

void check_streams(const Tensor& streams) {
  Expect("streams", streams).activations().shape({kAny, kAny, kAny}).dense_rows();
  require(streams.shape[1] >= 1 && streams.shape[1] <= kMaxStreams, "there must be 1 to 4 streams");
  require(streams.shape[2] > 0 && streams.shape[2] % kStreamUnit == 0,
          "the width of a stream must be a multiple of 8");
}

void check_one_stream(const char* name, const Tensor& x, const Tensor& streams) {
  Expect(name, x).dtype(streams.dtype).shape({streams.shape[0], streams.shape[2]}).dense_rows();
}

void check_gates(const Tensor& gates, const Tensor& streams) {
  const int64_t n = streams.shape[1];
  Expect("gates", gates).dtype(DType::f32).shape({streams.shape[0], 1 + n, n}).contiguous();
}

void check_sums(const Tensor& sums, const Tensor& streams, int64_t logits) {
  const int64_t chunks = (streams.shape[2] + kStreamChunk - 1) / kStreamChunk;
  Expect("sums", sums).dtype(DType::f32).shape({streams.shape[0], chunks, logits + 1}).contiguous();
}

}  // namespace

void WriteStreams::check() const {
  check_streams(streams);
  if (branch) {
    check_one_stream("branch", branch, streams);
    check_gates(gates, streams);
  }
  if (!projection) return;
  const int64_t n = streams.shape[1], logits = projection.shape[0];
  Expect("projection", projection)
      .dtype(DType::f32)
      .shape({kAny, n, streams.shape[2]})
      .dense_rows();
  require(logits == n || logits == (2 + n) * n, "the projection must have n or (2 + n) * n rows");
  check_sums(sums, streams, logits);
}

void ReadStreams::check() const {
  check_streams(streams);
  check_one_stream("out", out, streams);
  if (norm_weight) Expect("norm_weight", norm_weight).vector(DType::f32, streams.shape[2]);
  if (gates) {
    check_gates(gates, streams);
    require(iterations >= 1, "Sinkhorn needs one iteration or more");
  }
  if (!gates && !sums) return;
  const int64_t n = streams.shape[1], logits = gates ? (2 + n) * n : n;
  check_sums(sums, streams, logits);
  Expect("scales", scales).vector(DType::f32, logits);
  Expect("bias", bias).like(scales).contiguous();
}

}  // namespace octavo
