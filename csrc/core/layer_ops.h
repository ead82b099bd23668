// The ops that treat each token by itself.
//
// An op is a struct of its arguments, the same for every backend. check() looks at dtypes, shapes
// and strides, and runs before any kernel does. Indices are data, so kernels check those.
#pragma once

#include "core/tensor.h"

namespace octavo {

enum class Activation : uint8_t { identity, silu, gelu, gelu_tanh, relu, tanh, relu2, sigmoid };
constexpr int kActivations = static_cast<int>(Activation::sigmoid) + 1;

// A packed [N, K] matrix is [N / kPanel, K, kPanel], zero-padded: the weights of kPanel outputs,
// in the order that a kernel streams them. A bfloat16 panel is really [K / 2, kPanel, 2], with K
// padded to even, so that a shift widens one k and a mask the next.
constexpr int64_t kPanel = 16;

// A quantised matrix is uint8 [N / kPanel, groups, bytes]. A group is a float32 scale for each
// output, then the codes of up to kMaxGroupSize inputs, a multiple of kGroupUnit:
//   e4m3  [inputs, kPanel]
//   int8  [inputs / 4, kPanel, 4], unsigned. The lowest byte of a scale is really its zero point.
//   int4  [inputs / 8, kPanel, 4], likewise. Byte i holds input i, and input i + 4 above it.
// rotated_int8 is laid out as int8. It multiplies inputs of which each kGroupUnit have first been
// multiplied by Sylvester's Hadamard matrix: ops/quant/rotated.py says why.
// bfloat is plain bfloat16, whose inputs a level may round to bfloat16 too. Sums stay float32.
enum class Encoding : uint8_t { plain, e4m3, int8, int4, rotated_int8, bfloat };
constexpr int64_t kGroupUnit = 32, kMaxGroupSize = 256, kScaleBytes = kPanel * sizeof(float);

constexpr bool is_integer(Encoding encoding) {
  return encoding == Encoding::int8 || encoding == Encoding::int4 ||
         encoding == Encoding::rotated_int8;
}

constexpr int64_t packed_group_size(const Tensor& weight, Encoding encoding) {
  return (weight.shape[weight.rank - 1] - kScaleBytes) / kPanel *
         (encoding == Encoding::int4 ? 2 : 1);
}

// Checks a packed matrix of `panels` panels for inputs of this depth. See Linear for `order`.
void check_packed(const char* name, const Tensor& weight, Encoding encoding, const Tensor& order,
                  int64_t panels, int64_t depth);

// out = scale * table[ids], or out += that.
struct Embed {
  Tensor out;    // [tokens, width]
  Tensor table;  // [rows, width], or packed with no order
  Tensor ids;    // [tokens] int32
  float scale;
  bool accumulate;
  Encoding encoding;

  void check() const;
};

// out = x, or out += x. Either may have gaps between its parts.
struct Copy {
  Tensor out;  // [tokens, parts, width]
  Tensor x;    // like out
  bool accumulate;

  void check() const;
};

// RMSNorm, or LayerNorm if `center`. With a residual: residual += branch_scale * x, in place, and
// the rounded sum is what gets normalised.
struct Norm {
  Tensor out;       // [tokens, width]; may be x
  Tensor x;         // [tokens, width]
  Tensor residual;  // [tokens, width], optional
  Tensor weight;    // [width], float32 or the dtype of x
  Tensor bias;      // like weight, optional
  float eps;
  bool center;
  float branch_scale;

  void check() const;
};

// out = activation(x), or if `gated`, activation(x[:, :width]) * x[:, width:].
struct Activate {
  Tensor out;  // [tokens, width]
  Tensor x;    // [tokens, width], or [tokens, 2 * width]
  Activation activation;
  bool gated;

  void check() const;
};

// out = x * activation(gate). With a weight, each group also goes through an RMSNorm: before the
// gate, or after it if `gate_first`.
struct Gate {
  Tensor out;     // like x
  Tensor x;       // [tokens, groups, size]; float32 on a CPU
  Tensor gate;    // like x
  Tensor weight;  // [groups, size] float32, optional
  Activation activation;
  float eps;
  bool gate_first;

  void check() const;
};

// out = activation(x @ weight.T + bias). If `gated`, gate and up panels alternate, and
// out = activation(gate) * up.
struct Linear {
  Tensor out;     // [tokens, N] float32
  Tensor x;       // [tokens, K] float32
  Tensor weight;  // packed
  Tensor bias;    // [panels * kPanel] float32 in the panels' order, optional
  Activation activation;
  bool gated;
  Encoding encoding = Encoding::plain;
  // [groups * group size] int32, optional, for integer weights: the column of x that each of their
  // inputs takes. One that is out of range takes zero.
  Tensor order = {};

  void check() const;
};

}  // namespace octavo
