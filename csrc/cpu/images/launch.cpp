#include "cpu/images/launch.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "cpu/arrays.h"
#include "cpu/threads.h"

namespace advmimo::cpu::images {
namespace {

// A copy has rows enough for this many sites, so that a sum's ends take little of its time.
constexpr int64_t kFewestSites = 96;
// The weights' gradient has sums of its own for each.
constexpr int64_t kMostParts = 32;
// What pooling one number costs, in multiply-adds.
constexpr double kPoolCost = 50;

// A layer's `Layout`, and its rows in parts for the threads.
class Division {
 public:
  Division(const Convolution& layer, const Kernels& kernels) : layer_(layer), kernels_(kernels) {
    const Axis &down = layer.down, &across = layer.across;
    const int64_t height = down.outputs(), width = across.outputs(), lanes = kernels.lanes;
    const int64_t line = round_up(width, lanes) + across.reach();
    const int64_t plane = line * (height + down.reach());
    for (int64_t channel = 0; channel < layer.inputs; ++channel) {
      for (int64_t y = 0; y < down.taps; ++y) {
        for (int64_t x = 0; x < across.taps; ++x) {
          terms_.push_back(channel * plane + y * down.dilation * line + x * across.dilation);
        }
      }
    }
    const int64_t sites_in_row = height * round_up(width, lanes) / lanes;
    rows_at_once_ = round_up(kFewestSites, sites_in_row) / sites_in_row;
    for (int64_t row = 0; row < rows_at_once_; ++row) {
      for (int64_t y = 0; y < height; ++y) {
        for (int64_t x = 0; x < width; x += lanes) {
          sites_.push_back({row * layer.inputs * plane + y * line + x,
                            (row * layer.outputs * height + y) * width + x,
                            std::min(lanes, width - x)});
        }
      }
    }
    layout_ = {layer.inputs,  down.inputs,    across.inputs,
               line,          plane,          down.padding * line + across.padding,
               layer.outputs, height * width, layer.outputs <= 2 ? 2 : 4,
               terms_.data(), sites_.data(),  static_cast<int64_t>(terms_.size()),
               sites_in_row};
    copies_ = round_up(layer.rows, rows_at_once_) / rows_at_once_;
  }

  const Layout& layout() const { return layout_; }
  int64_t parts() const { return std::min(copies_, kMostParts); }

  // Calls body(part, padded, rows, where their outputs begin, spare) for all rows of x.
  template <class Body>
  void run(const float* x, int threads, const Body& body) const {
    const int64_t row_in = layer_.inputs * layout_.height * layout_.width;
    const int64_t row_out = layer_.outputs * layout_.output_plane;
    std::atomic<int64_t> next{0};
    const auto work = [&](int) {
      Arrays arrays;
      float* const padded = arrays.zeros<float>(rows_at_once_ * layer_.inputs * layout_.plane);
      float* const spare = arrays.make<float>(sites_.size() * layout_.block * kernels_.lanes);
      for (int64_t part; (part = next++) < parts();) {
        const int64_t end = (part + 1) * copies_ / parts();
        for (int64_t copy = part * copies_ / parts(); copy < end; ++copy) {
          const int64_t first = copy * rows_at_once_;
          const int64_t rows = std::min(rows_at_once_, layer_.rows - first);
          kernels_.pad(layout_, x + first * row_in, rows, padded);
          body(part, padded, rows, first * row_out, spare);
        }
      }
    };
    const double multiply_adds = 1.0 * layer_.rows * row_out * layout_.term_count;
    run_on_threads(threads_for(multiply_adds, parts(), threads), work, [] {});
  }

 private:
  const Convolution layer_;
  const Kernels& kernels_;
  std::vector<int64_t> terms_;
  std::vector<Site> sites_;
  Layout layout_;
  int64_t rows_at_once_, copies_;
};

// With the weights weight(output, term).
template <class Weight>
void convolve(const Convolution& layer, const float* x, Weight weight, const float* bias,
              float* outputs, const Kernels& kernels, int threads) {
  const Division division(layer, kernels);
  const Layout& layout = division.layout();
  const int64_t block = layout.block, length = layout.term_count + 1;
  std::vector<float> packed(round_up(layer.outputs, block) * length);
  for (int64_t output = 0; output < layer.outputs; ++output) {
    float* out = &packed[output / block * block * length + output % block];
    *out = bias ? bias[output] : 0.0f;
    for (int64_t term = 0; term < layout.term_count; ++term) *(out += block) = weight(output, term);
  }
  division.run(x, threads, [&](int64_t, const float* padded, int64_t rows, int64_t at, float*) {
    kernels.convolve(layout, padded, rows, packed.data(), outputs + at);
  });
}

Axis reversed(const Axis& axis) {
  return {axis.outputs(), axis.taps, axis.dilation, axis.reach() - axis.padding};
}

// By masks, since which number wins cannot be predicted.
ADVMIMO_INLINE void pool_plane(const Pool& pool, int64_t down, int64_t across, const float* x,
                               float* outputs, int64_t* places) {
  const int64_t width = pool.width;
  for (int64_t top = 0; top + down <= pool.height; top += down) {
    for (int64_t left = 0; left + across <= width; left += across) {
      const int64_t first = top * width + left;
      int64_t best = first;
      for (int64_t y = 0; y < down; ++y) {
        for (int64_t i = y == 0; i < across; ++i) {
          const int64_t at = first + y * width + i;
          const bool wins = (x[at] > x[best]) | (x[at] != x[at]);
          best += (at - best) & -int64_t{wins};
        }
      }
      *outputs++ = x[best];
      *places++ = best;
    }
  }
}

}  // namespace

void forward(const Convolution& layer, const float* x, const float* weight, const float* bias,
             float* outputs, const Kernels& kernels, int threads) {
  const int64_t terms = layer.inputs * layer.down.taps * layer.across.taps;
  const auto as_given = [=](int64_t output, int64_t term) { return weight[output * terms + term]; };
  convolve(layer, x, as_given, bias, outputs, kernels, threads);
}

void input_gradient(const Convolution& layer, const float* output_gradient, const float* weight,
                    float* gradient, const Kernels& kernels, int threads) {
  const int64_t taps = layer.down.taps * layer.across.taps;
  const auto flipped = [&](int64_t input, int64_t term) {
    return weight[(term / taps * layer.inputs + input) * taps + taps - 1 - term % taps];
  };
  const Convolution back{layer.rows, layer.outputs, layer.inputs, reversed(layer.down),
                         reversed(layer.across)};
  convolve(back, output_gradient, flipped, nullptr, gradient, kernels, threads);
}

void weight_gradients(const Convolution& layer, const float* x, const float* output_gradient,
                      float* of_weight, float* of_bias, const Kernels& kernels, int threads) {
  const Division division(layer, kernels);
  const Layout& layout = division.layout();
  const int64_t terms = layout.term_count, size = layer.outputs * (terms + 1);
  std::vector<float> sums(std::max<int64_t>(division.parts(), 1) * size);
  division.run(x, threads,
               [&](int64_t part, const float* padded, int64_t rows, int64_t at, float* spare) {
                 kernels.add_gradients(layout, padded, rows, output_gradient + at, spare,
                                       &sums[part * size]);
               });
  for (int64_t part = 1; part < division.parts(); ++part) {
    for (int64_t i = 0; i < size; ++i) sums[i] += sums[part * size + i];
  }
  for (int64_t output = 0; output < layer.outputs; ++output) {
    std::copy_n(&sums[output * (terms + 1)], terms, of_weight + output * terms);
    of_bias[output] = sums[output * (terms + 1) + terms];
  }
}

void max_pool(const Pool& pool, const float* x, float* outputs, int64_t* places, int threads) {
  const int64_t plane = pool.height * pool.width;
  const int64_t pooled = (pool.height / pool.down) * (pool.width / pool.across);
  threads = threads_for(kPoolCost * pool.planes * plane, pool.planes, threads);
  const auto work = [&](int t) {
    for (int64_t p = pool.planes * t / threads; p < pool.planes * (t + 1) / threads; ++p) {
      const auto windows = [&](int64_t down, int64_t across) __attribute__((always_inline)) {
        pool_plane(pool, down, across, x + p * plane, outputs + p * pooled, places + p * pooled);
      };
      // Constants unroll the usual windows.
      if (pool.across == 2 && pool.down == 1) {
        windows(1, 2);
      } else if (pool.across == 2 && pool.down == 2) {
        windows(2, 2);
      } else {
        windows(pool.down, pool.across);
      }
    }
  };
  run_on_threads(threads, work, [] {});
}

}  // namespace advmimo::cpu::images
