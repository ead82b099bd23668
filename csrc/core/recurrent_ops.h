// The ops of layers that carry a state from token to token.
//
// States lie in the slots of a pool, and are float32 on every device. Decoding, prefill, snapshots
// and the verification of drafts differ only in the slots that a step names:
//
// - Sequence s owns rows [query_starts[s], query_starts[s + 1]), which may be none. Rows of `out`
// that
//   no sequence owns are left alone.
// - It starts from slot sources[s], or from zeros if that is negative.
// - The state after token t goes to slot targets[t], unless that is negative.
//
// No two tokens have the same target. A slot is both read and written only by one sequence, whose
// last token then has it as its target.
#pragma once

#include "core/layer_ops.h"

namespace octavo {

constexpr int kMaxTaps = 4;
constexpr int64_t kMaxKeySize = 256;
constexpr float kL2NormEps = 1e-6f;

// A causal depthwise convolution: out = output_gate * activation(conv(input_gate * x) + bias).
struct CausalConv {
  Tensor out;          // like x
  Tensor x;            // [tokens, channels]; float32 on a CPU
  Tensor weight;       // [taps, channels] float32. The last tap takes the token itself.
  Tensor bias;         // [channels] float32, optional
  Tensor input_gate;   // like x, optional
  Tensor output_gate;  // like x, optional
  Activation activation;
  int64_t dilation;     // How many tokens apart the taps are.
  int64_t max_queries;  // For a GPU: no sequence has more tokens; 0 if unknown.
  Tensor states;        // [slots, (taps - 1) * dilation, channels]: past gated inputs, oldest first
  Tensor query_starts;  // [sequences + 1] int32
  Tensor sources;       // [sequences] int32
  Tensor targets;       // [tokens] int32

  void check() const;
};

// Linear attention whose state S, [key_size, value_size] for each head, decays. A token has
//
//   step = clamp(softplus(dt + dt_bias), dt_min, dt_max)      S = exp(-step * exp(a_log)) * S
//
// and then, in Mamba-2, whose B, C and x are the key, query and value,
//
//   S += step * key value'                                    out = S' query + skip * value
//
// or with `beta`, in the gated delta rule, whose keys and queries are first scaled to length one,
//
//   S += sigmoid(beta) * key (value - S' key)'                out = S' query / sqrt(key_size)
//
// Kimi's delta attention (KDA) is the delta rule with a dt for each channel of the key, so that
// each row of S has a decay of its own. With a `lower_bound`, that decay is
//
//   exp(lower_bound * sigmoid(exp(a_log) * (dt + dt_bias)))
//
// Consecutive heads share a key head. A column of S depends on no other, so kernels split those.
struct Scan {
  enum Rule { mamba2, delta, kda };

  Tensor out;      // like value
  Tensor query;    // [tokens, key_heads, key_size]; float32 on a CPU
  Tensor key;      // like query
  Tensor value;    // [tokens, heads, value_size], of the same dtype
  Tensor dt;       // [tokens, heads], or for KDA [tokens, heads, key_size], of the same dtype
  Tensor beta;     // [tokens, heads], of the same dtype, but not for Mamba-2
  Tensor a_log;    // [heads] float32
  Tensor dt_bias;  // like a_log, or for KDA [heads, key_size]
  Tensor skip;     // like a_log, for Mamba-2 only
  float dt_min, dt_max;
  float lower_bound;    // For KDA: negative, or 0 for none.
  Tensor states;        // [slots, heads, key_size, value_size]
  Tensor query_starts;  // [sequences + 1] int32
  Tensor sources;       // [sequences] int32
  Tensor targets;       // [tokens] int32

  constexpr Rule rule() const { return !beta ? mamba2 : dt.rank == 3 ? kda : delta; }
  constexpr int64_t key_head(int64_t head) const { return head / (value.shape[1] / key.shape[1]); }
  void check() const;
};

}  // namespace octavo
