// One fused step for models that autograd differentiates.
#pragma once

#include "common/objectives.h"
#include "common/update_rules.h"
#include "cuda/block.cuh"
#include "cuda/plan.h"

namespace advmimo::cuda {

template <int kCount>
struct Count {
  static constexpr int value = kCount;
};

// The part of a row that one of `size` threads takes: 16-byte packs where the row's addresses
// allow, and single numbers before and after them.
template <class Number>
class RowShare {
 public:
  ADVMIMO_INLINE RowShare(const StepJob<Number>& job, int64_t row, int member, int size)
      : begin_(row * job.width), end_(begin_ + job.width), member_(member), size_(size) {
    const bool aligned = is_aligned(job.x) && is_aligned(job.gradient) && is_aligned(job.low) &&
                         is_aligned(job.high) && is_aligned(job.momentum);
    packs_begin_ = aligned ? at_most(round_up(begin_, kPack), end_) : end_;
    packs_end_ = packs_begin_ + (end_ - packs_begin_) / kPack * kPack;
  }

  // Calls visit(Count<n>{}, index) for each run of n numbers.
  template <class Visit>
  ADVMIMO_INLINE void each(const Visit& visit) const {
    for (int64_t at = begin_ + member_; at < packs_begin_; at += size_) visit(Count<1>{}, at);
    for (int64_t at = packs_begin_ + member_ * kPack; at < packs_end_; at += size_ * kPack) {
      visit(Count<kPack>{}, at);
    }
    for (int64_t at = packs_end_ + member_; at < end_; at += size_) visit(Count<1>{}, at);
  }

 private:
  static constexpr int kPack = 16 / sizeof(Number);
  const int64_t begin_, end_;
  int64_t packs_begin_, packs_end_;
  const int member_, size_;
};

// The sum over a row's threads: a power of two up to a warp, or the whole block.
template <class Number>
ADVMIMO_INLINE Number row_sum(Number own, int row_threads) {
  own = WarpTeam{0, at_most(row_threads, int{kWarp})}.sum(own);
  if (row_threads <= kWarp) return own;
  Number* by_warp = static_cast<Number*>(shared_memory());
  if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp] = own;
  __syncthreads();
  Number total = 0;
  for (int warp = 0; warp < kThreads / kWarp; ++warp) total += by_warp[warp];
  return total;
}

template <class Number>
__global__ void __launch_bounds__(kThreads, 2)
    step_kernel(const __grid_constant__ StepJob<Number> job, int row_threads) {
  const int member = threadIdx.x % row_threads;
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / row_threads;
  const bool present = row < job.rows;
  const bool broken = present && is_broken(job.value[row], job.threshold);
  const bool moves = present && job.gradient && !(broken && job.early_stop);
  const RowShare<Number> share(job, row, member, row_threads);

  Number norm = 0;
  if (job.momentum) {
    const auto add_up = [&](auto count, int64_t at) {
      for (const Number each : load<decltype(count)::value>(job.gradient + at).at) {
        norm += magnitude(each);
      }
    };
    if (moves) share.each(add_up);
    norm = row_sum(norm, row_threads);
  }
  const auto step = [&](auto count, int64_t at) {
    constexpr int kCount = decltype(count)::value;
    auto x = load<kCount>(job.x + at), direction = load<kCount>(job.gradient + at);
    const auto low = load<kCount>(job.low + at), high = load<kCount>(job.high + at);
    if (job.momentum) {
      const auto momentum = load<kCount>(job.momentum + at);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        direction.at[i] = add_momentum(momentum.at[i], direction.at[i], norm, job.decay);
      }
      store(job.momentum + at, direction);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Number size = job.step_size.at(row, at - row * job.width + i);
      x.at[i] = sign_step(x.at[i], direction.at[i], size, low.at[i], high.at[i]);
    }
    store(job.x + at, x);
  };
  if (moves) share.each(step);
  count_into(job.broken, broken && member == 0);
}

}  // namespace advmimo::cuda
