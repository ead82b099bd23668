// The causal depthwise convolution.
//
// Threads split channels, so the work is even in any mix of sequences, and no thread writes a part
// of a state that another reads. A token takes the inputs before it from x, or from its sequence's
// state, which holds those very floats. So it does not matter where a step begins.
#include "cpu/kernels/sequences.h"
#include "cpu/simd/math.h"
#include "cpu/simd/tile.h"

namespace octavo::cpu {
namespace {

// One token's inputs. Either pointer may be null: for zeros, and for no gate.
struct Inputs {
  const float *values, *gates;

  Inputs() = default;
  Inputs(const CausalConv& op, const Sequence& sequence, int64_t row) : values(), gates() {
    if (const int64_t before = sequence.rows.begin - row; before <= 0) {
      values = op.x.at<float>(row);
      if (op.input_gate) gates = op.input_gate.at<float>(row);
    } else if (sequence.source >= 0) {
      values = op.states.at<float>(sequence.source, op.states.shape[1] - before);
    }
  }

  OCTAVO_INLINE Vec operator()(int64_t channel, int64_t left) const {
    if (!values) return Vec{};
    const Vec x = load(values + channel, left);
    return gates ? x * load(gates + channel, left) : x;
  }
};

// Oldest first, so that in place each row is read before it is overwritten.
void save_state(const CausalConv& op, const Sequence& sequence, int64_t row, int64_t target,
                Range channels) {
  const int64_t remembered = op.states.shape[1];
  for (int64_t n = 0; n < remembered; ++n) {
    const Inputs inputs(op, sequence, row + 1 - remembered + n);
    for (int64_t i = channels.begin; i < channels.end; i += kLanes) {
      store(op.states.at<float>(target, n, i), inputs(i, channels.end - i), channels.end - i);
    }
  }
}

template <int Taps>
void convolve(const CausalConv& op, const Sequence& sequence, int64_t row, Range channels) {
  Inputs inputs[Taps];
  for (int tap = 0; tap < Taps; ++tap) {
    inputs[tap] = {op, sequence, row - (Taps - 1 - tap) * op.dilation};
  }
  const int64_t target = *op.targets.at<int32_t>(row), width = op.x.shape[1];
  const float *weight = op.weight.at<float>(), *bias = op.bias ? op.bias.at<float>() : nullptr;
  const float* gate = op.output_gate ? op.output_gate.at<float>(row) : nullptr;
  float* out = op.out.at<float>(row);
  // Without dilation, the next state is just what the taps read.
  float* state = target < 0 || op.dilation > 1 ? nullptr : op.states.at<float>(target);
  const Activation activation = op.activation;

  const auto at = [&](int64_t i, int64_t left) OCTAVO_INLINE {
    Vec sum = bias ? load(bias + i, left) : Vec{};
    unroll<Taps>([&](int tap) OCTAVO_INLINE {
      const Vec x = inputs[tap](i, left);
      sum = fma(load(weight + tap * width + i, left), x, sum);
      // In place, this overwrites a row that an earlier tap has read.
      if (tap && state) store(state + (tap - 1) * width + i, x, left);
    });
    const Vec y = activate(activation, sum);
    store(out + i, gate ? y * load(gate + i, left) : y, left);
  };
  int64_t i = channels.begin;
  for (; i + kLanes <= channels.end; i += kLanes) at(i, kLanes);
  if (i < channels.end) at(i, channels.end - i);
  if (target >= 0 && !state) save_state(op, sequence, row, target, channels);
}

}  // namespace

template <>
void kernel<kLevel>(const CausalConv& op, Thread& thread) {
  const Range panels = thread.share(ceil_div(op.x.shape[1], kPanel));
  const Range channels{panels.begin * kPanel, std::min(panels.end * kPanel, op.x.shape[1])};
  with_constant<kMaxTaps - 1>(op.weight.shape[0] - 1, [&](auto earlier_taps) {
    for (const Sequence& sequence : sequences_of(op, thread)) {
      for (int64_t row = sequence.rows.begin; row < sequence.rows.end; ++row) {
        convolve<earlier_taps + 1>(op, sequence, row, channels);
      }
    }
  });
}

}  // namespace octavo::cpu
