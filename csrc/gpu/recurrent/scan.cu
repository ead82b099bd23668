// The gated delta rule, Kimi's delta attention (KDA) and Mamba-2's scan.
//
// A block has 32 columns of one head's state for one sequence, in registers from its first token to
// its last. Eight lanes share two columns, and take every eighth row. So a sum over the key is
// three shuffles, a warp moves whole 32-byte sectors, and 32 heads of 128 give an H100 a block for
// each processor even with one prompt. Keys of over 128 take sixteen lanes, and a block half the
// columns.
//
// - A sequence of one token is a stream of the state: no shared memory and no barrier.
// - A longer one goes in chunks. Each eight lanes prepare one token of a chunk in shared memory, so
//   that its norms and gates are computed once, and then all take the chunk's tokens in turn.
//
// Each block chooses for itself, so one launch serves any mix of sequences. Everything is float32,
// and fused where the source says, so that a token has the same bits in both.
#include "core/recurrent_ops.h"
#include "gpu/device/kernel.h"
#include "gpu/layers/activation.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 128, kRows = 16, kColumns = 2;
using Columns = Floats<kColumns>;

// Left to itself, CUDA's compiler spills to fit one more block. HIP counts waves here, not blocks.
template <Scan::Rule kRule>
constexpr int kResidentBlocks = OCTAVO_PTX ? (kRule == Scan::kda ? 3 : 4) : 1;

// A token, as a lane needs it. Its size puts eight of them in different banks of shared memory.
template <Scan::Rule kRule>
struct Token {
  Floats<kRows> key, query;
  Floats<kRule == Scan::kda ? kRows : 1> decay;
  float rate;
  int32_t target;
};

// A thread's part of the state. Whatever lies beyond the head's edges is zero.
template <class T, Scan::Rule kRule, int kKeyLanes>
class Tile {
  static constexpr bool kDelta = kRule != Scan::mamba2;

 public:
  OCTAVO_DEVICE Tile(const Scan& op, int head, int column, int source)
      : op_(op), head_(head), column_(column), skip_(kDelta ? 0 : *at<float>(op.skip, head)) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) state_[i] = {};
    for_each_row(source, [&](int i, const float* row) { state_[i] = load<kColumns>(row); });
  }

  OCTAVO_DEVICE Token<kRule> prepare(int row) const {
    Token<kRule> token;
    const int key_size = op_.key.shape[2], key_head = op_.key_head(head_);
    const T *key = at<T>(op_.key, row, key_head), *query = at<T>(op_.query, row, key_head);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int k = i * kKeyLanes + key_lane();
      token.key[i] = widen(k < key_size ? key[k] : T{});
      token.query[i] = widen(k < key_size ? query[k] : T{});
    }
    const T* dt = at<T>(op_.dt, row, head_);
    const float *bias = at<float>(op_.dt_bias, head_), a = expf(*at<float>(op_.a_log, head_));
    if constexpr (kRule == Scan::kda) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int k = lesser(i * kKeyLanes + key_lane(), key_size - 1);
        token.decay[i] = widen(dt[k]) + bias[k];
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float x = token.decay[i];
        token.decay[i] = expf(op_.lower_bound ? op_.lower_bound * sigmoid(a * x) : -a * step_of(x));
      }
    } else {
      token.rate = step_of(widen(*dt) + *bias);
      token.decay[0] = expf(-token.rate * a);
    }
    if constexpr (kDelta) token.rate = sigmoid(widen(*at<T>(op_.beta, row, head_)));
    token.target = *at<int32_t>(op_.targets, row);
    if constexpr (kDelta) {
      scale_to_length(token.key, 1);
      scale_to_length(token.query, rsqrtf(key_size));
    }
    return token;
  }

  OCTAVO_DEVICE Columns values(int row, int column) const {
    if (column >= op_.value.shape[2]) return {};
    const T* value = at<T>(op_.value, row, head_) + column;
    return {widen(value[0]), widen(value[1])};
  }

  OCTAVO_DEVICE void advance(int row, const Token<kRule>& token, const Columns& value) {
    Columns out;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      float change = value[c];
      if constexpr (kRule == Scan::kda) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) state_[i][c] *= token.decay[i];
      }
      const float decay = kRule == Scan::kda ? 1 : token.decay[0];
      if constexpr (kDelta) change = fmaf(-decay, product(token.key, c), change);
      change *= token.rate;
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        state_[i][c] = fmaf(token.key[i], change, decay * state_[i][c]);
      out[c] = product(token.query, c);
      if constexpr (!kDelta) out[c] = fmaf(skip_, value[c], out[c]);
    }
    if (key_lane() == 0 && column_ < op_.out.shape[2]) {
      store(at<T>(op_.out, row, head_) + column_, out);
    }
    for_each_row(token.target, [&](int i, float* target) { store(target, state_[i]); });
  }

 private:
  static OCTAVO_DEVICE int key_lane() { return threadIdx.x % kKeyLanes; }
  static OCTAVO_DEVICE float sum_over_key(float x) { return warp_reduce(x, Sum{}, kKeyLanes); }

  OCTAVO_DEVICE float step_of(float dt) const {
    return lesser(greater(dt > 20 ? dt : log1pf(expf(dt)), op_.dt_min), op_.dt_max);
  }

  static OCTAVO_DEVICE void scale_to_length(Floats<kRows>& x, float length) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) squares = fmaf(x[i], x[i], squares);
    const float scale = length * rsqrtf(sum_over_key(squares) + kL2NormEps);
#pragma unroll
    for (int i = 0; i < kRows; ++i) x[i] *= scale;
  }

  OCTAVO_DEVICE float product(const Floats<kRows>& x, int c) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) sum = fmaf(x[i], state_[i][c], sum);
    return sum_over_key(sum);
  }

  // Calls body(i, address) for this thread's rows of a slot, if there is such a slot.
  template <class Body>
  OCTAVO_DEVICE void for_each_row(int slot, Body body) const {
    const int height = op_.states.shape[2], width = op_.states.shape[3];
    if (!in_range(slot, op_.states.shape[0]) || column_ >= width) return;
    float* first = at<float>(op_.states, slot, head_) + key_lane() * width + column_;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i * kKeyLanes + key_lane() < height) body(i, first + i * kKeyLanes * width);
    }
  }

  const Scan& op_;
  const int head_, column_;
  const float skip_;
  Columns state_[kRows];
};

template <class T, Scan::Rule kRule, int kKeyLanes>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kRule>) scan_kernel(const Scan op) {
  constexpr int kChunk = kThreads / kKeyLanes;
  __shared__ Token<kRule> tokens[kChunk][kKeyLanes];
  __shared__ Columns values[kChunk][kChunk];
  const int sequence = blockIdx.z, head = blockIdx.y;
  const int group = threadIdx.x / kKeyLanes, lane = threadIdx.x % kKeyLanes;
  const int begin = *at<int32_t>(op.query_starts, sequence);
  const int end = lesser<int64_t>(*at<int32_t>(op.query_starts, sequence + 1), op.out.shape[0]);
  if (begin < 0 || begin >= end) return;
  const int first_column = blockIdx.x * kChunk * kColumns, column = first_column + group * kColumns;
  Tile<T, kRule, kKeyLanes> tile(op, head, column, *at<int32_t>(op.sources, sequence));
  if (end - begin == 1) return tile.advance(begin, tile.prepare(begin), tile.values(begin, column));

  for (int first = begin; first < end; first += kChunk) {
    const int count = lesser(end - first, kChunk), own = first + lesser(group, count - 1);
    for (int pair = lane; pair < kChunk; pair += kKeyLanes) {
      values[group][pair] = tile.values(own, first_column + pair * kColumns);
    }
    tokens[group][lane] = tile.prepare(own);
    __syncthreads();
    for (int t = 0; t < count; ++t) tile.advance(first + t, tokens[t][lane], values[t][group]);
    __syncthreads();
  }
}

void launch_scan(const Scan& op, const Stream& stream) {
  require(reinterpret_cast<uintptr_t>(op.states.data) % sizeof(Columns) == 0,
          "states must start at a multiple of 8 bytes");
  const auto launch_with = [&](auto type, auto lanes) {
    using T = decltype(type);
    constexpr int kLanes = decltype(lanes)::value;
    const int64_t strips = ceil_div(op.value.shape[2], kThreads / kLanes * kColumns);
    auto kernel = scan_kernel<T, Scan::mamba2, kLanes>;
    if (op.rule() == Scan::delta) kernel = scan_kernel<T, Scan::delta, kLanes>;
    if (op.rule() == Scan::kda) kernel = scan_kernel<T, Scan::kda, kLanes>;
    launch(kernel, {{strips, op.value.shape[1], op.sources.shape[0]}, kThreads}, stream, op);
  };
  static_assert(kMaxKeySize <= 16 * kRows);
  with_float_type(op.value.dtype, [&](auto type) {
    op.key.shape[2] <= 8 * kRows ? launch_with(type, Constant<8>{})
                                 : launch_with(type, Constant<16>{});
  });
}

const Registration kScan(launch_scan);

}  // namespace
}  // namespace octavo::gpu
