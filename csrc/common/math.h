// Arithmetic that reads the same for one number (a GPU thread) and for a SIMD vector (a CPU core).
//
// A "T" below is float, double or a vector of them. Comparisons and ?: work lane by lane.
#pragma once

#include <math.h>

#include <cstdint>

// Always inlined: one file is compiled for several instruction sets, and the linker must never
// get to choose between copies of a function.
#ifdef __CUDACC__
#define ADVMIMO_INLINE __device__ __forceinline__
#define ADVMIMO_ALSO_ON_HOST __host__
#else
#define ADVMIMO_INLINE inline __attribute__((always_inline))
#define ADVMIMO_ALSO_ON_HOST
#endif

namespace advmimo {

template <class To, class From>
ADVMIMO_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC__
  memcpy(&to, &from, sizeof(To));
#else
  __builtin_memcpy(&to, &from, sizeof(To));
#endif
  return to;
}

ADVMIMO_ALSO_ON_HOST ADVMIMO_INLINE int64_t round_up(int64_t count, int64_t unit) {
  return (count + unit - 1) / unit * unit;
}

// What differs between a number and a vector. The CPU kernels specialise it.
template <class T>
struct Lanes;

template <>
struct Lanes<float> {
  using Bits = uint32_t;
  static ADVMIMO_INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
  static ADVMIMO_INLINE float square_root(float x) { return sqrtf(x); }
};

template <class T>
ADVMIMO_INLINE T multiply_add(T a, T b, T c) {
  return Lanes<T>::multiply_add(a, b, c);
}

template <class T>
ADVMIMO_INLINE T square_root(T x) {
  return Lanes<T>::square_root(x);
}

template <class T, class Number>
ADVMIMO_INLINE T splat(Number value) {
  return value - T{};
}

// These two give `x` where it is NaN, so that a NaN reaches the output as it does in torch.
template <class T>
ADVMIMO_INLINE T at_least(T x, T low) {
  return low > x ? low : x;
}

template <class T>
ADVMIMO_INLINE T at_most(T x, T high) {
  return high < x ? high : x;
}

template <class T>
ADVMIMO_INLINE T magnitude(T x) {
  return at_least(x, -x);
}

// The coefficients begin with that of the highest power.
template <class T, class... Floats>
ADVMIMO_INLINE T polynomial(T x, float highest, Floats... others) {
  T sum = splat<T>(highest);
  ((sum = multiply_add(sum, x, splat<T>(others))), ...);
  return sum;
}

// ln(2) in two parts, of which the first times an exponent is exact.
constexpr float kLogTwoHigh = 0.693145752f, kLogTwoLow = 1.42860682e-6f;

// exp(x) = scale * (1 + rest). The two parts give exp(x) - 1 without cancellation near 0.
template <class T>
struct Exponential {
  T scale, rest;
  ADVMIMO_INLINE T value() const { return multiply_add(scale, rest, scale); }
};

// For x <= 1; anything else but NaN gives rubbish, harmlessly. Below -87.7 the result is 0;
// with kSpared, that is so kSpared powers of 2 sooner.
template <int kSpared = 0, class T>
ADVMIMO_INLINE Exponential<T> exponential(T x) {
  // Adding 1.5 * 2^23 rounds to an integer in the low bits; 127 is the exponent's bias.
  const T shifter = splat<T>(12582912.0f + 127.0f - kSpared);
  x = at_least(x, splat<T>(-88.0f + kSpared * 0.693147181f));
  const T shifted = multiply_add(x, splat<T>(1.44269504f), shifter);
  const T r = multiply_add(shifted - shifter, splat<T>(-0.693147181f), x);
  // The minimax fit of (e^r - 1 - r) / r^2 on |r| <= ln(2) / 2.
  // In pairs, since a shorter chain of dependent operations keeps a CPU's pipes fuller.
  const T square = r * r;
  const T low = multiply_add(splat<T>(0.166665432f), r, splat<T>(0.499999981f));
  T high = multiply_add(splat<T>(0.00836658039f), r, splat<T>(0.0416672021f));
  high = multiply_add(splat<T>(0.00138824906f), square, high);
  T scale = bit_cast<T>(bit_cast<typename Lanes<T>::Bits>(shifted) << 23);
  if constexpr (kSpared > 0) scale = scale * static_cast<float>(uint64_t{1} << kSpared);
  return {scale, multiply_add(multiply_add(high, square, low), square, r)};
}

// exp(x) for any x, as accurate at the ends of float's range as near 0.
template <class T>
ADVMIMO_INLINE T wide_exponential(T x) {
  const T shifter = splat<T>(12582912.0f + 127.0f);
  x = at_most(at_least(x, splat<T>(-104.0f)), splat<T>(89.0f));
  // 2^half is applied twice, since the whole power may be past the range.
  const T shifted = multiply_add(x, splat<T>(0.721347520f), shifter), half = shifted - shifter;
  x = multiply_add(half, splat<T>(-2 * kLogTwoHigh), x);
  x = multiply_add(half, splat<T>(-2 * kLogTwoLow), x);
  const T power = bit_cast<T>(bit_cast<typename Lanes<T>::Bits>(shifted) << 23);
  return exponential(x).value() * power * power;
}

// log(1 + x) = 2 atanh(x / (2 + x)), for x from -1/2 to 1.
template <class T>
ADVMIMO_INLINE T logarithm_near_one(T x) {
  const T s = x / (x + 2.0f);
  return s * polynomial(s * s, 0.281791778f, 0.279604455f, 0.400249191f, 0.666663145f, 2.0f);
}

// For any x, with NaN below 0.
template <class T>
ADVMIMO_INLINE T logarithm(T x) {
  using Bits = typename Lanes<T>::Bits;
  constexpr uint32_t kRootOfHalf = 0x3f3504f3, kOne = 0x3f800000, kTwoTo23 = 0x4b000000;
  const auto is_subnormal = x < splat<T>(0x1p-126f);
  // x = 2^exponent * mantissa, with the mantissa from sqrt(1/2) to sqrt(2).
  const Bits bits = bit_cast<Bits>(is_subnormal ? x * 0x1p23f : x) + (kOne - kRootOfHalf);
  const T mantissa = bit_cast<T>((bits & 0x7fffffu) + kRootOfHalf);
  const T bias = is_subnormal ? splat<T>(0x1p23f + 150) : splat<T>(0x1p23f + 127);
  const T exponent = bit_cast<T>((bits >> 23) | kTwoTo23) - bias;
  T result = multiply_add(exponent, splat<T>(kLogTwoLow), logarithm_near_one(mantissa - 1.0f));
  result = multiply_add(exponent, splat<T>(kLogTwoHigh), result);
  result = x < splat<T>(INFINITY) ? result : x;
  return x > T{} ? result : x == T{} ? splat<T>(-INFINITY) : splat<T>(NAN);
}

// The features of a row, or of a vector of rows, `stride` apart.
template <class T>
struct Column {
  T* data;
  int stride;
  ADVMIMO_INLINE T& operator[](int feature) const { return data[feature * stride]; }
};

// The workers that share out a row's features: each takes every `size`-th from `first` on, and
// all must reach each reduction. This is the CPU's team, in which one worker does it all.
struct Alone {
  static constexpr int first = 0, size = 1;
  template <class T>
  ADVMIMO_INLINE T sum(T own) const {
    return own;
  }
  template <class T>
  ADVMIMO_INLINE T max(T own) const {
    return own;
  }
};

}  // namespace advmimo
