// The Python face of these layers. backends/image_layers.py has checked every dtype and shape.
#pragma once

#include "common/arguments.h"
#include "cpu/images/launch.h"
#include "cpu/instruction_sets.h"

namespace advmimo::cpu::images {

// As name(the layer's sizes, its arrays, target).
template <class... Array, class Run>
void define(pybind11::module_& module, const char* name, Run run) {
  module.def(name, [=](const pybind11::tuple& sizes, const pybind11::tuple& addresses,
                       const Target& target) {
    Convolution c{};
    Fields(sizes).read(c.rows, c.inputs, c.outputs, c.down.inputs, c.across.inputs, c.down.taps,
                       c.across.taps, c.down.dilation, c.across.dilation, c.down.padding,
                       c.across.padding);
    const auto read_and_run = [&](Array... arrays) {
      Fields(addresses).read(arrays...);
      const Kernels& kernels = *instruction_set(target).images;
      pybind11::gil_scoped_release released;
      run(c, arrays..., kernels, target.second);
    };
    read_and_run(Array{}...);
  });
}

inline void define_layers(pybind11::module_& module) {
  using In = const float*;
  using Out = float*;
  define<In, In, In, Out>(module, "convolve", forward);
  define<In, In, Out>(module, "convolve_backward", input_gradient);
  define<In, In, Out, Out>(module, "convolution_gradients", weight_gradients);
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
