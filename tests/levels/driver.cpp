// Runs CPU ops for another process. It first prints a line of the levels that it can run.
//
// A call is int64s and doubles on standard input: the level's index, the threads, the op's name,
// the storages, and then the op's fields in their order. The reply is a line that is empty or an
// error, and then the bytes of each storage.
#include <iostream>
#include <map>
#include <stdexcept>

#include "core/attention_ops.h"
#include "core/expert_sum.h"
#include "core/gated_stream_ops.h"
#include "core/latent_ops.h"
#include "core/layer_ops.h"
#include "core/lora_ops.h"
#include "core/moe_ops.h"
#include "core/ngram_ops.h"
#include "core/packing_ops.h"
#include "core/pooling_ops.h"
#include "core/recurrent_ops.h"
#include "core/routing_ops.h"
#include "core/sampling_ops.h"
#include "core/sparse_ops.h"
#include "core/split_norm_ops.h"
#include "core/stream_ops.h"
#include "core/swiglu_ops.h"
#include "cpu/kernel.h"

namespace {

using namespace octavo;
using Storages = std::vector<std::vector<char>>;

template <class T = int64_t>
T read() {
  T value{};
  std::cin.read(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

std::vector<char> read_bytes() {
  std::vector<char> bytes(read());
  std::cin.read(bytes.data(), bytes.size());
  return bytes;
}

// Becomes whichever field it initialises, by reading that.
struct Field {
  Storages& storages;

  template <class T>
  operator T() const {
    if constexpr (std::is_same_v<T, Tensor>) {
      Tensor tensor;
      if ((tensor.rank = read()) < 0) return tensor;
      tensor.dtype = static_cast<DType>(read());
      char* storage = storages.at(read()).data();
      static char nothing;
      tensor.data = storage ? storage + read() : (read(), &nothing);
      for (int i = 0; i < tensor.rank; ++i) tensor.shape[i] = read(), tensor.stride[i] = read();
      return tensor;
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(static_cast<int>(read<double>()));
    } else {
      return static_cast<T>(read<double>());
    }
  }
};

// Takes one more field for as long as the op has one.
template <class Op, class... Fields>
Op read_op(long, Field, Fields... fields) {
  return Op{fields...};
}

template <class Op, class... Fields,
          class = decltype(Op{std::declval<Fields>()..., std::declval<Field>()})>
Op read_op(int, Field field, Fields... fields) {
  return read_op<Op>(0, field, field, fields...);
}

template <class Op>
void run(Storages& storages, int threads) {
  const Op op = read_op<Op>(0, Field{storages});
  op.check();
  cpu::submit(cpu::step_for(op), threads);
}

const std::map<std::string, void (*)(Storages&, int)> kOps = {
    {"activate", run<Activate>},
    {"attend_rows", run<AttendRows>},
    {"attention", run<Attention>},
    {"causal_conv", run<CausalConv>},
    {"clamped_swiglu", run<ClampedSwiglu>},
    {"copy", run<Copy>},
    {"copy_pages", run<CopyPages>},
    {"embed", run<Embed>},
    {"fused_moe", run<FusedMoe>},
    {"gate", run<Gate>},
    {"gated_sum", run<GatedSum>},
    {"gather_rows", run<GatherRows>},
    {"grouped_linear", run<GroupedLinear>},
    {"hash_ngrams", run<HashNgrams>},
    {"inject_value", run<InjectValue>},
    {"linear", run<Linear>},
    {"logprobs", run<Logprobs>},
    {"lora_expand", run<LoraExpand>},
    {"lora_lookup", run<LoraLookup>},
    {"lora_shrink", run<LoraShrink>},
    {"mean_squares", run<MeanSquares>},
    {"moe_align_block_size", run<AlignBlocks>},
    {"norm", run<Norm>},
    {"norm_by_squares", run<NormBySquares>},
    {"norm_streams", run<NormStreams>},
    {"pack_blocks", run<PackBlocks>},
    {"pack_codes", run<PackCodes>},
    {"pack_floats", run<PackFloats>},
    {"penalize", run<Penalize>},
    {"pool_groups", run<PoolGroups>},
    {"read_streams", run<ReadStreams>},
    {"rotate_and_cache", run<RotateAndCache>},
    {"rotate_rows", run<RotateRows>},
    {"round_int4", run<RoundInt4>},
    {"round_rotated", run<RoundRotated>},
    {"sample", run<Sample>},
    {"scan", run<Scan>},
    {"select_entries", run<SelectEntries>},
    {"sum_experts", run<SumExperts>},
    {"topk_sigmoid", run<TopkSigmoid>},
    {"topk_softmax", run<TopkSoftmax>},
    {"topk_softplus", run<TopkSoftplus>},
    {"write_streams", run<WriteStreams>},
};

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  const auto levels = cpu::supported_levels();
  for (const auto& level : levels) std::cout << level << ' ';
  std::cout << std::endl;
  while (std::cin.peek() != EOF) {
    cpu::set_level(levels.at(read()));
    const int threads = read();
    const auto name = read_bytes();
    Storages storages(read());
    for (auto& storage : storages) storage = read_bytes();
    try {
      kOps.at({name.begin(), name.end()})(storages, threads);
    } catch (const std::invalid_argument& error) {
      std::cout << error.what();
    }
    std::cout << '\n';
    for (const auto& storage : storages) std::cout.write(storage.data(), storage.size());
    std::cout.flush();
  }
}
