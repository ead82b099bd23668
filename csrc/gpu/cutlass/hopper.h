// ScaledMatmul on CUTLASS's 3.x interface: one warp group feeds shared memory by TMA, and two
// multiply by wgmma. The kernel is persistent, so one tile's epilogue hides under the next tile.
#pragma once

#include "gpu/cutlass/common.h"
// clang-format off
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on

#if __CUDACC_VER_MAJOR__ < 12
#error "The sm_90a kernels need CUDA 12 or later"
#endif

namespace octavo::gpu {

template <int M, int N, int K>
using Extent = cute::Shape<cute::Int<M>, cute::Int<N>, cute::Int<K>>;

// What every kernel on the sm_90a collectives has.
struct Hopper {
  using Sm90 = cutlass::arch::Sm90;
  using TensorOp = cutlass::arch::OpClassTensorOp;
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  using AnyTile = cutlass::epilogue::collective::EpilogueTileAuto;
  // An epilogue that only stores its sums: its factor is 1 by default.
  template <class Output, class Sum>
  using Unchanged = cutlass::epilogue::fusion::LinearCombination<Output, Sum, void, Sum>;
  template <class Epilogue>
  using StagesBeside =
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>;

  template <class Gemm>
  static void run(typename Gemm::Arguments& arguments, const Tensor& workspace,
                  const Stream& stream) {
    arguments.hw_info.device_id = workspace.device.index;
    arguments.hw_info.sm_count = stream.gpu.processors;
    run_gemm<Gemm>(arguments, workspace, stream);
  }
};

template <class Element, class Tile, class Cluster, class Schedule>
class HopperGemm : Hopper {
  static constexpr bool kBlockScales =
      std::is_same_v<Schedule, cutlass::gemm::KernelTmaWarpSpecializedCooperativeFP8Blockwise>;

  using PerToken = cutlass::epilogue::fusion::Sm90ColBroadcast<0, Tile, float>;
  using PerChannel = cutlass::epilogue::fusion::Sm90RowBroadcast<0, Tile, float>;
  using Fusion = cutlass::epilogue::fusion::Sm90EVT<
      cutlass::epilogue::fusion::Sm90Compute<Rescale, OutputBits, float,
                                             cutlass::FloatRoundStyle::round_to_nearest>,
      cutlass::epilogue::fusion::Sm90AccFetch, PerToken, PerChannel, PerChannel>;
  using EpilogueSchedule =
      std::conditional_t<kBlockScales, cutlass::epilogue::TmaWarpSpecializedCooperative,
                         cutlass::epilogue::TmaWarpSpecialized>;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Sm90, TensorOp, Tile, Cluster, AnyTile, Accumulator<Element>, float, void, RowMajor, 8,
      OutputBits, RowMajor, 8, EpilogueSchedule, Fusion>::CollectiveOp;

  // Block scales change along K, so the main loop applies them, and the epilogue's are 1.
  using Blocks = cutlass::detail::Sm90BlockwiseScaleConfig<1, kScaleBlock, kScaleBlock>;
  template <class Layout, class Scales>
  using Operand = std::conditional_t<kBlockScales, cute::tuple<Layout, Scales>, Layout>;
  using MainLoop = typename cutlass::gemm::collective::CollectiveBuilder<
      Sm90, TensorOp, Element, Operand<RowMajor, decltype(Blocks::deduce_layoutSFA())>, 16, Element,
      Operand<ColumnMajor, decltype(Blocks::deduce_layoutSFB())>, 16, Accumulator<Element>, Tile,
      Cluster, StagesBeside<Epilogue>, Schedule>::CollectiveOp;

  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, MainLoop,
                                                      Epilogue, cutlass::gemm::PersistentScheduler>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  static void launch(const ScaledMatmul& op, const Stream& stream) {
    const int m = op.x.shape[0], n = op.weight.shape[0], k = op.x.shape[1];
    const auto stride = [](const Tensor& matrix) {
      return cute::make_stride(pitch(matrix), cute::_1{}, int64_t{0});
    };
    typename Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm, {m, n, k, 1}};
    auto& loop = arguments.mainloop;
    loop.ptr_A = op.x.at<Element>(), loop.dA = stride(op.x);
    loop.ptr_B = op.weight.at<Element>(), loop.dB = stride(op.weight);
    const float *x_scales = op.x_scales.at<float>(), *weight_scales = op.weight_scales.at<float>();
    if constexpr (kBlockScales) {
      const auto padded = cute::make_shape(static_cast<int>(op.x_scales.stride[1]), n, k, 1);
      loop.ptr_SFA = x_scales, loop.layout_SFA = Blocks::tile_atom_to_shape_SFA(padded);
      loop.ptr_SFB = weight_scales, loop.layout_SFB = Blocks::tile_atom_to_shape_SFB(padded);
      x_scales = weight_scales = nullptr;
    }
    arguments.epilogue.thread = {{},
                                 {x_scales, 1.0f},
                                 {weight_scales, 1.0f},
                                 {op.bias.at<float>(), 0.0f},
                                 {op.out.dtype == DType::bf16}};
    arguments.epilogue.ptr_D = op.out.at<OutputBits>();
    arguments.epilogue.dC = arguments.epilogue.dD = stride(op.out);
    run<Gemm>(arguments, op.workspace, stream);
  }

 public:
  static ScaledKernel up_to(int64_t tokens) {
    const auto* function = reinterpret_cast<const void*>(cutlass::device_kernel<Kernel>);
    return {kDTypeOf<Element>, kBlockScales, 90, tokens, function, launch};
  }
};

// Few tokens are bound by the stream of weights: narrow tiles make blocks enough to draw it, and
// deep ones keep it in flight. Many are bound by L2, so pairs of blocks share each tile of weights.
constexpr int64_t kFewTokens = 128;
template <class Element, class Schedule>
using SmallHopperGemm = HopperGemm<Element, Extent<64, 64, 256>, Extent<1, 1, 1>, Schedule>;
template <class Element, class Schedule>
using LargeHopperGemm = HopperGemm<Element, Extent<128, 128, 128>, Extent<2, 1, 1>, Schedule>;

}  // namespace octavo::gpu
