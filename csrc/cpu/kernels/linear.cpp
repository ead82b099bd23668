// out = activation(x @ weight.T + bias), on weights that stay at their stored width.
//
// Weights are packed in panels of 16 outputs (core/layer_ops.h). Threads split rows and panels,
// never K. A task is one block of rows by one panel of outputs, which takes two panels of gated
// weights, and the level's product (products/) does the arithmetic.
#include "cpu/products/blocked.h"

namespace octavo::cpu {
namespace {

// The blocks of op.x, prepared for the product. A thread prepares the one that it works on for
// itself, unless so many threads would repeat that work that sharing it is worth a barrier.
class Blocks {
 public:
  Blocks(const Linear& op, const Product& product, Thread& thread)
      : op_(op),
        product_(product),
        tokens_(thread.tokens(op.x.shape[0])),
        count_(ceil_div(tokens_, kBlockRows)),
        bytes_(product.block_bytes(op, std::min(tokens_, kBlockRows))) {
    constexpr int64_t kLeastThreadsToABlock = 4;
    if (tokens_ < kComputeRows || thread.count() < kLeastThreadsToABlock * count_) return;
    shared_ = thread.shared_buffer(count_ * bytes_);
    const Range own = thread.share(tokens_);
    for (int64_t b = 0; b < count_; ++b) prepare(b, shared_ + b * bytes_, own);
    thread.barrier();
  }

  int64_t count() const { return count_; }
  Range rows(int64_t b) const { return split(tokens_, count_, b); }

  Block get(int64_t b) {
    if (shared_) return {shared_ + b * bytes_, rows(b).size()};
    char* data = scratch<char>(bytes_);
    if (std::exchange(held_, b) != b) prepare(b, data, rows(b));
    return {data, rows(b).size()};
  }

 private:
  // Prepares those of these tokens that lie in block b.
  void prepare(int64_t b, char* data, Range tokens) const {
    const Range all = rows(b);
    prepare_block(product_, op_, {data, all.size()}, all, intersect(all, tokens),
                  [&](int64_t row) { return op_.x.at<float>(row); });
  }

  const Linear& op_;
  const Product& product_;
  const int64_t tokens_, count_, bytes_;
  char* shared_ = nullptr;
  int64_t held_ = -1;
};

}  // namespace

template <>
void kernel<kLevel>(const Linear& op, Thread& thread) {
  const Product product = thread.level->product(op);
  Blocks blocks(op, product, thread);
  const int64_t span = op.gated ? 2 : 1, columns = op.weight.shape[0] / span;
  const int64_t grain = thread.tokens(op.x.shape[0]) < kComputeRows ? columns : kGroupPanels / span;
  // Tasks are in order of NUMA node, block and column, so a thread reads its own node's weights.
  thread.balance(blocks.count() * columns, grain, [&](Range tasks, bool more) {
    for (int64_t task = tasks.begin; task < tasks.end;) {
      const Range local = thread.nodes().part_with(task / blocks.count(), columns);
      const int64_t index = task - local.begin * blocks.count(), b = index / local.size();
      const int64_t first = local.begin + index % local.size();
      const int64_t end = std::min(local.end, first + tasks.end - task);
      product.multiply(op, blocks.get(b), blocks.rows(b).begin,
                       {{first * span, end * span}, more && end < local.end});
      task += end - first;
    }
  });
}

}  // namespace octavo::cpu
