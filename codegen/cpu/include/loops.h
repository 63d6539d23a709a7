// The loops around a kernel's body: over threads, over tensors, and over vectors.
#pragma once

#include "simd.h"

#ifdef _OPENMP
extern "C" int omp_get_num_threads() noexcept;
extern "C" int omp_get_thread_num() noexcept;
#endif

namespace fxcast {

// Waking a thread for fewer elements than this costs more than it saves.
constexpr int64_t kGrain = 32768;
// Threads split a tensor at multiples of this, which keeps vectors and cache lines whole.
constexpr int64_t kSplit = 64;

// Outputs this large would push their own beginning out of the cache before anything reads it.
constexpr int64_t kStreamedBytes = 8 << 20;

template <class... Element>
FXCAST_INLINE bool should_stream(int64_t size, const Element*... outputs) {
  const bool aligned = (reinterpret_cast<uintptr_t>(outputs) | ...) % 64 == 0;
  return aligned && size * int64_t((sizeof(Element) + ...)) >= kStreamedBytes;
}

// One set of tensors to run the body over. Every field of Job and Launch is 64 bits wide.
template <int kOperands>
struct Job {
  int64_t size;
  uint64_t addresses[kOperands];

  template <class Format>
  typename Format::Element* operand(int number) const {
    return reinterpret_cast<typename Format::Element*>(addresses[number]);
  }
};

// Followed in memory by its jobs.
struct Launch {
  int64_t max_threads;
  int64_t job_count;
};

// Calls body(i, lanes) for each vector. Only the last can have fewer than kLanes lanes, and not
// even that one if the length is known to be a multiple of kMultiple that kLanes divides.
template <int kMultiple = 1, class Body>
FXCAST_INLINE void for_each_vector(int64_t begin, int64_t end, Body body) {
  int64_t i = begin;
#pragma GCC unroll 2
  for (; i + kLanes <= end; i += kLanes) body(i, kLanes);
  if constexpr (kMultiple % kLanes != 0) {
    if (i < end) body(i, int(end - i));
  }
}

template <int kOperands>
using Span = void(const Job<kOperands>& job, int64_t begin, int64_t end);

// Runs what lies within [begin, end) when the jobs are laid end to end.
template <int kOperands>
void run_share(Span<kOperands>* span, const Job<kOperands>* job, int64_t begin, int64_t end) {
  for (; end > 0; begin -= job->size, end -= job->size, ++job) {
    if (begin >= job->size) continue;
    const int64_t first = begin > 0 ? begin / kSplit * kSplit : 0;
    const int64_t last = end < job->size ? end / kSplit * kSplit : job->size;
    span(*job, first, last);
  }
}

// Calls body(begin, end) for each thread's share of `count` items, of `weight` elements each.
template <class Body>
FXCAST_INLINE void parallel_for(int64_t count, [[maybe_unused]] int64_t weight,
                                [[maybe_unused]] int64_t max_threads, Body body) {
#ifdef _OPENMP
  const int64_t useful = lesser((count * weight + kGrain - 1) / kGrain, count);
  if (useful > 1 && max_threads > 1) {
    // As in ATen, the team keeps its size and spare threads idle: resizing it is slow.
#pragma omp parallel num_threads(max_threads)
    {
      const int64_t shares = lesser<int64_t>(useful, omp_get_num_threads());
      const int64_t thread = omp_get_thread_num(), unit = weight < kSplit ? kSplit : 1;
      const auto edge = [=](int64_t n) {
        return n < shares ? count * n / shares / unit * unit : count;
      };
      if (edge(thread) < edge(thread + 1)) body(edge(thread), edge(thread + 1));
    }
    return;
  }
#endif
  if (count > 0) body(0, count);
}

// Gives each thread an equal share of all the elements, however the jobs divide them.
template <int kOperands>
void run_jobs(Span<kOperands>* span, const Launch* launch) {
  const auto* jobs = reinterpret_cast<const Job<kOperands>*>(launch + 1);
  int64_t total = 0;
  for (int64_t j = 0; j < launch->job_count; ++j) total += jobs[j].size;
  parallel_for(total, 1, launch->max_threads,
               [=](int64_t begin, int64_t end) { run_share(span, jobs, begin, end); });
}

}  // namespace fxcast
