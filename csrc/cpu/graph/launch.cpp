#include "cpu/graph/launch.h"

#include <algorithm>
#include <atomic>

#include "cpu/threads.h"

namespace advmimo::cpu {
namespace {

int64_t vectors_of(const PackedProgram& packed, int64_t rows) {
  return round_up(rows, packed.kernels->lanes) / packed.kernels->lanes;
}

}  // namespace

int64_t tape_floats(const PackedProgram& packed, int64_t rows, int64_t budget) {
  const int64_t each = packed.program.tape_size * packed.kernels->lanes;
  const int64_t vectors = vectors_of(packed, rows), fit = budget / (each * int64_t{sizeof(float)});
  return each * std::min(vectors, fit);
}

bool run_pass(PackedProgram& packed, PassJob job, int64_t tape_floats, int threads,
              const std::function<bool()>& interrupted) {
  const Program& program = packed.program;
  const int lanes = packed.kernels->lanes;
  const int64_t vectors = vectors_of(packed, job.rows);
  job.taped_vectors = tape_floats / (program.tape_size * lanes);
  threads = threads_for(packed.multiply_adds / 2 * vectors * lanes, vectors, threads);
  // Of nearly one size, and the same number for each thread.
  const int64_t fewest_parts = round_up(vectors, program.vectors) / program.vectors;
  const int64_t parts = std::min(vectors, round_up(fewest_parts, threads));
  auto& memories = packed.memories;
  while (memories.size() < static_cast<size_t>(threads)) {
    memories.emplace_back(packed.arrays.make<float>(program.arena_size * program.vectors * lanes),
                          packed.arrays.make<float>(program.tape_size * program.vectors * lanes));
  }
  Watch watch(interrupted);
  std::atomic<int64_t> next{0};
  const auto work = [&](int t) {
    const auto pass = [&](int64_t first, int64_t end) {
      if (first == end) return;
      packed.kernels->pass_rows(program, job, first, static_cast<int>(end - first),
                                memories[t].first, memories[t].second);
    };
    for (int64_t part; !watch.cancelled() && (part = next++) < parts;) {
      const int64_t first = part * vectors / parts, end = (part + 1) * vectors / parts;
      const int64_t untaped = std::clamp(job.taped_vectors, first, end);
      pass(first, untaped);
      pass(untaped, end);
    }
  };
  run_on_threads(threads, work, [&] { watch.cancelled(); });
  return !watch.cancelled();
}

}  // namespace advmimo::cpu
