// The compiler's header, with each intrinsic beyond AVX2 that the kernels use sent to its model.
#pragma once

// The compiler's own header must not be told of instructions that the compiler may not use.
#pragma push_macro("__AVXVNNI__")
#pragma push_macro("__AVX512F__")
#pragma push_macro("__AVX512BW__")
#pragma push_macro("__AVX512DQ__")
#pragma push_macro("__AVX512VL__")
#pragma push_macro("__AVX512VNNI__")
#pragma push_macro("__AVX512BF16__")
#undef __AVXVNNI__
#undef __AVX512F__
#undef __AVX512BW__
#undef __AVX512DQ__
#undef __AVX512VL__
#undef __AVX512VNNI__
#undef __AVX512BF16__
#include_next <immintrin.h>
#pragma pop_macro("__AVXVNNI__")
#pragma pop_macro("__AVX512F__")
#pragma pop_macro("__AVX512BW__")
#pragma pop_macro("__AVX512DQ__")
#pragma pop_macro("__AVX512VL__")
#pragma pop_macro("__AVX512VNNI__")
#pragma pop_macro("__AVX512BF16__")

#include "model.h"

#undef _mm256_dpbusd_avx_epi32
#undef _mm512_cvtps_ph
#undef _tile_dpbf16ps
#undef _tile_dpbsud
#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero

#define _mm256_dpbusd_avx_epi32 model::vpdpbusd
#define _mm512_cvtepu16_epi32 model::vpmovzxwd
#define _mm512_cvtneps_pbh model::vcvtneps2bf16
#define _mm512_cvtph_ps model::vcvtph2ps
#define _mm512_cvtps_ph model::vcvtps2ph
#define _mm512_dpbf16_ps model::vdpbf16ps
#define _mm512_dpbusd_epi32 model::vpdpbusd
#define _mm512_fmadd_ps model::vfmaddps
#define _mm512_madd_epi16 model::vpmaddwd
#define _mm512_maddubs_epi16 model::vpmaddubsw
#define _mm512_max_ps model::vmaxps
#define _mm512_min_ps model::vminps
#define _mm512_movepi32_mask model::vpmovd2m
#define _mm512_set1_ps model::vbroadcastss
#define _mm512_shuffle_epi8 model::vpshufb
#define _tile_dpbf16ps model::tdpbf16ps
#define _tile_dpbsud model::tdpbsud
#define _tile_loadconfig model::ldtilecfg
#define _tile_loadd model::tileloadd
#define _tile_release model::tilerelease
#define _tile_stored model::tilestored
#define _tile_zero model::tilezero
