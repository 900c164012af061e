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

// Below -54.4 an ELU's slope is 0. Trained networks have many such neurons, whose gradients would
// be subnormal numbers, and on Intel's processors those make an attack several times slower.
constexpr int kEluSpared = 48;

template <class T>
ADVMIMO_INLINE Activated<T> exponential_linear(T x, T alpha) {
  const Exponential<T> e = exponential<kEluSpared>(x);
  const T scale = e.scale * alpha;
  return {x > T{} ? x : multiply_add(scale, e.rest, scale - alpha),
          x > T{} ? splat<T>(1.0f) : multiply_add(scale, e.rest, scale)};
}

// The sigmoid of x, from e = exp(-|x|).
template <class T>
ADVMIMO_INLINE T logistic(T x, T e) {
  return (x > T{} ? splat<T>(1.0f) : e) / (e + 1.0f);
}

// The chance that a standard normal variable is above `size` >= 0, over exp(-size^2 / 2).
template <class T>
ADVMIMO_INLINE T scaled_normal_tail(T size) {
  // A minimax fit, to 5e-8 of the result up to a size of 7.
  const T t = 1.0f / multiply_add(size, splat<T>(0.28125f), splat<T>(1.0f));
  return t * polynomial(t, 0.0361019639f, -0.196301346f, 0.348456936f, -0.195503932f, 0.210491014f,
                        0.066848176f, 0.118113845f, 0.111793317f);
}

// An infinite slope times a gradient of 0 would be NaN. backends/scoring.py has the same stand-in.
template <class T>
ADVMIMO_INLINE T finite_slope(T slope) {
  const T large = splat<T>(6.98e12f);
  return magnitude(slope) == splat<T>(INFINITY) ? at_most(at_least(slope, -large), large) : slope;
}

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
    return exponential_linear(x, alpha);
  }
  // With alpha 1 it needs no comparison: exp(min(x, 0)) is its slope on both sides.
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply_unit(T x) {
    const Exponential<T> e = exponential<kEluSpared>(at_most(x, T{}));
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
    const T value = logistic(x, exponential(-magnitude(x)).value());
    return {value, value * (1.0f - value)};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "silu";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    const T gate = logistic(x, exponential(-magnitude(x)).value()), value = x * gate;
    return {value, multiply_add(value, 1.0f - gate, gate)};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "gelu";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    const T bell = exponential(x * x * -0.5f).value();
    const T tail = bell * scaled_normal_tail(magnitude(x)), gate = x > T{} ? 1.0f - tail : tail;
    return {x * gate, multiply_add(x * 0.398942280f, bell, gate)};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "gelu_tanh";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    // (1 + tanh(z / 2)) / 2 is the sigmoid of z, which is flat long before x^3 overflows.
    constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;
    const T near = at_most(at_least(x, splat<T>(-20.0f)), splat<T>(20.0f)), square = near * near;
    const T z = near * polynomial(square, kCubic, kLinear);
    const T gate = logistic(z, exponential(-magnitude(z)).value()), value = x * gate;
    return {value,
            multiply_add(value * (1.0f - gate), polynomial(square, 3 * kCubic, kLinear), gate)};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "selu";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    const Activated<T> unscaled = exponential_linear(x, splat<T>(1.67326324f));
    return {unscaled.value * 1.05070099f, unscaled.slope * 1.05070099f};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "softplus";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T beta) {
    const T z = x * beta, e = exponential(-magnitude(z)).value();
    return {multiply_add(logarithm_near_one(e), 1.0f / beta, z > T{} ? x : T{}), logistic(z, e)};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "hard_sigmoid";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T slope) {
    const T line = multiply_add(x, slope, splat<T>(0.5f)), one = splat<T>(1.0f);
    return {at_most(at_least(line, T{}), one), line > T{} ? (line < one ? slope : T{}) : T{}};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "hard_swish";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    const T one = splat<T>(1.0f), gate = at_most(at_least((x + 3.0f) * (1.0f / 6), T{}), one);
    const T inner = x < splat<T>(3.0f) ? polynomial(x, 1.0f / 3, 0.5f) : one;
    return {x * gate, gate > T{} ? inner : T{}};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "mish";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    // With p = 1 + exp(x), tanh(log p) = (p^2 - 1) / (p^2 + 1). Above 0 both are over exp(2 x).
    const T e = exponential(-magnitude(x)).value(), two = splat<T>(2.0f);
    const T above = x > T{} ? polynomial(e, 2.0f, 1.0f) : e * (e + two);
    const T gap = x > T{} ? two * e * e : two, below = above + gap, gate = above / below;
    return {x * gate, multiply_add(x * logistic(x, e), gap / below * (gate + 1.0f), gate)};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "softsign";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    const T below = magnitude(x) + 1.0f;
    return {x / below, 1.0f / (below * below)};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "abs";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    return {x > T{} ? x : T{} - x, x > T{} ? splat<T>(1.0f) : x < T{} ? splat<T>(-1.0f) : T{}};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "erf";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    const T square = x * x, bell = exponential(-square).value();
    const T far =
        multiply_add(bell * -2.0f, scaled_normal_tail(magnitude(x) * 1.41421356f), splat<T>(1.0f));
    const T near = x * polynomial(square, -0.000674938572f, 0.00511432991f, -0.026834618f,
                                  0.112833765f, -0.376126188f, 1.12837917f);
    return {square < splat<T>(0.5625f) ? near : x > T{} ? far : -far, bell * 1.12837917f};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "square";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    return {x * x, x + x};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "sqrt";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    const T root = square_root(x);
    return {root, finite_slope(0.5f / root)};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "exp";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    const T value = wide_exponential(x);
    return {value, finite_slope(value)};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "log";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    return {logarithm(x), finite_slope(1.0f / x)};
  }
};

template <>
struct Elementwise<ADVMIMO_NEXT> {
  static constexpr const char* name = "reciprocal";
  template <class T>
  static ADVMIMO_INLINE Activated<T> apply(T x, T) {
    const T value = 1.0f / x;
    return {value, finite_slope(-value * value)};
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
template <int kNumber = 0, int kEnd = kActivations, class Body>
ADVMIMO_INLINE void with_known(Activation kind, const Body& body) {
  if (kind == Known<kNumber>::kind) return body(Known<kNumber>{});
  if constexpr (kNumber + 1 < kEnd) with_known<kNumber + 1, kEnd>(kind, body);
}

}  // namespace advmimo
