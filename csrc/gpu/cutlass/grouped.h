// The grouped GEMM of a GroupTable. One persistent kernel goes through the tiles of every group,
// and points its TMA descriptors at each group's matrices as it comes to them. K is never split.
#pragma once

#include "gpu/cutlass/collectives.h"
#include "gpu/cutlass/hopper.h"
// clang-format off
#include <cutlass/gemm/group_array_problem_shape.hpp>
// clang-format on

namespace octavo::gpu {

template <class Element>
class GroupedGemm : Hopper {
  static constexpr bool kFp8 = std::is_same_v<Element, Fp8>;
  static constexpr int kAlignment = 16 / sizeof(Element);
  using Output = std::conditional_t<kFp8, cutlass::bfloat16_t, Element>;

  // Block scales need a second set of accumulators, so their tile is half as wide. Pairs of blocks
  // share their tokens and not their weights, or each group would be padded to 256 tokens.
  using Tile = std::conditional_t<kFp8, Extent<128, 128, 128>, Extent<128, 256, 64>>;
  using Cluster = Extent<1, 2, 1>;
  using Schedule =
      std::conditional_t<kFp8,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8Blockwise,
                         cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Sm90, TensorOp, Tile, Cluster, AnyTile, float, float, void, RowMajor*, 8, Output, RowMajor*,
      8, cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative,
      Unchanged<Output, float>>::CollectiveOp;

  using Blocks =
      cutlass::detail::Sm90BlockwiseScaleConfig<1, kScaleBlock, kScaleBlock, cute::GMMA::Major::K,
                                                cute::GMMA::Major::K>;
  template <class Layout, class Scales>
  using Operand = std::conditional_t<kFp8, cute::tuple<Layout*, Scales*>, Layout*>;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      Sm90, TensorOp, Element, Operand<RowMajor, decltype(Blocks::deduce_layoutSFA())>, kAlignment,
      Element, Operand<ColumnMajor, decltype(Blocks::deduce_layoutSFB())>, kAlignment, float, Tile,
      Cluster, StagesBeside<Epilogue>, Schedule>::CollectiveOp;

  using Shape = cute::Shape<int, int, int>;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Shape>,
                                                      MainLoop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  // Gives CUTLASS one of the table's arrays, whose entries it has types of its own for.
  template <class Theirs, class Ours>
  static void point(Theirs*& target, GroupTable::ByGroup<Ours>& array) {
    static_assert(sizeof(Theirs) == sizeof(Ours) && alignof(Theirs) == alignof(Ours));
    target = static_cast<Theirs*>(static_cast<void*>(array));
  }

  static void launch(const GroupedProducts& work, const Stream& stream) {
    GroupTable& table = *work.table;  // Only for its addresses.
    typename Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGrouped};
    arguments.problem_shape.num_groups = work.groups;
    point(arguments.problem_shape.problem_shapes, table.shapes);
    auto& loop = arguments.mainloop;
    point(loop.ptr_A, table.x), point(loop.dA, table.x_pitches);
    point(loop.ptr_B, table.weights), point(loop.dB, table.weight_pitches);
    if constexpr (kFp8) {  // The kernel works their layouts out from each group's shape.
      point(loop.ptr_SFA, table.x_scales), point(loop.ptr_SFB, table.weight_scales);
    }
    auto& epilogue = arguments.epilogue;
    point(epilogue.ptr_D, table.out), point(epilogue.dD, table.out_pitches);
    epilogue.dC = epilogue.dD;
    run<Gemm>(arguments, work.workspace, stream);
  }

 public:
  static bool enlist(DType dtype) {
    return Collectives<GroupedProducts>::enlist(dtype, kFp8, launch);
  }
};

}  // namespace octavo::gpu
