// What Octavo's own kernels know of the products that CUTLASS's sm_90a collectives do for them.
// Plain C++: a build has those that its architectures allow, and the emulator has stand-ins.
#pragma once

#include <map>
#include <utility>

#include "core/check.h"
#include "core/split_matmul.h"
#include "gpu/backend.h"

namespace octavo::gpu {

// The problems of a grouped GEMM, in the GPU's memory: out[g] = x[g] @ weights[g].T. A kernel
// writes them, so the host never learns their sizes.
struct GroupTable {
  static constexpr int kMostGroups = 1024;
  template <class T>
  using ByGroup = T[kMostGroups];

  ByGroup<int32_t[3]> shapes;  // M, N and K. M may be 0.
  ByGroup<const void*> x, weights;
  ByGroup<void*> out;
  ByGroup<int64_t> x_pitches, weight_pitches, out_pitches;  // From row to row, in elements.
  // For FP8: [M, K / kScaleBlock] and [N / kScaleBlock, K / kScaleBlock], both contiguous.
  ByGroup<const float*> x_scales, weight_scales;
};

// The outputs of 16-bit operands have their type, and those of FP8 are bfloat16.
struct GroupedProducts {
  GroupTable* table;
  int groups;
  Tensor workspace;
};

// Fills op.partials. Block scales are applied, and no other scale or bias.
struct PartialProducts {
  const SplitMatmul& op;
};

// The kernels for one kind of work, by their operands' type and whether those have block scales.
template <class Work>
class Collectives {
 public:
  using Launcher = void (*)(const Work&, const Stream&);

  // Returns true, so that a file can call it to initialise a constant.
  static bool enlist(DType dtype, bool block_scales, Launcher launcher) {
    return all().emplace(std::pair(dtype, block_scales), launcher).second;
  }

  static Launcher find(DType dtype, bool block_scales, const Stream& stream) {
    const auto found = all().find({dtype, block_scales});
    require(found != all().end() && stream.gpu.capability == 90,
            "this kernel needs a Hopper GPU, and a build for sm_90a");
    return found->second;
  }

 private:
  static std::map<std::pair<DType, bool>, Launcher>& all() {
    static std::map<std::pair<DType, bool>, Launcher> launchers;
    return launchers;
  }
};

}  // namespace octavo::gpu
