#include "core/gated_stream_ops.h"

#include "core/check.h"

namespace octavo {
namespace {

void check_streams(const char* name, const Tensor& streams) {
  Expect(name, streams).activations().shape({kAny, kAny, kAny}).dense_rows();
}

// A row for each token, as wide as one stream.
void check_rows(const char* name, const Tensor& rows, const Tensor& streams) {
  Expect(name, rows).dtype(streams.dtype).shape({streams.shape[0], streams.shape[2]}).dense_rows();
}

void check_weight(const char* name, const Tensor& weight, const Tensor& streams) {
  Expect(name, weight).dtype(DType::f32).shape({streams.shape[1], streams.shape[2]}).dense_rows();
}

}  // namespace

void NormStreams::check() const {
  check_streams("streams", streams);
  require(!branch == !gates, "a branch and its gates go together");
  if (branch) {
    check_rows("branch", branch, streams);
    Expect("gates", gates).dtype(streams.dtype).shape({streams.shape[0], streams.shape[1]});
  }
  if (out) {
    Expect("out", out).like(streams).dense_rows();
    check_weight("weight", weight, streams);
  }
  require(eps >= 0, "eps must be zero or more");
}

void GatedSum::check() const {
  check_streams("x", x);
  Expect("gates", gates).like(x).dense_rows();
  check_rows("out", out, x);
}

void InjectValue::check() const {
  check_streams("streams", streams);
  Expect("out", out).like(streams).dense_rows();
  Expect("keys", keys).like(streams).dense_rows();
  check_rows("value", value, streams);
  check_weight("match_weight", match_weight, streams);
  check_weight("weight", weight, streams);
  require(eps >= 0, "eps must be zero or more");
}

}  // namespace octavo
