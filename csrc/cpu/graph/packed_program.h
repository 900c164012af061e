// A program with its convolutions planned and its weights packed for one instruction set.
#pragma once

#include <utility>
#include <vector>

#include "cpu/arrays.h"
#include "cpu/graph/program.h"
#include "cpu/kernels.h"

namespace advmimo::cpu {

// What a number of any instruction costs beside its products, in multiply-adds.
constexpr double kOtherCost = 4;

// Tables and the constants of maps are not copied: whoever made the instructions keeps them.
struct PackedProgram {
  const Kernels* kernels;
  Program program;
  std::vector<Instruction> instructions;
  Arrays arrays;
  double multiply_adds = 0;       // for one row, in both directions
  double lone_multiply_adds = 0;  // those at pixels too few to fill a block, as a dense layer's one
  bool finite = true;
  // The pass kernel's arenas and spare tapes for each thread, kept since fresh pages are slow.
  std::vector<std::pair<float*, float*>> memories;
};

// `bias` has a number for each channel of the result, or is null.
PackedProduct pack_product(const Convolution& convolution, const float* bias, PackedProgram& owner);

// Of a packed product with one group, which follows the instructions that `owner` has so far.
SparseProduct pack_sparse_product(const Instruction& step, PackedProgram& owner);

// How many vectors of rows to run together.
int best_vectors(const PackedProgram& packed);

}  // namespace advmimo::cpu
