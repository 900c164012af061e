// The SIMD types of the instruction set that this translation unit is compiled for.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "common/math.h"

#define ADVMIMO_UNROLL _Pragma("GCC unroll 8")
#define ADVMIMO_ROLLED _Pragma("GCC unroll 1")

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
  static ADVMIMO_INLINE Vector square_root(Vector x) {
#if defined(__AVX512F__) && ADVMIMO_VECTOR_BYTES == 64
    return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX__) && ADVMIMO_VECTOR_BYTES == 32
    return _mm256_sqrt_ps(x);
#elif defined(__SSE2__) && ADVMIMO_VECTOR_BYTES == 16
    return _mm_sqrt_ps(x);
#elif defined(__aarch64__) && ADVMIMO_VECTOR_BYTES == 16
    return vsqrtq_f32(x);
#else
    for (unsigned at = 0; at < sizeof(x) / sizeof(float); ++at) x[at] = __builtin_sqrtf(x[at]);
    return x;
#endif
  }
};

// GCC would compare and blend where one side is a constant.
#if defined(__FMA__) && ADVMIMO_VECTOR_BYTES == 32
template <>
ADVMIMO_INLINE Vector at_least(Vector x, Vector low) {
  return _mm256_max_ps(low, x);
}

template <>
ADVMIMO_INLINE Vector at_most(Vector x, Vector high) {
  return _mm256_min_ps(high, x);
}
#elif defined(__AVX512F__) && ADVMIMO_VECTOR_BYTES == 64
// With a mask, since the plain forms make GCC 12 warn of a value that is not initialised.
template <>
ADVMIMO_INLINE Vector at_least(Vector x, Vector low) {
  return _mm512_maskz_max_ps(0xffff, low, x);
}

template <>
ADVMIMO_INLINE Vector at_most(Vector x, Vector high) {
  return _mm512_maskz_min_ps(0xffff, high, x);
}
#endif

namespace cpu::ADVMIMO_ISA {

constexpr int kLanes = ADVMIMO_VECTOR_BYTES / sizeof(float);
// The matrix product holds kBlock x kVectors sums in registers: 12 of 16, or 24 of 32.
constexpr int kVectors = 3;
constexpr int kBlock = ADVMIMO_VECTOR_BYTES == 64 ? 8 : 4;
constexpr int kTileRows = kVectors * kLanes;

// The lanes of a Vector, in float64.
typedef double Wide __attribute__((vector_size(2 * ADVMIMO_VECTOR_BYTES)));

// One feature of every row in a tile.
using Feature = Vector[kVectors];

ADVMIMO_INLINE Feature* features(float* array) { return reinterpret_cast<Feature*>(array); }

// On AVX2 the product needs all 16 registers. Left to itself, GCC spills the sums or loads an
// input again for each use, at a cost of up to a quarter of the speed.
#if defined(__FMA__) && ADVMIMO_VECTOR_BYTES == 32
ADVMIMO_INLINE Vector in_register(Vector value) {
  asm("" : "+x"(value));
  return value;
}

ADVMIMO_INLINE void add_product(Vector& sum, Vector a, Vector b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}
#else
ADVMIMO_INLINE Vector in_register(Vector value) { return value; }
ADVMIMO_INLINE void add_product(Vector& sum, Vector a, Vector b) { sum = multiply_add(a, b, sum); }
#endif

}  // namespace cpu::ADVMIMO_ISA
}  // namespace advmimo
