#include "core/stream_ops.h"

#include "bindings/bind.h"

namespace octavo {

void bind_stream_ops(pybind11::module_& module) {
  module.attr("MAX_STREAMS") = kMaxStreams;
  module.attr("STREAM_UNIT") = kStreamUnit;
  module.attr("STREAM_CHUNK") = kStreamChunk;
  using W = WriteStreams;
  bind(module, "write_streams", &W::streams, &W::branch, &W::gates, &W::projection, &W::sums);
  using R = ReadStreams;
  bind(module, "read_streams", &R::out, &R::gates, &R::streams, &R::sums, &R::scales, &R::bias,
       &R::norm_weight, &R::eps, &R::gate_eps, &R::iterations);
}

}  // namespace octavo
