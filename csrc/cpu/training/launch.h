// Lays out a training step's tape, and shares its work among threads.
#pragma once

#include <vector>

#include "cpu/training/job.h"

namespace advmimo::cpu::training {

// From a kInput layer to a kOutput layer.
using Chain = std::vector<Layer>;

// One batch through some networks, whose outputs are [rows, chains, width]. The methods are called
// in this order; `backward` once, and the last two as often as wanted.
class Step {
 public:
  Step(std::vector<Chain> chains, int64_t rows, const Kernels& kernels);

  int64_t tape_floats() { return lay_out(nullptr); }

  // `x` is [rows, width], or [rows, chains, width] if each chain has its own. `tape` begins on a
  // cache line, and must last as long as the step is used.
  void forward(float* x, bool x_for_each, float* outputs, uint64_t seed, float* tape, int threads);
  void backward(float* output_gradient, int threads);
  // Neither records nor factors have a meaning with a batch norm.
  void squared_norms(int64_t views, double* norms, int threads) const;
  // `gradients` has an array for each weight and then bias that trains, in the layers' order.
  void sum_gradients(const Records& records, const std::vector<float*>& gradients, int threads);

 private:
  // Layers of one chain that a thread takes some rows and panels through, without waiting.
  struct Task {
    const Layer *first, *end;
    Range rows, panels;
  };

  int64_t lay_out(float* tape);
  int64_t panels(const Layer& layer) const;
  int threads_to_use(int available) const;
  void point_outputs_at(float* rows);
  std::vector<std::vector<Task>> stages(int threads) const;

  std::vector<Chain> chains_;
  const int64_t rows_;
  const Kernels& kernels_;
};

}  // namespace advmimo::cpu::training
