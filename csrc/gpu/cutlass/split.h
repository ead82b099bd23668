// The partial products of SplitMatmul.
//
// wgmma's first operand has 64 rows whatever the batch, and its second may be narrow. So the weight
// is the first, and the product is the transpose of what is wanted, written column by column. The
// parts of K are the batch of a batched GEMM: each starts so many columns after the last.
#pragma once

#include "gpu/cutlass/collectives.h"
#include "gpu/cutlass/hopper.h"

namespace octavo::gpu {

template <class Element, class Schedule>
class SplitGemm : Hopper {
  static constexpr bool kBlockScales =
      std::is_same_v<Schedule, cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise>;
  using Sum = Accumulator<Element>;
  using Tile = Extent<kSplitTileRows, kSplitTileTokens, kScaleBlock>;
  using Cluster = Extent<1, 1, 1>;

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Sm90, TensorOp, Tile, Cluster, AnyTile, Sum, Sum, void, ColumnMajor, 4, Sum, ColumnMajor, 4,
      cutlass::epilogue::TmaWarpSpecializedCooperative, Unchanged<Sum, Sum>>::CollectiveOp;

  using Blocks = cutlass::detail::Sm90BlockwiseScaleConfig<kScaleBlock, 1, kScaleBlock>;
  template <class Layout, class Scales>
  using Operand = std::conditional_t<kBlockScales, cute::tuple<Layout, Scales>, Layout>;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      Sm90, TensorOp, Element, Operand<RowMajor, decltype(Blocks::deduce_layoutSFA())>, 16, Element,
      Operand<ColumnMajor, decltype(Blocks::deduce_layoutSFB())>, 16, Sum, Tile, Cluster,
      StagesBeside<Epilogue>, Schedule>::CollectiveOp;

  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, MainLoop,
                                                      Epilogue, cutlass::gemm::PersistentScheduler>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  static void launch(const PartialProducts& work, const Stream& stream) {
    const SplitMatmul& op = work.op;
    const int parts = op.partials.shape[0], tokens = op.x.shape[0], rows = op.weight.shape[0];
    const int depth = op.x.shape[1] / parts;
    const auto stride = [&](const Tensor& matrix) {
      return cute::make_stride(pitch(matrix), cute::_1{}, int64_t{depth});
    };
    typename Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                                       {rows, tokens, depth, parts}};
    auto& loop = arguments.mainloop;
    loop.ptr_A = op.weight.at<Element>(), loop.dA = stride(op.weight);
    loop.ptr_B = op.x.at<Element>(), loop.dB = stride(op.x);
    if constexpr (kBlockScales) {  // They lie column by column, so a part's follow the last one's.
      const int room = op.x_scales.stride[1];
      const auto padded = cute::make_shape(rows, room, depth, parts);
      loop.ptr_SFA = op.weight_scales.at<float>();
      loop.layout_SFA = Blocks::tile_atom_to_shape_SFA(padded);
      loop.ptr_SFB = op.x_scales.at<float>();
      loop.layout_SFB = Blocks::tile_atom_to_shape_SFB(padded);
    }
    arguments.epilogue.ptr_D = op.partials.at<Sum>();
    arguments.epilogue.dC = arguments.epilogue.dD =
        cute::make_stride(cute::_1{}, int64_t{rows}, int64_t{rows} * tokens);
    run<Gemm>(arguments, op.workspace, stream);
  }

 public:
  static bool enlist() {
    return Collectives<PartialProducts>::enlist(kDTypeOf<Element>, kBlockScales, launch);
  }
};

}  // namespace octavo::gpu
