// The ops of a model with several residual streams, which branches read and write through gates.
//
// All treat each token by itself. Activations are float32 on a CPU.
#pragma once

#include "core/tensor.h"

namespace octavo {

// With a branch, streams += 2 * sigmoid(gates) * branch, in place. Then, with `out`, the RMSNorm of
// each stream as it was rounded.
struct NormStreams {
  Tensor out;      // like streams, optional
  Tensor streams;  // [tokens, count, width]
  Tensor branch;   // [tokens, width], optional
  Tensor gates;    // [tokens, count], with a branch
  Tensor weight;   // [count, width] float32, with `out`
  float eps;

  void check() const;
};

// The sum over the streams of sigmoid(gates) * x, in their order.
struct GatedSum {
  Tensor out;    // [tokens, width]
  Tensor x;      // [tokens, count, width]
  Tensor gates;  // like x

  void check() const;
};

// Adds a value to each stream, as far as the stream matches its key. With `rms` a weightless norm,
//
//   match = sum(rms(stream) * rms(key) * match_weight) / sqrt(width)
//   added = sigmoid(sign(match) * sqrt(max(|match|, kLeastMatch))) * value
//   stream += added, in place                                out = rms(added) * weight
struct InjectValue {
  static constexpr float kLeastMatch = 1e-6f;

  Tensor out;           // like streams
  Tensor streams;       // [tokens, count, width]
  Tensor keys;          // like streams
  Tensor value;         // [tokens, width]
  Tensor match_weight;  // [count, width] float32
  Tensor weight;        // like match_weight
  float eps;

  void check() const;
};

}  // namespace octavo
