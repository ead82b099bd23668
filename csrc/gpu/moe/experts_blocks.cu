// The experts' grouped GEMM for weights that are GGUF's blocks. See gemm/blocks.h.
//
// With few tokens a tile is two strips, so that every processor has some, and its warps split K.
#include "gpu/gemm/blocks.h"
#include "gpu/moe/work.h"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256;

template <class Sums>
struct Shape {
  static constexpr int kParts = Sums::kTokens <= 16 ? 4 : 1, kPairs = kThreads / kParts / kSlabRuns;
  using Work = ExpertWork<Sums::kTokens, 2 * kPairs>;
  using Totals = typename Work::template Sums<kParts>;
};

template <class Sums>
__global__ void __launch_bounds__(kThreads, 2) block_experts_kernel(const ExpertMatmul op) {
  if constexpr (Sums::kAvailable) {
    using S = Shape<Sums>;
    const typename S::Work work(op);
    if (work.idle()) return;
    auto& totals = *dynamic_shared<typename S::Totals>();
    const int own = threadIdx.x / kSlabRuns % S::kPairs, part = threadIdx.x / kSlabRuns / S::kPairs;
    const int pair = work.first_row / 2 + own;
    Sums sums([&](int slot) { return work.input(slot); });
    const bool exists = 2 * pair < op.slabs.shape[2] * kSlabRows;
    const int end = exists ? ceil_div(op.x.shape[1], kSlabColumns) : 0;
    const RowPair rows(op.codes, op.slabs, op.scales, pair, work.expert);
    add_slabs(sums, rows, op.x, part, end, S::kParts);
    sums.finish([&](int slot, Floats<2> both) { store(&totals[part][slot][2 * own], both); });
    Sums::with_element(op.x.dtype,
                       [&](auto type) { work.template finish<decltype(type), S::kParts>(totals); });
  }
}

}  // namespace

void launch_block_experts(const ExpertMatmul& op, const Stream& stream) {
  with_block_sums(op.x, op.tile_tokens, stream, [&](auto tag) {
    using Sums = typename decltype(tag)::Type;
    using S = Shape<Sums>;
    launch(block_experts_kernel<Sums>, {S::Work::grid(op), kThreads, sizeof(typename S::Totals)},
           stream, op);
  });
}

}  // namespace octavo::gpu
