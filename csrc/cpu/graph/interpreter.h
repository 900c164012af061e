// Runs a program's instructions on a few vectors of rows.
#pragma once

#include "cpu/graph/convolution.h"
#include "cpu/graph/elementwise.h"
#include "cpu/graph/normalisation.h"
#include "cpu/graph/pooling.h"
#include "cpu/graph/sparse.h"

namespace advmimo::cpu::ADVMIMO_ISA {

using Operation = void (*)(const Instruction&, Memory);

// In the order of `Kind`. A product takes all of the vectors at once.
constexpr Operation kOperations[] = {nullptr,
                                     map,
                                     gather,
                                     scatter,
                                     activate,
                                     clamp<true>,
                                     clamp<false>,
                                     take_max,
                                     max_backward,
                                     normalise,
                                     normalise_backward,
                                     softmax<false>,
                                     softmax_backward<false>,
                                     softmax<true>,
                                     softmax_backward<true>};

class Interpreter {
 public:
  // `arenas` and `tapes` have room for that many vectors of rows, one after another.
  Interpreter(const Program& program, float* arenas, float* tapes, int vectors)
      : program_(program), vectors_(vectors) {
    for (int v = 0; v < vectors; ++v) {
      memories_[v] = {reinterpret_cast<Vector*>(arenas) + v * program.arena_size,
                      reinterpret_cast<Vector*>(tapes) + v * program.tape_size};
    }
  }

  Vector* at(int vector, Place place) const { return memories_[vector][place]; }
  void forward() const { run(program_.forward, program_.backward); }
  void backward() const { run(program_.backward, program_.end); }

 private:
  void run(const Instruction* step, const Instruction* end) const {
    for (; step < end; ++step) {
      if (step->kind == Kind::kProduct) {
        if (!multiply_sparsely(*step, memories_, vectors_)) convolve(*step, memories_, vectors_);
        continue;
      }
      for (int v = 0; v < vectors_; ++v) {
        kOperations[static_cast<int>(step->kind)](*step, memories_[v]);
      }
    }
  }

  const Program& program_;
  const int vectors_;
  Memory memories_[kVectors];
};

}  // namespace advmimo::cpu::ADVMIMO_ISA
