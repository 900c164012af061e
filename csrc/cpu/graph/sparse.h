// A program's dense layers on the sparse products.
#pragma once

#include "cpu/graph/memory.h"
#include "cpu/sparse_product.h"

namespace advmimo::cpu::ADVMIMO_ISA {

// False if it leaves the instruction to `convolve`.
inline bool multiply_sparsely(const Instruction& step, const Memory* memories, int vectors) {
  const SparseProduct& sparse = step.product.sparse;
  if (!sparse.panels && !sparse.transposed_panels) return false;
  Columns in{{}, 1, vectors};
  Ends ends[kVectors] = {};
  for (int v = 0; v < vectors; ++v) {
    in.starts[v] = memories[v][step.source] + sparse.first_input;
    ends[v] = ends_of(step, memories[v]);
  }
  const Vector leak = splat<Vector>(step.parameter);
  const auto finish_with = [&ends, leak, first = sparse.first_output](auto ending) {
    return [&ends, leak, first](int64_t j, int v, Vector sum) {
      if (ends[v].addend) sum += ends[v].addend[first + j];
      ends[v].template finish<decltype(ending)::value>(first + j, sum, leak);
    };
  };
  if (sparse.transposed_panels) {
    return pull_back_to_live(
        sparse.transposed_panels, in, sparse.results, sparse.terms,
        [&](int64_t j, int v) { return ends[v].masks()[sparse.first_output + j] != Mask{}; },
        finish_with(KnownEnding<Ending::kRectifyBackward>{}));
  }
  bool done = false;
  with_ending(step.ending, [&](auto ending) {
    done = multiply_sparse_inputs(sparse.panels, in, sparse.terms, sparse.results,
                                  finish_with(ending));
  });
  return done;
}

}  // namespace advmimo::cpu::ADVMIMO_ISA
