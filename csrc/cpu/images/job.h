// Convolutions of few channels, and max pools, on images as torch holds them: [rows, channels,
// height, width]. Pixels lie along the lanes, so that few channels waste none.
#pragma once

#include <cstdint>

namespace advmimo::cpu::images {

// With a stride of 1, output o reads input o - padding + tap * dilation.
struct Axis {
  int64_t inputs, taps, dilation, padding;

  int64_t reach() const { return (taps - 1) * dilation; }
  int64_t outputs() const { return inputs + 2 * padding - reach(); }
};

// Its weights are [outputs, inputs, taps down, taps across].
struct Convolution {
  int64_t rows, inputs, outputs;
  Axis down, across;
};

// Windows that touch, and do not overlap. What fills no window is left out.
struct Pool {
  int64_t planes, height, width, down, across;
};

// One vector of output pixels, in the first channel.
struct Site {
  int64_t input, output;  // in the padded copy of some rows, and in their outputs
  int64_t pixels;         // fewer than a vector at the end of a line
};

// A thread works on a padded copy of a few rows at a time, whose margins stay 0.
struct Layout {
  int64_t inputs, height, width;  // of a row
  int64_t line, plane, origin;    // of its copy: two strides, and the first pixel
  int64_t outputs, output_plane;
  int block;             // output channels that are computed together, 2 or 4
  const int64_t* terms;  // how far each weight's input lies past a site's
  const Site* sites;     // row by row
  int64_t term_count, sites_in_row;
};

struct Kernels {
  int lanes;
  void (*pad)(const Layout&, const float* x, int64_t rows, float* padded);
  // `weights` is [blocks][bias, then terms][block].
  void (*convolve)(const Layout&, const float* padded, int64_t rows, const float* weights,
                   float* outputs);
  // Adds to `sums` [outputs][terms, then bias]. `spare` holds `block` vectors for each site.
  void (*add_gradients)(const Layout&, const float* padded, int64_t rows,
                        const float* output_gradient, float* spare, float* sums);
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

}  // namespace advmimo::cpu::images
