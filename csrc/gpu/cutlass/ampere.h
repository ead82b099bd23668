// ScaledMatmul on CUTLASS's 2.x interface: cp.async and mma.sync, which every later GPU has too.
// Stream-K shares the tiles' K out evenly, so a few tokens still keep every processor reading,
// and one tile shape serves all batches.
#pragma once

#include "gpu/cutlass/common.h"
// In this order: the visitors do not include what they need.
// clang-format off
#include <cutlass/gemm/device/gemm_universal.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/epilogue/threadblock/fusion/visitors.hpp>
#include <cutlass/gemm/kernel/default_gemm_universal_with_visitor.h>
// clang-format on

namespace octavo::gpu {

namespace visitors = cutlass::epilogue::threadblock;
using cutlass::gemm::GemmShape;

// Rescale as a node of the epilogue. VisitorCompute would not pass it the output's type.
struct RescaleVisitor {
  using Arguments = OutputType;
  using Params = OutputType;
  struct SharedStorage {};

  struct Callbacks : visitors::EmptyCallbacks {
    OutputType type;

    template <class Sum, int N, class... Input>
    CUTLASS_DEVICE auto visit(int, int, int, int, const cutlass::Array<Sum, N>& sums,
                              const Input&... inputs) {
      const auto widened = cutlass::NumericArrayConverter<float, Sum, N>{}(sums);
      return Rescale<cutlass::Array<float, N>>{}(widened, inputs..., type);
    }
  };

  template <class Problem>
  static constexpr Params to_underlying_arguments(const Problem&, const Arguments& type, void*) {
    return type;
  }

  template <class Problem>
  static size_t get_workspace_size(const Problem&, const Arguments&) {
    return 0;
  }

  CUTLASS_HOST_DEVICE RescaleVisitor() {}
  CUTLASS_HOST_DEVICE RescaleVisitor(const Params& type, const SharedStorage&) : type(type) {}

  template <class Problem>
  CUTLASS_DEVICE Callbacks get_callbacks(cutlass::gemm::GemmCoord, int, Problem) {
    return {{}, type};
  }

  OutputType type;
};

template <class Element>
class AmpereGemm {
  using Block = GemmShape<128, 128, 64>;
  using Warp = GemmShape<64, 64, 64>;
  static constexpr int kStages = 5;
  static constexpr bool kFp8 = std::is_same_v<Element, Fp8>;
  using Architecture = std::conditional_t<kFp8, cutlass::arch::Sm89, cutlass::arch::Sm80>;
  using Operator = std::conditional_t<kFp8, cutlass::arch::OpMultiplyAddFastAccum,
                                      cutlass::arch::OpMultiplyAddSaturate>;
  using RowMajor = cutlass::layout::RowMajor;
  static constexpr auto kAsIs = cutlass::ComplexTransform::kNone;

  using Threads = visitors::OutputTileThreadLayout<Block, Warp, OutputBits, 8, 1>;
  using PerToken =
      visitors::VisitorColBroadcast<Threads, float, cute::Stride<cute::_1, cute::_0, cute::_0>>;
  using PerChannel =
      visitors::VisitorRowBroadcast<Threads, float, cute::Stride<cute::_0, cute::_1, cute::_0>>;
  using Store =
      visitors::VisitorAuxStore<Threads, OutputBits, cutlass::FloatRoundStyle::round_to_nearest,
                                cute::Stride<int64_t, cute::_1, cute::_0>>;
  using Fusion =
      visitors::Sm80EVT<Store, visitors::Sm80EVT<RescaleVisitor, PerToken, PerChannel, PerChannel>>;

  using Kernel = typename cutlass::gemm::kernel::DefaultGemmWithVisitor<
      Element, RowMajor, kAsIs, 16, Element, cutlass::layout::ColumnMajor, kAsIs, 16, OutputBits,
      RowMajor, 8, Accumulator<Element>, float, cutlass::arch::OpClassTensorOp, Architecture, Block,
      Warp, GemmShape<16, 8, 32>, Fusion, cutlass::gemm::threadblock::ThreadblockSwizzleStreamK,
      kStages, Operator>::GemmKernel;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  static_assert(sizeof(typename Kernel::SharedStorage) <= 99 << 10,
                "more than sm_86 and sm_89 have");

  static void launch(const ScaledMatmul& op, const Stream& stream) {
    const cutlass::gemm::GemmCoord size(op.x.shape[0], op.weight.shape[0], op.x.shape[1]);
    const typename Fusion::Arguments epilogue{
        {{op.x_scales.at<float>()},
         {op.weight_scales.at<float>()},
         {op.bias.at<float>(), 0.0f},
         {op.out.dtype == DType::bf16}},
        {op.out.at<OutputBits>(), {pitch(op.out), cute::_1{}, cute::_0{}}}};
    // The epilogue does the writing, so there is no C or D, and there is one batch.
    typename Gemm::Arguments arguments(cutlass::gemm::GemmUniversalMode::kGemm, size, 1, epilogue,
                                       op.x.data, op.weight.data, nullptr, nullptr, 0, 0, 0, 0,
                                       pitch(op.x), pitch(op.weight), 0, 0);
    // Where stream-K cuts follows the batch. Told of one processor, it cuts nowhere.
    if (kFp8 && stream.invariant) arguments.avail_sms = 1;
    run_gemm<Gemm>(arguments, op.workspace, stream);
  }

 public:
  static ScaledKernel up_to(int64_t tokens) {
    const auto* function = reinterpret_cast<const void*>(cutlass::Kernel2<Kernel>);
    const int architecture = Architecture::kMinComputeCapability;
    return {kDTypeOf<Element>, false, architecture, tokens, function, launch};
  }
};

}  // namespace octavo::gpu
