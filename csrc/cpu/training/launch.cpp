#include "cpu/training/launch.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <utility>

#include "common/math.h"
#include "cpu/threads.h"

namespace advmimo::cpu::training {
namespace {

// A tile stays in the second cache. With too few rows it would wait for the weights.
constexpr int64_t kLeastTileRows = 12, kMostTileRows = 66;
// One task's part of a weight's gradient.
constexpr int64_t kTaskOutputs = 64, kTaskInputs = 256;
constexpr int64_t kTaskRecords = 64;
constexpr int64_t kLineFloats = 16;

int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

bool trains(const Layer& layer) { return layer.trains_weight || layer.trains_bias; }

// Backward ends at this layer.
const Layer* first_trained(const Layer* layer) {
  while (layer->kind != Kind::kInput) --layer;
  while (layer->kind != Kind::kOutput && !trains(*layer)) ++layer;
  return layer;
}

template <class Work>
void share_out(size_t tasks, int threads, const Work& work) {
  std::atomic<size_t> next{0};
  const auto take_tasks = [&](int) {
    for (size_t task; (task = next++) < tasks;) work(task);
  };
  run_on_threads(static_cast<int>(std::clamp<size_t>(tasks, 1, threads)), take_tasks, [] {});
}

}  // namespace

Step::Step(std::vector<Chain> chains, int64_t rows, const Kernels& kernels)
    : chains_(std::move(chains)), rows_(rows), kernels_(kernels) {}

int64_t Step::panels(const Layer& layer) const { return parts_of(layer.width, kernels_.panel); }

int64_t Step::lay_out(float* tape) {
  int64_t used = 0;
  const auto take = [&](int64_t floats) {
    const int64_t at = std::exchange(used, used + round_up(floats, kLineFloats));
    return tape ? tape + at : nullptr;
  };
  // With a power of two between them, a row's panels would share one set of the cache.
  const int64_t panel_stride = round_up(rows_, 16) + 6;
  int64_t largest_weights = 0;
  for (Chain& chain : chains_) {
    for (Layer* layer = chain.data(); layer < &chain.back(); ++layer) {
      const int64_t padded = panels(*layer) * kernels_.panel;
      layer->panel_stride = panel_stride;
      layer->has_slopes = layer->activation != Activation::kNone || layer->dropout > 0;
      layer->values = take(padded * panel_stride);
      // The last values have been copied out by the time that their deltas come.
      const bool has_own_deltas =
          layer->has_slopes || (layer >= first_trained(layer) && layer + 1 < &chain.back());
      layer->deltas = has_own_deltas ? take(padded * panel_stride) : layer->values;
      if (layer->kind == Kind::kBatchNorm) {
        layer->batch_mean = take(padded);
        layer->batch_scale = take(padded);
      } else if (layer->kind == Kind::kDense) {
        const int64_t backward = panels(layer[-1]) * kernels_.panel * layer->width;
        layer->forward_weights = take(padded * layer[-1].width);
        layer->backward_weights = layer > first_trained(layer) ? take(backward) : nullptr;
        largest_weights = std::max<int64_t>({largest_weights, layer->width, layer[-1].width});
      }
    }
  }
  // The product fetches a panel ahead.
  return used + 2 * largest_weights * kernels_.panel;
}

int Step::threads_to_use(int available) const {
  double weights = 0;
  for (const Chain& chain : chains_) {
    for (const Layer& layer : chain) {
      if (layer.kind == Kind::kDense) weights += 1.0 * layer.width * (&layer - 1)->width;
    }
  }
  return threads_for(weights * rows_, available, available);
}

void Step::point_outputs_at(float* rows) {
  for (size_t at = 0; at < chains_.size(); ++at) {
    Layer& output = chains_[at].back();
    output.outside = rows_ ? rows + at * output.width : nullptr;
    output.outside_stride = chains_.size() * output.width;
  }
}

// Tiles of rows go through every layer up to a batch norm, which needs them all and is shared out
// by panels. So a network without one has a single stage.
std::vector<std::vector<Step::Task>> Step::stages(int threads) const {
  const int sharers = threads / std::gcd<int>(threads, chains_.size());
  const int64_t fewest = parts_of(rows_, kMostTileRows);
  const int64_t tiles = std::min(round_up(fewest, sharers), parts_of(rows_, kLeastTileRows));
  std::vector<std::vector<Task>> stages;
  for (const Chain& chain : chains_) {
    const Layer* const end = &chain.back() + 1;
    size_t stage = 0;
    for (const Layer* first = chain.data(); first < end; stage += 2) {
      const Layer* const norm = std::find_if(
          first, end, [](const Layer& layer) { return layer.kind == Kind::kBatchNorm; });
      stages.resize(std::max(stages.size(), stage + 2));
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const Range rows{tile * rows_ / tiles, (tile + 1) * rows_ / tiles};
        stages[stage].push_back({first, norm, rows, {0, INT64_MAX}});
      }
      if (norm == end) break;
      for (int64_t panel = 0; panel < panels(*norm); ++panel) {
        stages[stage + 1].push_back({norm, norm + 1, {0, rows_}, {panel, panel + 1}});
      }
      first = norm + 1;
    }
  }
  return stages;
}

void Step::forward(float* x, bool x_for_each, float* outputs, uint64_t seed, float* tape,
                   int threads) {
  lay_out(tape);
  point_outputs_at(outputs);
  if (!rows_) return;
  std::vector<std::pair<const Layer*, int64_t>> weights;
  for (size_t at = 0; at < chains_.size(); ++at) {
    Layer& input = chains_[at].front();
    input.outside = x + (x_for_each ? at * input.width : 0);
    input.outside_stride = (x_for_each ? chains_.size() : 1) * input.width;
    for (Layer& layer : chains_[at]) {
      layer.key = subkey(subkey(subkey(seed, 0), at), &layer - &input);
      for (int64_t panel = 0; layer.kind == Kind::kDense && panel < panels(layer); ++panel) {
        weights.emplace_back(&layer, panel);
      }
    }
  }
  threads = threads_to_use(threads);
  share_out(weights.size(), threads,
            [&](size_t at) { kernels_.pack(weights[at].first, weights[at].second); });
  for (const std::vector<Task>& tasks : stages(threads)) {
    share_out(tasks.size(), threads, [&](size_t at) {
      const Task& task = tasks[at];
      for (const Layer* layer = task.first; layer < task.end; ++layer) {
        kernels_.forward(layer, task.rows,
                         {task.panels.first, std::min(task.panels.end, panels(*layer))});
      }
    });
  }
}

void Step::backward(float* output_gradient, int threads) {
  point_outputs_at(output_gradient);
  threads = threads_to_use(threads);
  std::vector<std::vector<Task>> all = stages(threads);
  std::reverse(all.begin(), all.end());
  for (const std::vector<Task>& tasks : all) {
    share_out(tasks.size(), threads, [&](size_t at) {
      const Task& task = tasks[at];
      const Layer* const last = std::max(task.first, first_trained(task.first) + 1);
      for (const Layer* layer = task.end - 1; layer >= last; --layer) {
        kernels_.backward(layer, task.rows,
                          {task.panels.first, std::min(task.panels.end, panels(layer[-1]))});
      }
    });
  }
}

void Step::squared_norms(int64_t views, double* norms, int threads) const {
  const int64_t count = rows_ / views;
  std::fill_n(norms, count, 0.0);
  share_out(parts_of(count, kTaskRecords), threads_to_use(threads), [&](int64_t at) {
    const Range records{at * kTaskRecords, std::min(count, (at + 1) * kTaskRecords)};
    for (const Chain& chain : chains_) {
      for (const Layer& layer : chain) {
        if (trains(layer)) kernels_.add_squared_norms(&layer, records, views, norms);
      }
    }
  });
}

void Step::sum_gradients(const Records& records, const std::vector<float*>& gradients,
                         int threads) {
  struct Part {
    const Layer* layer;
    Range panels, input_panels;
  };
  const int64_t height = kTaskOutputs / kernels_.panel, width = kTaskInputs / kernels_.panel;
  std::vector<Part> parts;
  size_t given = 0;
  for (Chain& chain : chains_) {
    for (Layer& layer : chain) {
      if (layer.trains_weight) layer.weight_gradient = gradients.at(given++);
      if (layer.trains_bias) layer.bias_gradient = gradients.at(given++);
      if (!trains(layer)) continue;
      const int64_t outputs = panels(layer);
      const int64_t inputs = layer.kind == Kind::kDense ? panels(*(&layer - 1)) : 1;
      for (int64_t from = 0; from < inputs; from += width) {
        for (int64_t to = 0; to < outputs; to += height) {
          parts.push_back({&layer,
                           {to, std::min(outputs, to + height)},
                           {from, std::min(inputs, from + width)}});
        }
      }
    }
  }
  share_out(parts.size(), threads_to_use(threads), [&](size_t at) {
    kernels_.sum_gradients(parts[at].layer, records, parts[at].panels, parts[at].input_panels);
  });
}

}  // namespace advmimo::cpu::training
