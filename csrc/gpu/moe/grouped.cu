// The experts on CUTLASS's grouped GEMM, with no host synchronisation.
//
// TMA reads whole matrices, so a first kernel copies each pair's token to the pair's place in the
// sorted order. It also writes the sizes and addresses of every expert's two products. A second
// applies the activation between those, and a third adds up each token's pairs. A block has one
// row, and with FP8 weights it quantises the row as it writes it.
#include "core/grouped_ops.h"
#include "gpu/cutlass/collectives.h"
#include "gpu/moe/work.h"

#if OCTAVO_PTX
namespace octavo::gpu {
namespace {

constexpr int kThreads = 256, kPack = 8;
static_assert(sizeof(GroupTable) <= kGroupTableBytes && kMaxExperts <= GroupTable::kMostGroups);

constexpr GroupTable* table_in(const Tensor& workspace, int index) {
  return static_cast<GroupTable*>(
      static_cast<void*>(at<char>(workspace) + index * kGroupTableBytes));
}

GroupedProducts products_of(const Tensor& workspace, int table, int groups) {
  Tensor descriptors = workspace;
  descriptors.data = table_in(workspace, 2), descriptors.shape[0] -= 2 * kGroupTableBytes;
  return {table_in(workspace, table), groups, descriptors};
}

OCTAVO_DEVICE void* row_address(const Tensor& matrix, int64_t row) {
  return at<char>(matrix) + row * matrix.stride[0] * size_of(matrix.dtype);
}

// Makes `rows` rows of x and of out a group, from `first` on. All three matrices are contiguous.
OCTAVO_DEVICE void describe(GroupTable& table, int group, int first, int rows, const Tensor& out,
                            const Tensor& x, const Tensor& x_scales, const Tensor& weights,
                            const Tensor& weight_scales) {
  int32_t* shape = table.shapes[group];
  shape[0] = rows, shape[1] = out.shape[1], shape[2] = x.shape[1];
  table.out[group] = row_address(out, first), table.out_pitches[group] = out.shape[1];
  table.x[group] = row_address(x, first), table.x_pitches[group] = x.shape[1];
  table.weights[group] = row_address(weights, group),
  table.weight_pitches[group] = weights.shape[2];
  table.x_scales[group] = at<float>(x_scales, first);
  table.weight_scales[group] = at<float>(weight_scales, group);
}

// How many of the sorted pairs have a lower expert. The -1 after the last pair counts as highest.
OCTAVO_DEVICE int pairs_before(const GroupedExperts& op, uint32_t expert) {
  int low = 0;
  for (int high = op.pair_experts.shape[0]; low < high;) {
    const int middle = (low + high) / 2;
    at<uint32_t>(op.pair_experts)[middle] < expert ? low = middle + 1 : high = middle;
  }
  return low;
}

// The expert of a row of the sorted order, or -1.
OCTAVO_DEVICE int expert_of(const GroupedExperts& op, int row) {
  const int expert = in_range(row, op.pairs.shape[0]) ? at<int32_t>(op.pair_experts)[row] : -1;
  return in_range(expert, op.up.shape[0]) ? expert : -1;
}

// Writes this block's row of a layer's inputs, whose packs are pack(column).
template <class T, class Source>
OCTAVO_DEVICE void write_inputs(const Tensor& inputs, const Tensor& scales, Source pack) {
  const int64_t row = blockIdx.x;
  const int width = inputs.shape[1], own = threadIdx.x * kPack;
  for (int column = own; column - own < width; column += blockDim.x * kPack) {  // Whole warps.
    Floats<kPack> y = column < width ? pack(column) : Floats<kPack>{};
    if (!scales) {
      if (column < width) store(at<T>(inputs, row) + column, y);
      continue;
    }
    float most = 1e-30f;
#pragma unroll
    for (int i = 0; i < kPack; ++i) most = fmaxf(most, fabsf(y[i]));
    const float scale = warp_reduce(most, Max{}, kScaleBlock / kPack) / 448, inverse = 1 / scale;
    if (column >= width) continue;
    if (column % kScaleBlock == 0) at<float>(scales, row)[column / kScaleBlock] = scale;
#pragma unroll
    for (int i = 0; i < kPack; ++i) y[i] *= inverse;
    store(at<E4M3>(inputs, row) + column, y);
  }
}

// A pack of a layer's products, with the scales and the bias that CUTLASS left out.
OCTAVO_DEVICE Floats<kPack> completed(const Tensor& products, const Tensor& row_scales,
                                      const Tensor& bias, int64_t row, int expert, int column) {
  Floats<kPack> y = load_any<kPack>(products, row, column);
  if (row_scales) {
    const Floats<kPack> scales = load<kPack>(at<float>(row_scales, expert) + column);
#pragma unroll
    for (int i = 0; i < kPack; ++i) y[i] *= scales[i];
  }
  if (bias) {
    const Floats<kPack> terms = load<kPack>(at<float>(bias, expert) + column);
#pragma unroll
    for (int i = 0; i < kPack; ++i) y[i] += terms[i];
  }
  return y;
}

template <class T>
__global__ void __launch_bounds__(kThreads) gather_pairs_kernel(const GroupedExperts op) {
  const int row = blockIdx.x;
  if (const int64_t e = int64_t{row} * blockDim.x + threadIdx.x; e < op.up.shape[0]) {
    const int first = pairs_before(op, e), rows = pairs_before(op, e + 1) - first;
    describe(*table_in(op.workspace, 0), e, first, rows, op.up_products, op.up_inputs,
             op.up_input_scales, op.up, op.up_scales);
    describe(*table_in(op.workspace, 1), e, first, rows, op.down_products, op.down_inputs,
             op.down_input_scales, op.down, op.down_scales);
  }
  const int pair = expert_of(op, row) < 0 ? -1 : at<int32_t>(op.pairs)[row];
  if (!in_range(pair, op.pairs.shape[0])) return;
  if (threadIdx.x == 0) at<int32_t>(op.places)[pair] = row;
  const int token = pair / static_cast<int>(op.weights.shape[1]);
  write_inputs<T>(op.up_inputs, op.up_input_scales,
                  [&](int column) { return load_clipped<T, kPack>(op.x, token, column); });
}

template <class T>
__global__ void __launch_bounds__(kThreads) activate_pairs_kernel(const GroupedExperts op) {
  const int expert = expert_of(op, blockIdx.x), inner = op.down_inputs.shape[1];
  if (expert < 0) return;
  const auto products = [&](int column) {
    return completed(op.up_products, op.up_row_scales, op.up_bias, blockIdx.x, expert, column);
  };
  const bool alternating = op.gated && op.up.dtype != DType::e4m3;
  write_inputs<T>(op.down_inputs, op.down_input_scales, [&](int column) {
    const Floats<kPack> a = products(alternating ? 2 * column : column);
    const Floats<kPack> b =
        op.gated ? products(alternating ? 2 * column + kPack : inner + column) : a;
    Floats<kPack> y;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const Floats<kPack>& both = i < kPack / 2 ? a : b;
      y[i] = activated(op, alternating ? both[2 * i % kPack] : a[i], false);
      if (op.gated) y[i] *= activated(op, alternating ? both[2 * i % kPack + 1] : b[i], true);
    }
    return y;
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) add_pairs_kernel(const GroupedExperts op) {
  const int token = blockIdx.x, column = (blockIdx.y * kThreads + threadIdx.x) * kPack;
  if (column >= op.out.shape[1]) return;
  Floats<kPack> y = {};
  const auto add = [&](float weight, const Floats<kPack>& term) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) y[i] = fmaf(weight, term[i], y[i]);
  };
  if (op.shared) {
    add(op.shared_gate ? sigmoid(widen(*at<T>(op.shared_gate, token))) : 1,
        load_clipped<T, kPack>(op.shared, token, column));
  }
  const int top_k = op.weights.shape[1];
  for (int pair = token * top_k; pair < (token + 1) * top_k; ++pair) {
    // Nothing wrote the place of a pair that has none. Whatever lies there does not point back.
    const int row = at<int32_t>(op.places)[pair], expert = expert_of(op, row);
    if (expert < 0 || at<int32_t>(op.pairs)[row] != pair) continue;
    add(at<float>(op.weights)[pair],
        completed(op.down_products, op.down_row_scales, op.down_bias, row, expert, column));
  }
  store_clipped<T>(op.out, token, column, y);
}

__global__ void describe_one_kernel(const CutlassMatmul op) {
  if (threadIdx.x > 0) return;
  GroupTable& table = *table_in(op.workspace, 0);
  table.shapes[0][0] = op.x.shape[0], table.shapes[0][1] = op.weight.shape[0];
  table.shapes[0][2] = op.x.shape[1];
  table.out[0] = op.out.data, table.out_pitches[0] = greater(op.out.stride[0], op.out.shape[1]);
  table.x[0] = op.x.data, table.x_pitches[0] = greater(op.x.stride[0], op.x.shape[1]);
  table.weights[0] = op.weight.data, table.weight_pitches[0] = op.weight.stride[0];
}

void require_aligned(std::initializer_list<Tensor> tensors, const Tensor& workspace) {
  for (const Tensor& tensor : tensors) {
    require(rows_aligned(tensor), "every row must start at a multiple of 16 bytes");
  }
  require(reinterpret_cast<uintptr_t>(workspace.data) % 64 == 0,
          "the workspace must start at a multiple of 64 bytes");
}

void launch_grouped_experts(const GroupedExperts& op, const Stream& stream) {
  require_aligned({op.up, op.up_row_scales, op.up_bias, op.up_inputs, op.up_products, op.down,
                   op.down_row_scales, op.down_bias, op.down_inputs, op.down_products},
                  op.workspace);
  const auto multiply = Collectives<GroupedProducts>::find(op.up.dtype, bool(op.up_scales), stream);
  const int64_t pairs = op.pairs.shape[0], experts = op.up.shape[0], packs = op.x.shape[1] / kPack;
  const int threads = threads_for(packs, kThreads);
  if (op.x.shape[0] == 0) return;
  with_16_bit_type(op.x.dtype, [&](auto type) {
    using T = decltype(type);
    launch(gather_pairs_kernel<T>, {{greater(pairs, ceil_div(experts, threads))}, threads}, stream,
           op);
    multiply(products_of(op.workspace, 0, experts), stream);
    launch(activate_pairs_kernel<T>,
           {{pairs}, threads_for(op.down_inputs.shape[1] / kPack, kThreads)}, stream, op);
    multiply(products_of(op.workspace, 1, experts), stream);
    launch(add_pairs_kernel<T>, {{op.x.shape[0], ceil_div(packs, kThreads)}, threads}, stream, op);
  });
}

void launch_cutlass_matmul(const CutlassMatmul& op, const Stream& stream) {
  require_aligned({op.out, op.x, op.weight}, op.workspace);
  require(op.x.shape[0] < 2 || op.x.stride[0] >= op.x.shape[1], "the rows of x must not overlap");
  const auto multiply = Collectives<GroupedProducts>::find(op.x.dtype, false, stream);
  if (op.x.shape[0] == 0) return;
  launch(describe_one_kernel, {{1}, 64}, stream, op);
  multiply(products_of(op.workspace, 0, 1), stream);
}

const Registration kGroupedExperts(launch_grouped_experts), kCutlassMatmul(launch_cutlass_matmul);

}  // namespace
}  // namespace octavo::gpu
#endif
