// Standard normal floats from a stream of random bits, by the ziggurat (Marsaglia and Tsang, 2000).
// It reads the bits as NumPy's float32 sampler does, and so gives the same numbers. It is faster
// because it takes the bits in blocks, and does not branch on the sign.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/math.h"

namespace advmimo::cpu {

// The first fields of the `bitgen_t` in a NumPy bit generator's capsule.
struct BitGenerator {
  void* state;
  uint64_t (*next_uint64)(void* state);
};

class RandomWords {
 public:
  explicit RandomWords(const BitGenerator& generator) : generator_(generator) {}

  uint32_t next() {
    if (used_ == kBlock) refill();
    return words_[used_++];
  }

  // In [0, 1).
  float uniform() { return static_cast<float>(next() >> 8) * 0x1p-24f; }

 private:
  static constexpr int kBlock = 128;

  void refill() {
    for (int i = 0; i < kBlock; i += 2) {
      const uint64_t both = generator_.next_uint64(generator_.state);
      words_[i] = static_cast<uint32_t>(both);
      words_[i + 1] = static_cast<uint32_t>(both >> 32);
    }
    used_ = 0;
  }

  BitGenerator generator_;
  uint32_t words_[kBlock];
  int64_t used_ = kBlock;
};

// Strips of equal area under exp(-x² / 2). Strip 0 is the base with the tail; the rest widen.
class Ziggurat {
 public:
  Ziggurat() {
    const auto height = [](double x) { return std::exp(-x * x / 2); };
    const double tail = std::sqrt(std::acos(0.0)) * std::erfc(kTailStart / std::sqrt(2.0));
    const double area = kTailStart * height(kTailStart) + tail;
    set(0, area / height(kTailStart), kTailStart, 1);
    double width = kTailStart;
    for (int strip = kStrips - 1; strip > 0; --strip) {
      const double above = strip > 1 ? std::sqrt(-2 * std::log(area / width + height(width))) : 0;
      set(strip, width, above, height(width));
      width = above;
    }
  }

  // From the lowest bit up, a word has the strip, the sign, and the place along the strip.
  float draw(RandomWords& words) const {
    for (;;) {
      const uint32_t word = words.next(), strip = word % kStrips, place = word >> 9;
      const float x = static_cast<float>(place) * unit_[strip];
      if (__builtin_expect(place < surely_under_[strip], 1)) return with_sign(x, word >> 8);
      if (strip == 0) return with_sign(in_tail(words), place >> 8);
      const float y = floor_[strip] + words.uniform() * (floor_[strip - 1] - floor_[strip]);
      if (y < std::exp(-0.5 * x * x)) return with_sign(x, word >> 8);
    }
  }

 private:
  static constexpr int kStrips = 256;
  static constexpr double kPlaces = 1 << 23;
  // Where it must begin for the top strip to end at the peak.
  static constexpr double kTailStart = 3.654152885361009;

  void set(int strip, double width, double width_above, double floor) {
    unit_[strip] = static_cast<float>(width / kPlaces);
    surely_under_[strip] = static_cast<uint32_t>(std::lround(width_above / width * kPlaces));
    floor_[strip] = static_cast<float>(floor);
  }

  // Negative if the lowest of `bits` is set.
  static float with_sign(float x, uint32_t bits) {
    return bit_cast<float>(bit_cast<uint32_t>(x) | bits << 31);
  }

  static float in_tail(RandomWords& words) {
    for (;;) {
      const float beyond = -std::log1p(-words.uniform()) * static_cast<float>(1 / kTailStart);
      const float allowed = -std::log1p(-words.uniform());
      if (2 * allowed > beyond * beyond) return static_cast<float>(kTailStart) + beyond;
    }
  }

  float unit_[kStrips], floor_[kStrips];
  uint32_t surely_under_[kStrips];
};

// The words that are left of the last block are dropped, so no call repeats another's.
inline void fill_gaussian(const BitGenerator& generator, float* values, int64_t count) {
  static const Ziggurat ziggurat;
  RandomWords words(generator);
  for (int64_t i = 0; i < count; ++i) values[i] = ziggurat.draw(words);
}

}  // namespace advmimo::cpu
