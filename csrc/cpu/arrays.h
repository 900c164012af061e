// Owns arrays that begin on a cache line. Each is its own allocation, so that ASan guards each.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "common/math.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace advmimo::cpu {

constexpr uint32_t kExponentBits = 0x7f800000;

// Also of a null array.
inline bool all_finite(const float* values, int64_t count) {
  uint32_t bad = 0;
  for (int64_t i = 0; values && i < count; ++i) {
    bad |= (bit_cast<uint32_t>(values[i]) & kExponentBits) == kExponentBits;
  }
  return !bad;
}

// Weight decay leaves the weights of unused neurons subnormal, and Intel's processors multiply
// those dozens of times slower. The bounds allow for a processor that takes them as 0.
inline void flush_subnormals(float* weights, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = bit_cast<uint32_t>(weights[i]);
    weights[i] = bit_cast<float>(bits & kExponentBits ? bits : 0);
  }
}

class Arrays {
 public:
  // Aligned by hand: an aligned `new` is slow enough to show in a call on one row.
  template <class Number>
  Number* make(int64_t count) {
    const size_t bytes = count * sizeof(Number);
    size_t room = bytes + kAlignment;
    std::unique_ptr<std::byte[]> owned(new std::byte[room]);
    void* array = owned.get();
    std::align(kAlignment, bytes, array, room);
#ifdef __SANITIZE_ADDRESS__
    ASAN_POISON_MEMORY_REGION(owned.get(), bytes + kAlignment);
    ASAN_UNPOISON_MEMORY_REGION(array, bytes);
#endif
    arrays_.push_back(std::move(owned));
    return static_cast<Number*>(array);
  }

  template <class Number>
  Number* zeros(int64_t count) {
    Number* array = make<Number>(count);
    std::fill_n(array, count, Number{});
    return array;
  }

 private:
  static constexpr size_t kAlignment = 64;
  std::vector<std::unique_ptr<std::byte[]>> arrays_;
};

}  // namespace advmimo::cpu
