// A program as the two kernels use it: for a tile of the whole loop, and for rows from torch.
#pragma once

#include "cpu/graph/interpreter.h"
#include "cpu/kernels.h"
#include "cpu/transpose.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// What `DensePass` is to a dense chain.
template <int kUsed>
class GraphPass {
 public:
  GraphPass(const LoopWork& work, int network)
      : scratch_(work.scratch),
        program_(*work.programs[network]),
        interpreter_(program_, scratch_.arenas, scratch_.tapes, kUsed) {}

  // Returns the outputs, which the caller replaces by the objective's gradient.
  Feature* forward() {
    put(scratch_.x, program_.inputs, program_.input);
    interpreter_.forward();
    take(program_.output, program_.outputs, scratch_.front, false);
    return features(scratch_.front);
  }

  // Writes the input gradient to the scratch, or adds it to that of the group's earlier networks.
  void backward(bool add) {
    put(scratch_.front, program_.outputs, program_.output_gradient);
    interpreter_.backward();
    take(program_.input_gradient, program_.inputs, scratch_.gradient, add);
  }

 private:
  void put(float* array, int64_t width, Place place) const {
    const Feature* tile = features(array);
    for (int v = 0; v < kUsed; ++v) {
      Vector* values = interpreter_.at(v, place);
      for (int64_t i = 0; i < width; ++i) values[i] = tile[i][v];
    }
  }

  void take(Place place, int64_t width, float* array, bool add) const {
    Feature* tile = features(array);
    for (int v = 0; v < kUsed; ++v) {
      const Vector* values = interpreter_.at(v, place);
      for (int64_t i = 0; i < width; ++i) tile[i][v] = add ? tile[i][v] + values[i] : values[i];
    }
  }

  const Scratch& scratch_;
  const Program& program_;
  const Interpreter interpreter_;
};

// Runs `vectors` vectors of the job's rows, from the vector `first` on. Either all have a tape of
// their own, or none.
inline void pass_rows(const Program& program, const PassJob& job, int64_t first, int vectors,
                      float* arenas, float* spare_tapes) {
  const bool taped = first < job.taped_vectors, backward = job.output_gradient;
  float* tapes = taped ? job.tapes + first * program.tape_size * kLanes : spare_tapes;
  const Interpreter interpreter(program, arenas, tapes, vectors);
  const auto each_vector = [&](Place place, int64_t width, auto move) {
    for (int v = 0; v < vectors; ++v) {
      const int64_t row = (first + v) * kLanes;
      const int count = static_cast<int>(at_most<int64_t>(job.rows - row, kLanes));
      move(row * width, count, width, interpreter.at(v, place));
    }
  };
  const auto from = [](const float* rows) {
    return [=](int64_t at, int count, int64_t width, Vector* lanes) {
      rows_to_lanes(rows + at, count, width, lanes);
    };
  };
  const auto to_result = [&](int64_t at, int count, int64_t width, const Vector* lanes) {
    lanes_to_rows(lanes, count, width, job.result + at);
  };
  if (!(backward && taped)) {
    each_vector(program.input, program.inputs, from(job.x));
    interpreter.forward();
  }
  if (!backward) return each_vector(program.output, program.outputs, to_result);
  each_vector(program.output_gradient, program.outputs, from(job.output_gradient));
  interpreter.backward();
  each_vector(program.input_gradient, program.inputs, to_result);
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
