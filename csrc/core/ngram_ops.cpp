#include "core/ngram_ops.h"

#include "core/check.h"

namespace octavo {

void HashNgrams::check() const {
  Expect("ids", ids).vector(DType::i32, kAny);
  Expect("multipliers", multipliers).vector(DType::i64, kAny);
  Expect("sizes", sizes).vector(DType::i32, kAny);
  const int64_t tokens = ids.shape[0], longest = multipliers.shape[0], heads = sizes.shape[0];
  require(longest >= 2 && longest <= kMaxNgram, "the longest n-gram must have from 2 to 8 tokens");
  require(heads > 0 && heads % (longest - 1) == 0, "each length must have as many heads");
  require(boundary >= 0, "boundary must be a token's id");
  Expect("offsets", offsets).vector(DType::i32, heads);
  Expect("out", out).dtype(DType::i32).shape({tokens, heads}).dense_rows();
  Expect("states", states).dtype(DType::f32).shape({kAny, longest - 1}).contiguous();
  Expect("sources", sources).vector(DType::i32, kAny);
  Expect("query_starts", query_starts).vector(DType::i32, sources.shape[0] + 1);
  Expect("targets", targets).vector(DType::i32, tokens);
}

void GatherRows::check() const {
  Expect("out", out).activations().shape({kAny, kAny, kAny}).dense_rows();
  Expect("ids", ids).dtype(DType::i32).shape({out.shape[0], out.shape[1]});
  const int64_t width = out.shape[2];
  if (!block_scales) {
    const auto stored = {DType::f32, DType::f16, DType::bf16, DType::e4m3};
    Expect("table", table).dtype(stored).shape({kAny, width}).dense_rows();
    return;
  }
  require(width % kBlock == 0, "the rows of an NVFP4 table must be whole blocks of 16");
  Expect("table", table).dtype(DType::u8).shape({kAny, width / 2}).dense_rows();
  Expect("block_scales", block_scales)
      .dtype(DType::e4m3)
      .shape({table.shape[0], width / kBlock})
      .dense_rows();
}

}  // namespace octavo
