// Stands in for CUTLASS's sm_90a collectives, as scaled_matmul.cpp does: plain loops that do what
// collectives.h says, from the same table, and that refuse what TMA would.
#include "gpu/cutlass/collectives.h"

#include <vector>

#include "gpu/device/kernel.h"

namespace octavo::gpu {
namespace {

float widen(int8_t x) { return x; }

template <class T>
std::vector<float> widened(const void* matrix, int64_t pitch, int rows, int depth) {
  emulator::expect((reinterpret_cast<uintptr_t>(matrix) | pitch * sizeof(T)) % 16 == 0,
                   "TMA needs rows that start at multiples of 16 bytes");
  std::vector<float> values;
  for (int row = 0; row < rows; ++row) {
    for (int k = 0; k < depth; ++k) {
      values.push_back(widen(static_cast<const T*>(matrix)[row * pitch + k]));
    }
  }
  return values;
}

// The sum of a[k] * b[k], with the factor scale(block) for each kScaleBlock of them.
template <class Scale>
double dot(const float* a, const float* b, int depth, Scale scale) {
  double total = 0;
  for (int first = 0; first < depth; first += kScaleBlock) {
    double sum = 0;
    for (int k = first; k < lesser(first + kScaleBlock, depth); ++k) sum += double{a[k]} * b[k];
    total += sum * scale(first / kScaleBlock);
  }
  return total;
}

// As the emulator's mma adds 16-bit products: 16 at a time, in float32.
float dot_in_order(const float* a, const float* b, int depth) {
  float total = 0;
  for (int first = 0; first < depth; first += 16) {
    float sum = 0;
    for (int k = first; k < lesser(first + 16, depth); ++k) sum += a[k] * b[k];
    total += sum;
  }
  return total;
}

template <class T, class Output>
void grouped(const GroupedProducts& work, const Stream& stream) {
  emulator::expect(work.workspace.shape[0] >= 4 * 128 * stream.gpu.processors,
                   "each processor needs four TMA descriptors");
  const GroupTable& table = *work.table;
  for (int g = 0; g < work.groups; ++g) {
    const int m = table.shapes[g][0], n = table.shapes[g][1], k = table.shapes[g][2];
    if (m == 0) continue;
    const auto x = widened<T>(table.x[g], table.x_pitches[g], m, k);
    const auto weights = widened<T>(table.weights[g], table.weight_pitches[g], n, k);
    widened<Output>(table.out[g], table.out_pitches[g], 0, 0);
    for (int i = 0; i < m * n; ++i) {
      const int token = i / n, row = i % n, blocks = k / kScaleBlock;
      const auto scale = [&](int block) {
        return table.x_scales[g][token * blocks + block] *
               table.weight_scales[g][row / kScaleBlock * blocks + block];
      };
      const float *a = &x[token * k], *b = &weights[row * k];
      const double sum = sizeof(T) > 1 ? dot_in_order(a, b, k) : dot(a, b, k, scale);
      static_cast<Output*>(table.out[g])[token * table.out_pitches[g] + row] = narrow<Output>(sum);
    }
  }
}

template <class T, class Partial>
void partial(const PartialProducts& work, const Stream&) {
  const SplitMatmul& op = work.op;
  const int parts = op.partials.shape[0], m = op.x.shape[0], n = op.weight.shape[0];
  const int depth = op.x.shape[1] / parts;
  for (int part = 0; part < parts; ++part) {
    const auto x = widened<T>(at<T>(op.x, 0, part * depth), m > 1 ? op.x.stride[0] : 0, m, depth);
    const auto weight =
        widened<T>(at<T>(op.weight, 0, part * depth), op.weight.stride[0], n, depth);
    for (int i = 0; i < m * n; ++i) {
      const int token = i / n, row = i % n, first = part * depth / kScaleBlock;
      *at<Partial>(op.partials, part, token, row) =
          dot(&x[token * depth], &weight[row * depth], depth, [&](int block) {
            if (!op.has_block_scales()) return 1.f;
            return *at<float>(op.x_scales, token, first + block) *
                   *at<float>(op.weight_scales, row / kScaleBlock, first + block);
          });
    }
  }
}

[[maybe_unused]] const bool kEnlisted[] = {
    Collectives<GroupedProducts>::enlist(DType::f16, false, grouped<Half, Half>),
    Collectives<GroupedProducts>::enlist(DType::bf16, false, grouped<BFloat, BFloat>),
    Collectives<GroupedProducts>::enlist(DType::e4m3, true, grouped<E4M3, BFloat>),
    Collectives<PartialProducts>::enlist(DType::i8, false, partial<int8_t, int32_t>),
    Collectives<PartialProducts>::enlist(DType::e4m3, false, partial<E4M3, float>),
    Collectives<PartialProducts>::enlist(DType::e4m3, true, partial<E4M3, float>),
};

}  // namespace
}  // namespace octavo::gpu
