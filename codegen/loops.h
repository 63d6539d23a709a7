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

// Calls body(i, lanes) for each vector. Only the last can have fewer than kLanes lanes.
template <class Body>
FXCAST_INLINE void for_each_vector(int64_t begin, int64_t end, Body body) {
  int64_t i = begin;
#pragma GCC unroll 2
  for (; i + kLanes <= end; i += kLanes) body(i, kLanes);
  if (i < end) body(i, int(end - i));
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

// Gives each thread an equal share of all the elements, however the jobs divide them.
template <int kOperands>
void run_jobs(Span<kOperands>* span, const Launch* launch) {
  const auto* jobs = reinterpret_cast<const Job<kOperands>*>(launch + 1);
  int64_t total = 0;
  for (int64_t j = 0; j < launch->job_count; ++j) total += jobs[j].size;

#ifdef _OPENMP
  if (total > kGrain && launch->max_threads > 1) {
    // As in ATen, the team keeps its size and spare threads idle: resizing it is slow.
    const int64_t useful = (total + kGrain - 1) / kGrain;
#pragma omp parallel num_threads(launch->max_threads)
    {
      const int64_t team = omp_get_num_threads(), thread = omp_get_thread_num();
      const int64_t shares = useful < team ? useful : team;
      if (thread < shares) {
        run_share(span, jobs, total * thread / shares, total * (thread + 1) / shares);
      }
    }
    return;
  }
#endif
  run_share(span, jobs, 0, total);
}

}  // namespace fxcast
