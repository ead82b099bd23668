// Copies pages within a GPU, or swaps them to and from pinned host memory. A block moves one plane
// of one page. The kernel reaches the host directly, so any number of scattered pages take one
// launch, and their numbers can stay on the device.
#include "core/attention_ops.h"
#include "gpu/device/kernel.h"

namespace octavo::gpu {
namespace {

constexpr int kMaxThreads = 256;

__global__ void __launch_bounds__(kMaxThreads)
    copy_pages_kernel(const CopyPages op, int64_t packs) {
  const int32_t* pair = at<int32_t>(op.pairs, blockIdx.x);
  if (!in_range(pair[0], op.source.shape[1]) || !in_range(pair[1], op.target.shape[1])) return;
  const auto page = [](const Tensor& cache, int64_t index) {
    const int64_t offset = blockIdx.y * cache.stride[0] + index * cache.stride[1];
    return reinterpret_cast<Bytes16*>(at<char>(cache) + offset * size_of(cache.dtype));
  };
  const Bytes16* source = page(op.source, pair[0]);
  Bytes16* target = page(op.target, pair[1]);
  for (int64_t i = threadIdx.x; i < packs; i += blockDim.x) target[i] = source[i];
}

void launch_copy_pages(const CopyPages& op, const Stream& stream) {
  const int64_t bytes = op.target.shape[2] * size_of(op.target.dtype);
  require(bytes % 16 == 0 && rows_aligned(op.target) && rows_aligned(op.source),
          "on a GPU, pages must start and end at multiples of 16 bytes");
  if (op.pairs.shape[0] == 0) return;
  const Launch shape{{op.pairs.shape[0], op.target.shape[0]}, threads_for(bytes / 16, kMaxThreads)};
  const CopyPages reachable{mapped(op.target), mapped(op.source), mapped(op.pairs)};
  launch(copy_pages_kernel, shape, stream, reachable, bytes / 16);
}

const Registration kCopyPages(launch_copy_pages);

}  // namespace
}  // namespace octavo::gpu
