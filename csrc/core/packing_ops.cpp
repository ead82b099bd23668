#include "core/packing_ops.h"

#include "core/check.h"

namespace octavo {
namespace {

int64_t panels_of(const Tensor& matrix, bool gated) {
  const int64_t halves = gated ? 2 : 1;
  require(matrix.shape[0] % halves == 0, "a gated matrix must have an even number of rows");
  return (matrix.shape[0] / halves + kPanel - 1) / kPanel * halves;
}

int64_t units_of(const Tensor& matrix) { return (matrix.shape[1] + kGroupUnit - 1) / kGroupUnit; }

}  // namespace

void PackFloats::check() const {
  Expect("x", x).floating().shape({kAny, kAny});
  Expect("out", out).dtype(x.dtype).shape({panels_of(x, false), kAny, kPanel});
  Tensor panel = out;
  panel.shape[0] = 1;
  check_packed("out", panel, Encoding::plain, {}, 1, x.shape[1]);
}

void PackCodes::check() const {
  require(encoding != Encoding::plain && !has_blocks(encoding), "codes need a quantised encoding");
  Expect("codes", codes).shape({kAny, kAny}).dense_rows();
  Expect("scales", scales).dtype(DType::f32).shape({codes.shape[0], kAny});
  if (encoding == Encoding::e4m3) {
    Expect("codes", codes).dtype(DType::e4m3);
  } else {
    Expect("codes", codes).dtype({DType::u8, encoding == Encoding::int4 ? DType::u8 : DType::i8});
    Expect("zero_points", zero_points).dtype(DType::u8).shape({codes.shape[0], scales.shape[1]});
  }
  check_packed("out", out, encoding, {}, panels_of(codes, gated), codes.shape[1]);
  Expect("owners", owners).vector(DType::i64, out.shape[1]);
}

void PackBlocks::check() const {
  require(has_blocks(encoding), "blocks need the encoding of their type");
  const BlockFormat format = format_of(type_of(encoding));
  Expect("blocks", blocks).dtype(DType::u8).shape({kAny, kAny}).dense_rows();
  require(blocks.shape[1] % format.bytes == 0, "rows must be whole blocks");
  Expect("scales", scales).dtype(DType::f32).shape({blocks.shape[0]});
  if (format.grid_bytes) Expect("grid", grid).vector(DType::i8, format.grid_bytes);
  const int64_t depth = blocks.shape[1] / format.bytes * format.weights;
  check_packed("out", out, encoding, {}, panels_of(blocks, gated), depth);
}

void RoundRotated::check() const {
  Expect("x", x).floating().shape({kAny, kAny}).dense_rows();
  const int64_t rows = x.shape[0];
  Expect("values", values).dtype(DType::i8).shape({rows, units_of(x) * kGroupUnit}).dense_rows();
  Expect("scales", scales).dtype(DType::f32).shape({rows, 1});
}

void RoundInt4::check() const {
  Expect("x", x).floating().shape({kAny, kAny}).dense_rows();
  const int64_t rows = x.shape[0], groups = units_of(x);
  Expect("codes", codes).dtype(DType::u8).shape({rows, groups * kGroupUnit}).dense_rows();
  Expect("scales", scales).dtype(DType::f32).shape({rows, groups});
  Expect("zero_points", zero_points).dtype(DType::u8).shape({rows, groups});
  Expect("extra_steps", extra_steps).vector(DType::f32, kAny);
  require(extra_steps.shape[0] > 0, "there must be a grid to try");
}

}  // namespace octavo
