// The Python face of these layers. backends/image_layers.py has checked every dtype and shape.
#pragma once

#include <utility>

#include "common/arguments.h"
#include "cpu/images/launch.h"

namespace advmimo::cpu::images {

// The instruction set, and the most threads to use.
using Target = std::pair<std::string, int>;
using KernelsFor = const Kernels& (*)(const Target&);

// As name(the layer's sizes, its arrays, target).
template <class... Array, class Run>
void define(pybind11::module_& module, const char* name, KernelsFor kernels_for, Run run) {
  module.def(name, [=](const pybind11::tuple& sizes, const pybind11::tuple& addresses,
                       const Target& target) {
    Convolution c{};
    Fields(sizes).read(c.rows, c.inputs, c.outputs, c.down.inputs, c.across.inputs, c.down.taps,
                       c.across.taps, c.down.dilation, c.across.dilation, c.down.padding,
                       c.across.padding);
    const auto read_and_run = [&](Array... arrays) {
      Fields(addresses).read(arrays...);
      const Kernels& kernels = kernels_for(target);
      pybind11::gil_scoped_release released;
      run(c, arrays..., kernels, target.second);
    };
    read_and_run(Array{}...);
  });
}

inline void define_layers(pybind11::module_& module, KernelsFor kernels_for) {
  using In = const float*;
  using Out = float*;
  define<In, In, In, Out>(module, "convolve", kernels_for, forward);
  define<In, In, Out>(module, "convolve_backward", kernels_for, input_gradient);
  define<In, In, Out, Out>(module, "convolution_gradients", kernels_for, weight_gradients);
  module.def("max_pool", [](const pybind11::tuple& sizes, const pybind11::tuple& addresses,
                            const Target& target) {
    Pool pool{};
    In x;
    Out outputs;
    int64_t* places;
    Fields(sizes).read(pool.planes, pool.height, pool.width, pool.down, pool.across);
    Fields(addresses).read(x, outputs, places);
    pybind11::gil_scoped_release released;
    max_pool(pool, x, outputs, places, target.second);
  });
}

}  // namespace advmimo::cpu::images
