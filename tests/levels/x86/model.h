// Models of x86 instructions beyond AVX2, under their mnemonics, with their intrinsics' arguments.
#pragma once

#include <immintrin.h>

namespace model {

__m512 vbroadcastss(float x);
__m512 vfmaddps(__m512 a, __m512 b, __m512 c);
__m512 vmaxps(__m512 a, __m512 b);
__m512 vminps(__m512 a, __m512 b);
__m512i vpmaddwd(__m512i a, __m512i b);
__m512i vpmaddubsw(__m512i a, __m512i b);
__m512i vpmovzxwd(__m256i a);
__m512i vpshufb(__m512i a, __m512i b);
__mmask16 vpmovd2m(__m512i a);
__m512 vcvtph2ps(__m256i a);
__m256i vcvtps2ph(__m512 a, int rounding);

__m256i vpdpbusd(__m256i sums, __m256i a, __m256i b);
__m512i vpdpbusd(__m512i sums, __m512i a, __m512i b);
__m256bh vcvtneps2bf16(__m512 a);
__m512 vdpbf16ps(__m512 sums, __m512bh a, __m512bh b);

void ldtilecfg(const void* config);
void tilerelease();
void tilezero(int tile);
void tileloadd(int tile, const void* base, long stride);
void tilestored(int tile, void* base, long stride);
void tdpbf16ps(int sums, int a, int b);
void tdpbsud(int sums, int a, int b);

}  // namespace model
