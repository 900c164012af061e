// The Python face of a training step. backends/training_kernel.py has checked every array.
#pragma once

#include "common/arguments.h"
#include "cpu/instruction_sets.h"
#include "cpu/training/launch.h"

namespace advmimo::cpu::training {

inline std::vector<Chain> read_chains(const pybind11::list& networks) {
  std::vector<Chain> chains;
  for (pybind11::handle layers : networks) {
    Chain& chain = chains.emplace_back();
    for (pybind11::handle item : layers) {
      Layer& l = chain.emplace_back();
      Fields(item).read(l.kind, l.width, l.weight, l.bias, l.trains_weight, l.trains_bias, l.mean,
                        l.variance, l.stride, l.momentum, l.epsilon, l.activation, l.parameter,
                        l.dropout);
    }
  }
  return chains;
}

// A step runs on the instruction set that it was made for.
inline void define_step(pybind11::module_& module) {
  namespace py = pybind11;
  py::class_<Step>(module, "TrainingStep", py::module_local())
      .def("tape_floats", &Step::tape_floats);
  module.def("training_step", [](const py::list& chains, int64_t rows, const Target& target) {
    return Step(read_chains(chains), rows, *instruction_set(target).training);
  });
  module.def("train_forward", [](Step& step, const py::tuple& fields, const Target& target) {
    float *x, *outputs, *tape;
    bool x_for_each;
    uint64_t seed;
    Fields(fields).read(x, x_for_each, outputs, seed, tape);
    py::gil_scoped_release released;
    step.forward(x, x_for_each, outputs, seed, tape, target.second);
  });
  module.def("train_backward", [](Step& step, uintptr_t gradient, const Target& target) {
    py::gil_scoped_release released;
    step.backward(reinterpret_cast<float*>(gradient), target.second);
  });
  module.def("train_norms", [](Step& step, int64_t views, uintptr_t norms, const Target& target) {
    py::gil_scoped_release released;
    step.squared_norms(views, reinterpret_cast<double*>(norms), target.second);
  });
  module.def("train_gradients", [](Step& step, const py::tuple& fields,
                                   const std::vector<uintptr_t>& addresses, const Target& target) {
    Records records{};
    Fields(fields).read(records.count, records.views, records.factors);
    std::vector<float*> gradients;
    for (uintptr_t address : addresses) gradients.push_back(reinterpret_cast<float*>(address));
    py::gil_scoped_release released;
    step.sum_gradients(records, gradients, target.second);
  });
}

}  // namespace advmimo::cpu::training
