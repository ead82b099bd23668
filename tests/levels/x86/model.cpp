// The models. An instruction that AVX2 has at half the width runs as two of those. The others
// follow the operation that Intel's Software Developer's Manual gives, and abort where it has a
// fault.
#include "model.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "cpu/level.h"

bool octavo::cpu::machine_runs(Level) { return true; }

namespace model {
namespace {

template <class To, class From>
To cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T, class V>
auto elements(const V& vector) {
  return cast<std::array<T, sizeof(V) / sizeof(T)>>(vector);
}

template <class V>
auto half(const V& vector, int which) {
  using Element = std::remove_const_t<std::remove_reference_t<decltype(vector[0])>>;
  using Half [[gnu::vector_size(sizeof(V) / 2)]] = Element;
  Half part;
  std::memcpy(&part, reinterpret_cast<const Half*>(&vector) + which, sizeof part);
  return part;
}

template <class Result, class Op, class... Vector>
Result by_halves(Op op, const Vector&... vector) {
  const decltype(op(half(vector, 0)...)) halves[] = {op(half(vector, 0)...),
                                                     op(half(vector, 1)...)};
  return cast<Result>(halves);
}

#define TWICE(Result, intrinsic, ...) \
  by_halves<Result>([](auto... x) { return intrinsic(x...); }, __VA_ARGS__)

float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }
float widened(uint16_t x) { return flushed(cast<float>(uint32_t{x} << 16)); }

// One step of a bfloat16 dot product: fused, and with subnormals as zeros.
float add_product(float sum, uint16_t a, uint16_t b) {
  return flushed(std::fma(widened(a), widened(b), flushed(sum)));
}

void fault_unless(bool condition, const char* cause) {
  if (condition) return;
  std::fprintf(stderr, "AMX fault: %s\n", cause);
  std::abort();
}

struct Tile {
  int rows, bytes;
  uint8_t data[16][64];
};
thread_local std::array<Tile, 8> tiles;

Tile& configured(int tile) {
  fault_unless(tiles.at(tile).rows, "a tile has no shape");
  return tiles[tile];
}

// For each sum, calls dot(sum, row of a, column, b), with as many words of depth as b has rows.
template <class Sum, class Dot>
void multiply_tiles(int sums, int a, int b, Dot dot) {
  Tile &c = configured(sums), &left = configured(a), &right = configured(b);
  fault_unless(sums != a && sums != b && a != b, "a product names a tile twice");
  fault_unless(c.rows == left.rows && c.bytes == right.bytes && left.bytes == 4 * right.rows,
               "the shapes of a product do not fit");
  for (int m = 0; m < c.rows; ++m) {
    auto row = elements<Sum>(c.data[m]);
    for (int n = 0; n < c.bytes / 4; ++n) row[n] = dot(row[n], left.data[m], n, right);
    std::memcpy(c.data[m], row.data(), c.bytes);
  }
}

}  // namespace

__m512 vbroadcastss(float x) {
  return by_halves<__m512>([x] { return _mm256_set1_ps(x); });
}
__m512 vfmaddps(__m512 a, __m512 b, __m512 c) { return TWICE(__m512, _mm256_fmadd_ps, a, b, c); }
__m512 vmaxps(__m512 a, __m512 b) { return TWICE(__m512, _mm256_max_ps, a, b); }
__m512 vminps(__m512 a, __m512 b) { return TWICE(__m512, _mm256_min_ps, a, b); }
__m512i vpmaddwd(__m512i a, __m512i b) { return TWICE(__m512i, _mm256_madd_epi16, a, b); }
__m512i vpmaddubsw(__m512i a, __m512i b) { return TWICE(__m512i, _mm256_maddubs_epi16, a, b); }
__m512i vpshufb(__m512i a, __m512i b) { return TWICE(__m512i, _mm256_shuffle_epi8, a, b); }
__m512i vpmovzxwd(__m256i a) { return TWICE(__m512i, _mm256_cvtepu16_epi32, a); }
__m512 vcvtph2ps(__m256i a) { return TWICE(__m512, _mm256_cvtph_ps, a); }

__mmask16 vpmovd2m(__m512i a) {
  return _mm256_movemask_ps((__m256)half(a, 0)) | _mm256_movemask_ps((__m256)half(a, 1)) << 8;
}

__m256i vcvtps2ph(__m512 a, int rounding) {
  if (rounding != _MM_FROUND_TO_NEAREST_INT) std::abort();
  return by_halves<__m256i>([](auto x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); },
                            a);
}

__m256i vpdpbusd(__m256i sums, __m256i a, __m256i b) {
  auto lanes = elements<uint32_t>(sums);
  const auto left = elements<uint8_t>(a);
  const auto right = elements<int8_t>(b);
  for (size_t i = 0; i < left.size(); ++i) lanes[i / 4] += left[i] * right[i];
  return cast<__m256i>(lanes);
}

__m512i vpdpbusd(__m512i sums, __m512i a, __m512i b) {
  return TWICE(__m512i, vpdpbusd, sums, a, b);
}

__m256bh vcvtneps2bf16(__m512 a) {
  uint16_t rounded[16];
  for (int i = 0; i < 16; ++i) {
    const auto bits = cast<uint32_t>(flushed(a[i]));
    rounded[i] = std::isnan(a[i]) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return cast<__m256bh>(rounded);
}

__m512 vdpbf16ps(__m512 sums, __m512bh a, __m512bh b) {
  const auto left = elements<uint16_t>(a), right = elements<uint16_t>(b);
  auto lanes = elements<float>(sums);
  for (int i = 0; i < 16; ++i) {
    const float odd = add_product(lanes[i], left[2 * i + 1], right[2 * i + 1]);
    lanes[i] = add_product(odd, left[2 * i], right[2 * i]);
  }
  return cast<__m512>(lanes);
}

void ldtilecfg(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  uint8_t expected[64] = {1};  // Palette 1, with zeros in all that is reserved.
  for (int t = 0; t < 8; ++t) {
    const int width = expected[16 + 2 * t] = bytes[16 + 2 * t],
              rows = expected[48 + t] = bytes[48 + t];
    fault_unless(width <= 64 && width % 4 == 0 && rows <= 16 && !width == !rows, "a bad shape");
    tiles[t] = {rows, width, {}};
  }
  fault_unless(!std::memcmp(bytes, expected, sizeof expected), "a bad configuration");
}

void tilerelease() { tiles = {}; }

void tilezero(int tile) { std::memset(configured(tile).data, 0, sizeof(Tile::data)); }

void tileloadd(int tile, const void* base, long stride) {
  Tile& t = configured(tile);
  for (int r = 0; r < t.rows; ++r) {
    std::memcpy(t.data[r], static_cast<const char*>(base) + r * stride, t.bytes);
  }
}

void tilestored(int tile, void* base, long stride) {
  const Tile& t = configured(tile);
  for (int r = 0; r < t.rows; ++r) {
    std::memcpy(static_cast<char*>(base) + r * stride, t.data[r], t.bytes);
  }
}

// The even terms and the odd ones each have a sum of their own, and those are added last.
void tdpbf16ps(int sums, int a, int b) {
  multiply_tiles<float>(sums, a, b, [](float sum, const uint8_t* row, int n, const Tile& right) {
    float parts[2] = {};
    for (int k = 0; k < right.rows; ++k) {
      uint16_t x[2], y[2];
      std::memcpy(x, row + 4 * k, 4), std::memcpy(y, right.data[k] + 4 * n, 4);
      for (int i = 0; i < 2; ++i) parts[i] = add_product(parts[i], x[i], y[i]);
    }
    return flushed(flushed(sum) + flushed(parts[0] + parts[1]));
  });
}

void tdpbsud(int sums, int a, int b) {
  multiply_tiles<uint32_t>(sums, a, b, [](auto sum, const uint8_t* row, int n, const Tile& right) {
    for (int k = 0; k < 4 * right.rows; ++k) {
      sum += static_cast<int8_t>(row[k]) * right.data[k / 4][4 * n + k % 4];
    }
    return sum;
  });
}

}  // namespace model
