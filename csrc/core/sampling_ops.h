// The ops that turn float32 logits into tokens and logprobs. Rows are independent.
#pragma once

#include "core/tensor.h"

namespace octavo {

// Penalises, in place, the tokens that row r has seen: history[slots[r], :lengths[r]].
// The repetition penalty counts the prompt; presence and frequency count only what follows it.
struct Penalize {
  Tensor logits;          // [rows, vocabulary]
  Tensor history;         // [any, max_length] int32
  Tensor slots;           // [rows] int32
  Tensor prompt_lengths;  // [rows] int32
  Tensor lengths;         // [rows] int32
  Tensor repetition;      // [rows] float32
  Tensor presence;        // [rows] float32
  Tensor frequency;       // [rows] float32
  Tensor counts;          // [rows, vocabulary] int32 workspace, contents ignored

  void check() const;
};

// Samples a token after temperature, min-p, top-k and top-p, in that order; ties at a threshold all
// stay. It is an exponential race: the token with the largest probability / -log(1 - u) wins, where
// u depends on nothing but the seed, the position and the token (see core/noise.h).
// Temperature 0 takes the first largest logit. A row gives -1 if it holds a NaN, or if its largest
// logit is not finite.
struct Sample {
  Tensor tokens;       // [rows] int32
  Tensor logits;       // [rows, vocabulary]
  Tensor temperature;  // [rows] float32
  Tensor min_p;        // [rows] float32
  Tensor top_k;        // [rows] int32; 0 for all
  Tensor top_p;        // [rows] float32
  Tensor seeds;        // [rows] int64
  Tensor positions;    // [rows] int32
  // Optional, together. Row r's token, or 0 for -1, also goes to history[slots[r], positions[r]].
  Tensor history;  // [any, max_length] int32
  Tensor slots;    // [rows] int32

  void check() const;
};

// The log-softmax of each row's target token, and of its `count` most likely tokens. In a row that
// `Sample` gives -1 for, they are all NaN.
struct Logprobs {
  Tensor logprobs;      // [rows] float32
  Tensor ranks;         // [rows] int32: one more than the number of larger logits
  Tensor top_tokens;    // [rows, count] int32, best first, ties by id
  Tensor top_logprobs;  // [rows, count] float32
  Tensor logits;        // [rows, vocabulary]
  Tensor targets;       // [rows] int32

  void check() const;
};

}  // namespace octavo
