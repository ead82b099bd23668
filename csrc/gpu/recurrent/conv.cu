// The causal depthwise convolution.
//
// A thread has a pack of channels for a run of rows, with its weights and its window of inputs in
// registers. In decoding a run is one row.
//
// A sequence's last token may overwrite the state that its first few read. So the thread that has a
// sequence's first token takes those few as well, wherever its run ends, and then writes that
// state.
//
// A dilated window is too long for registers. There a thread has one row, and reads what its taps
// reach. The states of the sequences' last tokens wait for a second launch.
#include "core/recurrent_ops.h"
#include "gpu/device/kernel.h"
#include "gpu/layers/activation.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 128, kRunRows = 8;

// The last sequence that starts at or before this row.
OCTAVO_DEVICE int sequence_at(const CausalConv& op, int row) {
  const int32_t* starts = at<int32_t>(op.query_starts);
  int low = 0, high = op.sources.shape[0];
  if (row < high && starts[row] <= row && row < starts[row + 1]) return row;  // As in decoding.
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (starts[middle] <= row) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class T, int N>
OCTAVO_DEVICE Floats<N> gated(Floats<N> x, const Tensor& gates, int row, int channel) {
  if (!gates) return x;
  const Floats<N> gate = load<N>(at<T>(gates, row) + channel);
#pragma unroll
  for (int c = 0; c < N; ++c) x[c] *= gate[c];
  return x;
}

template <int N>
OCTAVO_DEVICE void add_product(Floats<N>& sum, const Floats<N>& a, const Floats<N>& b) {
#pragma unroll
  for (int c = 0; c < N; ++c) sum[c] += a[c] * b[c];
}

template <class T, int N>
OCTAVO_DEVICE Floats<N> input(const CausalConv& op, int row, int channel) {
  return gated<T>(load<N>(at<T>(op.x, row) + channel), op.input_gate, row, channel);
}

// Likewise for a row that may lie before its sequence, which begins at `begin` from slot `source`.
template <class T, int N>
OCTAVO_DEVICE Floats<N> input(const CausalConv& op, int row, int channel, int begin, int source) {
  if (row >= begin) return input<T, N>(op, row, channel);
  if (!in_range(source, op.states.shape[0])) return {};
  return load<N>(at<float>(op.states, source, op.states.shape[1] - (begin - row)) + channel);
}

template <class T, int N>
OCTAVO_DEVICE void write_output(const CausalConv& op, int row, int channel, Floats<N> sum) {
#pragma unroll
  for (int c = 0; c < N; ++c) sum[c] = activate(op.activation, sum[c]);
  store(at<T>(op.out, row) + channel, gated<T>(sum, op.output_gate, row, channel));
}

// The inputs before a token, newest first, so that their places do not depend on the taps.
template <class T, int N>
class Window {
 public:
  OCTAVO_DEVICE Window(const CausalConv& op, int channel)
      : op_(op), channel_(channel), length_(op.states.shape[1]) {
    bias_ = op.bias ? load<N>(at<float>(op.bias) + channel) : Floats<N>{};
#pragma unroll
    for (int age = 0; age < kMaxTaps; ++age) {
      if (age <= length_) weights_[age] = load<N>(at<float>(op.weight, length_ - age) + channel);
    }
  }

  // Moves to just before `row`, in a sequence that begins at row `begin` from slot `source`.
  OCTAVO_DEVICE void seek(int row, int begin, int source) {
    for_each_input(
        [&](int i) { inputs_[i] = input<T, N>(op_, row - 1 - i, channel_, begin, source); });
  }

  OCTAVO_DEVICE void convolve(int row) {
    const Floats<N> x = input<T, N>(op_, row, channel_);
    Floats<N> y = bias_;
    for_each_input([&](int i) { add_product(y, weights_[i + 1], inputs_[i]); });
    add_product(y, weights_[0], x);
    write_output<T>(op_, row, channel_, y);
#pragma unroll
    for (int i = kMaxTaps - 2; i > 0; --i) inputs_[i] = inputs_[i - 1];
    inputs_[0] = x;
  }

  // Writes the window to the target of `row`, which it must have just passed.
  OCTAVO_DEVICE void save(int row) const {
    const int target = *at<int32_t>(op_.targets, row);
    if (!in_range(target, op_.states.shape[0])) return;
    for_each_input([&](int i) { store(state(target, length_ - 1 - i), inputs_[i]); });
  }

 private:
  template <class Body>
  OCTAVO_DEVICE void for_each_input(Body body) const {
#pragma unroll
    for (int i = 0; i < kMaxTaps - 1; ++i) {
      if (i < length_) body(i);
    }
  }

  OCTAVO_DEVICE float* state(int slot, int row) const {
    return at<float>(op_.states, slot, row) + channel_;
  }

  const CausalConv& op_;
  const int channel_, length_;
  Floats<N> bias_, weights_[kMaxTaps] = {}, inputs_[kMaxTaps - 1] = {};
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads) conv_kernel(const CausalConv op, int run_rows) {
  const int channel = (blockIdx.y * blockDim.x + threadIdx.x) * N, tokens = op.x.shape[0];
  if (channel >= op.x.shape[1]) return;
  const int run_begin = blockIdx.x * run_rows, run_end = lesser(run_begin + run_rows, tokens);
  const int32_t* starts = at<int32_t>(op.query_starts);
  Window<T, N> window(op, channel);
  for (int s = sequence_at(op, run_begin); s < op.sources.shape[0] && starts[s] < run_end; ++s) {
    const int begin = starts[s], end = lesser(starts[s + 1], tokens);
    const int source = *at<int32_t>(op.sources, s), after_few = begin + op.states.shape[1];
    const bool has_first = begin >= run_begin;
    const int from = has_first ? begin : greater(run_begin, after_few);
    const int to = lesser(has_first ? greater(run_end, after_few) : run_end, end);
    if (begin < 0 || from >= to) continue;
    window.seek(from, begin, source);
    for (int row = from; row < to; ++row) {
      window.convolve(row);
      if (row < end - 1) window.save(row);
    }
    if (!has_first) continue;
    if (to < end) window.seek(end, begin, source);
    window.save(end - 1);
  }
}

// A block has a row; or, for `last_states`, a sequence.
template <class T, int N>
__global__ void __launch_bounds__(kThreads) dilated_kernel(const CausalConv op, bool last_states) {
  const int channel = (blockIdx.y * blockDim.x + threadIdx.x) * N;
  const int s = last_states ? blockIdx.x : sequence_at(op, blockIdx.x);
  if (channel >= op.x.shape[1] || s >= op.sources.shape[0]) return;
  const int32_t* starts = at<int32_t>(op.query_starts, s);
  const int begin = starts[0], end = lesser<int>(starts[1], op.x.shape[0]);
  const int row = last_states ? end - 1 : blockIdx.x, source = *at<int32_t>(op.sources, s);
  if (begin < 0 || row < begin || row >= end) return;
  const int length = op.states.shape[1], target = *at<int32_t>(op.targets, row);
  if (!last_states) {
    Floats<N> sum = op.bias ? load<N>(at<float>(op.bias) + channel) : Floats<N>{};
    for (int tap = 0; tap < op.weight.shape[0]; ++tap) {
      add_product(sum, load<N>(at<float>(op.weight, tap) + channel),
                  input<T, N>(op, row - length + tap * op.dilation, channel, begin, source));
    }
    write_output<T>(op, row, channel, sum);
  }
  if (last_states != (row == end - 1) || !in_range(target, op.states.shape[0])) return;
  for (int i = 0; i < length; ++i) {  // In place, each row is read before it is overwritten.
    store(at<float>(op.states, target, i) + channel,
          input<T, N>(op, row + 1 - length + i, channel, begin, source));
  }
}

void launch_conv(const CausalConv& op, const Stream& stream) {
  const int64_t channels = op.x.shape[1];
  const int run_rows = op.max_queries == 1 ? 1 : kRunRows;
  const auto tensors = {op.out, op.x, op.weight, op.bias, op.input_gate, op.output_gate, op.states};
  with_float_type(op.x.dtype, [&](auto type) {
    with_pack_size(channels, tensors, [&](auto pack) {
      constexpr int N = decltype(pack)::value;
      using T = decltype(type);
      const auto over = [&](int64_t rows) {
        const Grid grid{rows, ceil_div(channels / N, kThreads)};
        return Launch{grid, threads_for(channels / N, kThreads)};
      };
      if (op.dilation == 1) {
        launch(conv_kernel<T, N>, over(ceil_div(op.x.shape[0], run_rows)), stream, op, run_rows);
      } else {
        launch(dilated_kernel<T, N>, over(op.x.shape[0]), stream, op, false);
        launch(dilated_kernel<T, N>, over(op.sources.shape[0]), stream, op, true);
      }
    });
  });
}

const Registration kConv(launch_conv);

}  // namespace
}  // namespace octavo::gpu
