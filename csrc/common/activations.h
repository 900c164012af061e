// Each activation with its slope, which the forward pass keeps for the backward pass.
#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "common/job.h"
#include "common/math.h"

namespace advmimo {

template <class T>
struct Activated {
  T value, slope;
};

// `name` is that of the op in graph/ops/activations.py, and `apply` takes x and the op's parameter.
// Slopes at 0 are torch's. Definitions number themselves, so that no list of them is kept anywhere.
template <int kNumber>
struct Elementwise;

constexpr int kFirstCount = __COUNTER__ + 1;
#define ADVMIMO_NEXT (__COUNTER__ - kFirstCount)

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "identity";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    return {x, splat<T>(1.0f)};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "elu";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T alpha) {
    const Exponential<T> e = exponential(x);
    const T scale = e.scale * alpha;
    return {x > T{} ? x : multiply_add(scale, e.rest, scale - alpha),
            x > T{} ? splat<T>(1.0f) : multiply_add(scale, e.rest, scale)};
  }
  // With alpha 1 it needs no comparison: exp(min(x, 0)) is its slope on both sides.
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply_unit(T x) {
    const Exponential<T> e = exponential(at_most(x, T{}));
    return {at_least(x, multiply_add(e.scale, e.rest, e.scale - 1.0f)), e.value()};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "relu";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    return {at_least(x, T{}), x > T{} ? splat<T>(1.0f) : T{}};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "leaky_relu";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T negative_slope) {
    const T slope = x > T{} ? splat<T>(1.0f) : negative_slope;
    return {x * slope, slope};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "tanh";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    const T one = splat<T>(1.0f);
    const Exponential<T> e = exponential(magnitude(x) * -2.0f);
    const T less_one = multiply_add(e.scale, e.rest, e.scale - one);
    const T negative = less_one / (less_one + 2.0f);
    return {x > T{} ? -negative : negative, one - negative * negative};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "sigmoid";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    const T one = splat<T>(1.0f), e = exponential(-magnitude(x)).value();
    const T value = (x > T{} ? one : e) / (one + e);
    return {value, value * (one - value)};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "silu";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    const T one = splat<T>(1.0f), e = exponential(-magnitude(x)).value();
    const T gate = (x > T{} ? one : e) / (one + e), value = x * gate;
    return {value, multiply_add(value, one - gate, gate)};
  }
};

// Every definition stands above this line.
constexpr int kActivations = ADVMIMO_NEXT;
#undef ADVMIMO_NEXT

template <int... kNumber>
constexpr auto names_of(std::integer_sequence<int, kNumber...>) {
  return std::array{std::string_view(Elementwise<kNumber>::name)...};
}

constexpr auto kActivationNames = names_of(std::make_integer_sequence<int, kActivations>{});

// kActivations if there is none of that name.
constexpr int activation_number(std::string_view name) {
  int number = 0;
  while (number < kActivations && kActivationNames[number] != name) ++number;
  return number;
}

template <int kNumber>
struct Known : Elementwise<kNumber> {
  static constexpr Activation kind = static_cast<Activation>(kNumber);
};
static_assert(Known<activation_number("identity")>::kind == Activation::kNone);

// Calls body(Known<kind>{}), so that a loop in the body does not branch on the kind.
template <int kNumber = 0, class Body>
ADVMIMO_INLINE void with_known(Activation kind, const Body& body) {
  if (kind == Known<kNumber>::kind) return body(Known<kNumber>{});
  if constexpr (kNumber + 1 < kActivations) with_known<kNumber + 1>(kind, body);
}

}  // namespace advmimo
