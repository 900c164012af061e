// The SIMD types of the instruction set that this translation unit is compiled for.
#pragma once

#if defined(__FMA__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "common/math.h"

namespace advmimo {

template <class Number>
struct VectorOf {
  typedef Number Type __attribute__((vector_size(ADVMIMO_VECTOR_BYTES)));
};

using Vector = VectorOf<float>::Type;

// The compiler is told not to fuse on its own: if it fused in one tile shape and not in another,
// a row's result would depend on its neighbours.
template <>
struct Lanes<Vector> {
  using Bits = VectorOf<uint32_t>::Type;
  static ADVMIMO_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
#if defined(__AVX512F__) && ADVMIMO_VECTOR_BYTES == 64
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__) && ADVMIMO_VECTOR_BYTES == 32
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && ADVMIMO_VECTOR_BYTES == 16
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
  }
};

namespace cpu::ADVMIMO_ISA {

constexpr int kLanes = ADVMIMO_VECTOR_BYTES / sizeof(float);
// The matrix product holds kBlock x kVectors sums in registers: 12 of 16, or 24 of 32.
constexpr int kVectors = 3;
constexpr int kBlock = ADVMIMO_VECTOR_BYTES == 64 ? 8 : 4;
constexpr int kTileRows = kVectors * kLanes;

// One feature of every row in a tile.
using Feature = Vector[kVectors];

ADVMIMO_INLINE Feature* features(float* array) { return reinterpret_cast<Feature*>(array); }

}  // namespace cpu::ADVMIMO_ISA
}  // namespace advmimo
