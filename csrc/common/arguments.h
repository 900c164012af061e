// Python tuples to jobs. backends/native.py has checked every dtype, shape and device.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "common/activations.h"
#include "common/job.h"

namespace advmimo {

// Reads a tuple's items in order, as the types of the fields that they fill.
class Fields {
 public:
  explicit Fields(pybind11::handle tuple) : tuple_(tuple.cast<pybind11::tuple>()) {}

  template <class... Field>
  void read(Field&... fields) {
    (read_one(fields), ...);
  }

 private:
  pybind11::object next() { return tuple_[index_++]; }

  template <class Field>
  void read_one(Field& field) {
    if constexpr (std::is_pointer_v<Field>) {
      field = reinterpret_cast<Field>(next().cast<uintptr_t>());
    } else if constexpr (std::is_enum_v<Field>) {
      field = static_cast<Field>(next().cast<int32_t>());
    } else {
      field = next().cast<Field>();
    }
  }

  void read_one(Activation& activation) {
    const auto name = next().cast<std::string>();
    const int number = activation_number(name);
    if (number == kActivations) throw std::invalid_argument("no kernel for " + name);
    activation = static_cast<Activation>(number);
  }

  template <class Number>
  void read_one(Operand<Number>& operand) {
    Fields(next()).read(operand.data, operand.row_stride, operand.feature_stride, operand.constant);
  }

  pybind11::tuple tuple_;
  size_t index_ = 0;
};

// A LoopJob and the arrays that it points to.
class LoopArguments {
 public:
  LoopArguments(const pybind11::list& layers, const pybind11::list& networks,
                const pybind11::list& groups, const pybind11::tuple& search,
                const pybind11::tuple& outcome) {
    for (pybind11::handle item : layers) {
      Layer& l = layers_.emplace_back();
      Fields(item).read(l.weight, l.bias, l.inputs, l.outputs, l.activation, l.parameter);
    }
    for (pybind11::handle item : networks) {
      Network& n = networks_.emplace_back();
      Fields(item).read(n.input_shift, n.first_layer, n.layers);
    }
    for (pybind11::handle item : groups) {
      Group& g = groups_.emplace_back();
      Fields(item).read(g.first_network, g.networks, g.outputs, g.objective, g.data, g.threshold);
    }
    Search& s = search_;
    Float64Rows& f = float64_rows_;
    Fields(search).read(s.x, s.start, s.rows, s.width, s.steps, s.eps, s.low, s.high, s.step_size,
                        s.decay, s.momentum, s.early_stop, s.coarse_restarts, s.schedule,
                        s.restarts, norm_, f.x, f.start, f.x_adv, f.low, f.high, s.points_only,
                        s.coarse);
    Outcome& o = outcome_;
    Fields(outcome).read(o.x_adv, o.value, o.success, o.broken, o.stuck);
  }

  LoopJob job() const {
    return {layers_.data(),
            networks_.data(),
            groups_.data(),
            static_cast<int32_t>(layers_.size()),
            static_cast<int32_t>(groups_.size()),
            search_,
            outcome_,
            norm_,
            float64_rows_};
  }

 private:
  std::vector<Layer> layers_;
  std::vector<Network> networks_;
  std::vector<Group> groups_;
  Search search_{};
  Outcome outcome_{};
  Norm norm_{};
  Float64Rows float64_rows_{};
};

template <class Number>
StepJob<Number> step_job(const pybind11::tuple& fields) {
  StepJob<Number> j{};
  Fields(fields).read(j.x, j.gradient, j.momentum, j.low, j.high, j.value, j.broken, j.rows,
                      j.width, j.step_size, j.decay, j.threshold, j.early_stop);
  return j;
}

}  // namespace advmimo
