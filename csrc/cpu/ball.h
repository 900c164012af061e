// A tile's rows under the L2 norm: steps of steepest ascent, clamped to the box and then scaled
// into the ball |offset / eps| <= 1. See region.h; the twin is `Projector` in
// backends/reference.py.
//
// The iterate is the offset from the centre, in double, where steps too short for a float add up.
#pragma once

#include "common/ball_rules.h"
#include "cpu/region.h"

namespace advmimo::cpu::ADVMIMO_ISA {

class Ball {
 public:
  explicit Ball(const LoopWork& work)
      : scratch_(work.scratch),
        own_(work.scratch.ball),
        search_(work.job->search),
        exact_(work.job->float64_rows),
        x_adv_(work.job->outcome.x_adv) {}

  void load(int64_t row, int lane) {
    for (int first = 0; first < search_.width; first += kLoadChunk) {
      const Limits limits(search_, row, first);
      for (int i = 0; i < limits.count; ++i) {
        const int feature = first + i;
        const int64_t at = row * search_.width + feature;
        const double centre = exact_.x ? exact_.x[at] : search_.x[at], eps = limits.eps[i];
        const double low = exact_.x ? exact_.low.at(row, feature) : limits.low[i];
        const double high = exact_.x ? exact_.high.at(row, feature) : limits.high[i];
        cell(own_.centre, feature, lane) = centre;
        cell(own_.eps, feature, lane) = eps;
        cell(own_.low, feature, lane) = -room_above(-centre, eps, -low);
        cell(own_.high, feature, lane) = room_above(centre, eps, high);
        cell(scratch_.step_size, feature, lane) = limits.step_size[i];
      }
    }
  }

  void go_to_start(int64_t index, int lane) {
    if (exact_.x) return go_to(start_of(search_, exact_.x, exact_.start, index), lane);
    go_to(start_of(search_, search_.x, search_.start, index), lane);
  }

  template <class Share>
  void go_to_shares(Share share, int lane) {
    for (int i = 0; i < search_.width; ++i) {
      const double low = cell(own_.low, i, lane), high = cell(own_.high, i, lane);
      cell(own_.offset, i, lane) = project(low + share(i) * (high - low), low, high);
    }
  }

  // A row whose direction is 0, or is not finite, stays where it is.
  template <int kUsed>
  void step(const Feature* direction, const Vector* scales) {
    const Floats* gradient = reinterpret_cast<const Floats*>(direction);
    const Floats* size = reinterpret_cast<const Floats*>(scratch_.step_size);
    const Doubles *eps = parts(own_.eps), *low = parts(own_.low), *high = parts(own_.high);
    Doubles* offset = parts(own_.offset);
    // The square of a float neither vanishes nor overflows in double.
    Doubles gains[2 * kUsed] = {};
    each_part<kUsed>([&](int64_t at, int part) {
      const Doubles scaled = widen(gradient[at]) * eps[at];
      gains[part] += scaled * scaled;
    });
    for (int lane = 0; lane < kUsed * kLanes; ++lane) {
      const double square = gains[lane / kHalf][lane % kHalf];
      gains[lane / kHalf][lane % kHalf] =
          square > 0 ? scales[lane / kLanes][lane % kLanes] / sqrt(square) : 0;
    }
    each_part<kUsed>([&](int64_t at, int part) {
      const Doubles change = widen(gradient[at]) * eps[at] * gains[part] * widen(size[at]);
      offset[at] = project(offset[at] + (change == change ? change : Doubles{}), low[at], high[at]);
    });
  }

  // It changes nothing the second time, so a row does not feel another's change of start.
  template <int kUsed>
  void settle() {
    const Doubles *eps = parts(own_.eps), *centre = parts(own_.centre);
    Doubles* offset = parts(own_.offset);
    Floats* x = reinterpret_cast<Floats*>(scratch_.x);
    Doubles factors[2 * kUsed] = {};
    each_part<kUsed>([&](int64_t at, int part) {
      const Doubles share = eps[at] > Doubles{} ? offset[at] / eps[at] : Doubles{};
      factors[part] += share * share;
    });
    for (int lane = 0; lane < kUsed * kLanes; ++lane) {
      const double norm = sqrt(factors[lane / kHalf][lane % kHalf]);
      factors[lane / kHalf][lane % kHalf] = factor_into_ball(norm);
    }
    const bool is_float64 = exact_.x;
    each_part<kUsed>([&](int64_t at, int part) {
      const Doubles inside = offset[at] *= factors[part];
      x[at] = is_float64 ? narrow(centre[at] + inside) : floats_within(centre[at], inside);
    });
  }

  bool is_free(int feature, int lane) const {
    return cell(own_.low, feature, lane) < cell(own_.high, feature, lane);
  }

  void move(int from, int to) {
    copy_lane(from, to, search_.width, own_.offset, own_.centre, own_.eps, own_.low, own_.high,
              scratch_.step_size);
  }

  void write(int64_t index, int lane) const {
    const int64_t first = index * search_.width;
    if (exact_.x) {
      for (int i = 0; i < search_.width; ++i) {
        exact_.x_adv[first + i] =
            double_within(cell(own_.centre, i, lane), cell(own_.offset, i, lane));
      }
    } else {
      for (int i = 0; i < search_.width; ++i) x_adv_[first + i] = cell(scratch_.x, i, lane);
    }
  }

 private:
  // Half of a Vector's rows, in either precision.
  using Doubles = VectorOf<double>::Type;
  typedef float Floats __attribute__((vector_size(ADVMIMO_VECTOR_BYTES / 2)));
  static constexpr int kHalf = kLanes / 2;

  static Doubles* parts(double* array) { return reinterpret_cast<Doubles*>(array); }

  static ADVMIMO_INLINE Doubles widen(Floats values) {
#if defined(__AVX2__) && ADVMIMO_VECTOR_BYTES == 32
    return _mm256_cvtps_pd(values);  // GCC would convert each half, and join them
#else
    return __builtin_convertvector(values, Doubles);
#endif
  }

  static ADVMIMO_INLINE Floats narrow(Doubles values) {
    return __builtin_convertvector(values, Floats);
  }

  // Calls body(place in an array, which of a feature's parts) for all that hold rows.
  template <int kUsed, class Body>
  ADVMIMO_INLINE void each_part(const Body& body) const {
    for (int64_t i = 0, width = search_.width; i < width; ++i) {
      ADVMIMO_UNROLL for (int part = 0; part < 2 * kUsed; ++part) {
        body(i * 2 * kVectors + part, part);
      }
    }
  }

  static ADVMIMO_INLINE Floats floats_within(Doubles centre, Doubles offset) {
    return narrow(toward_centre(widen(narrow(centre + offset)), centre, offset));
  }

  template <class Number>
  void go_to(const Number* point, int lane) {
    for (int i = 0; i < search_.width; ++i) {
      cell(own_.offset, i, lane) = project(point[i] - cell(own_.centre, i, lane),
                                           cell(own_.low, i, lane), cell(own_.high, i, lane));
    }
  }

  const Scratch scratch_;
  const BallScratch own_;
  const Search search_;
  const Float64Rows exact_;
  float* const x_adv_;
};

}  // namespace advmimo::cpu::ADVMIMO_ISA
