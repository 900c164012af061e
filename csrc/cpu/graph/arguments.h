// Python tuples to a packed program. backends/program/compiled.py writes them.
#pragma once

#include <memory>

#include "common/arguments.h"
#include "cpu/graph/packed_program.h"

namespace advmimo::cpu {

inline Instruction read_instruction(pybind11::handle item, PackedProgram& owner) {
  Instruction s{};
  pybind11::object product;
  Fields fields(item);
  fields.read(s.kind, s.ending);
  for (Place* place : {&s.source, &s.result, &s.addend, &s.saved, &s.other}) {
    fields.read(place->offset, place->on_tape);
  }
  fields.read(s.size, s.table, s.entries, s.window, s.centre, s.scale, s.shift, s.activation,
              s.parameter, s.second_parameter, product);
  owner.multiply_adds += kOtherCost * (s.size + static_cast<double>(s.entries) * s.window);
  if (product.is_none()) {
    for (const float* constants : {s.centre, s.scale, s.shift}) {
      owner.finite &= all_finite(constants, s.table ? s.entries : s.size);
    }
    return s;
  }
  Convolution c{};
  Fields more(product);
  more.read(c.weight, c.input_gain, c.output_gain, c.inputs, c.outputs, c.groups, c.transposed);
  for (Axis& a : c.axes) more.read(a.inputs, a.outputs, a.taps, a.stride, a.dilation, a.padding);
  s.product = pack_product(c, s.shift, owner);
  if (c.groups == 1) s.product.sparse = pack_sparse_product(s, owner);
  return s;
}

inline std::unique_ptr<PackedProgram> read_program(const pybind11::list& instructions,
                                                   const pybind11::tuple& header,
                                                   const Kernels& kernels) {
  auto packed = std::make_unique<PackedProgram>();
  packed->kernels = &kernels;
  for (pybind11::handle item : instructions) {
    packed->instructions.push_back(read_instruction(item, *packed));
  }
  Program& p = packed->program;
  Fields fields(header);
  int64_t forward_count;
  fields.read(forward_count, p.inputs, p.outputs, p.arena_size, p.tape_size);
  for (Place* place : {&p.input, &p.output, &p.output_gradient, &p.input_gradient}) {
    fields.read(place->offset, place->on_tape);
  }
  p.forward = packed->instructions.data();
  p.backward = p.forward + forward_count;
  p.end = p.forward + packed->instructions.size();
  p.vectors = best_vectors(*packed);
  return packed;
}

}  // namespace advmimo::cpu
