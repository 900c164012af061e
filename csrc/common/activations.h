// Each activation with its slope, which the forward pass keeps for the backward pass.
#pragma once

#include "common/job.h"
#include "common/math.h"

namespace advmimo {

template <class T>
struct Activated {
  T value, slope;
};

// `parameter` is ELU's alpha or LeakyReLU's negative slope. Slopes at 0 are torch's.
template <class T>
ADVMIMO_INLINE Activated<T> activate(Activation kind, T x, T parameter) {
  const T zero{}, one = splat<T>(1.0f);
  switch (kind) {
    case Activation::kElu: {
      const Exponential<T> e = exponential(x);
      const T scale = e.scale * parameter;
      return {x > zero ? x : multiply_add(scale, e.rest, scale - parameter),
              x > zero ? one : multiply_add(scale, e.rest, scale)};
    }
    case Activation::kRelu:
      return {at_least(x, zero), x > zero ? one : zero};
    case Activation::kLeakyRelu: {
      const T slope = x > zero ? one : parameter;
      return {x * slope, slope};
    }
    case Activation::kTanh: {
      const Exponential<T> e = exponential(magnitude(x) * -2.0f);
      const T less_one = multiply_add(e.scale, e.rest, e.scale - one);
      const T negative = less_one / (less_one + 2.0f);
      return {x > zero ? -negative : negative, one - negative * negative};
    }
    case Activation::kSigmoid: {
      const T e = exponential(-magnitude(x)).value();
      const T value = (x > zero ? one : e) / (one + e);
      return {value, value * (one - value)};
    }
    case Activation::kNone:
      break;
  }
  return {x, one};
}

// ELU with alpha 1 needs no comparison: exp(min(x, 0)) is its slope on both sides.
template <class T>
ADVMIMO_INLINE Activated<T> unit_elu(T x) {
  const Exponential<T> e = exponential(at_most(x, T{}));
  return {at_least(x, multiply_add(e.scale, e.rest, e.scale - 1.0f)), e.value()};
}

template <Activation kValue>
struct Known {
  static constexpr Activation kind = kValue;
};

// Calls body(Known<kind>{}), so that a loop in the body does not branch on the kind.
template <class Body>
ADVMIMO_INLINE void with_known(Activation kind, const Body& body) {
  switch (kind) {
    case Activation::kNone:
      return body(Known<Activation::kNone>{});
    case Activation::kElu:
      return body(Known<Activation::kElu>{});
    case Activation::kRelu:
      return body(Known<Activation::kRelu>{});
    case Activation::kLeakyRelu:
      return body(Known<Activation::kLeakyRelu>{});
    case Activation::kTanh:
      return body(Known<Activation::kTanh>{});
    case Activation::kSigmoid:
      return body(Known<Activation::kSigmoid>{});
  }
}

}  // namespace advmimo
