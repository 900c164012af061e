// Owns arrays that begin on a cache line. Each is its own allocation, so that ASan guards each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

namespace advmimo::cpu {

class Arrays {
 public:
  template <class Number>
  Number* make(int64_t count) {
    std::unique_ptr<void, Free> array(::operator new(count * sizeof(Number), kAlignment));
    return static_cast<Number*>(arrays_.emplace_back(std::move(array)).get());
  }

  template <class Number>
  Number* zeros(int64_t count) {
    Number* array = make<Number>(count);
    std::fill_n(array, count, Number{});
    return array;
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(void* array) const { ::operator delete(array, kAlignment); }
  };
  std::vector<std::unique_ptr<void, Free>> arrays_;
};

}  // namespace advmimo::cpu
