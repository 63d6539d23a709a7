// The softmax of logits that come a block of classes at a time, and its gradient.
#pragma once

#include "softmax.h"

namespace fxcast {

// logits.py describes the fields.
struct Logits {
  int64_t max_threads, rows, columns, stride, first;
  double scale, cap;
  void* values;
  const int64_t* targets;
  const float* class_weights;  // It may be null.
  float* state;

  float& of(int field, int64_t row) const { return state[field * rows + row]; }
};

FXCAST_INLINE Floats splat(float x) { return {everywhere(x), everywhere(x)}; }

// Only its absolute error matters, since it goes into an exponential.
FXCAST_INLINE Floats tanh(Floats x) { return splat(1) - splat(2) / (exponential(x + x) + splat(1)); }

FXCAST_INLINE Floats logits_of(const Logits& l, Floats products) {
  const Floats x = products * float(l.scale);
  return l.cap ? tanh(x) * float(l.cap) : x;
}

FXCAST_INLINE Floats with_rest(Floats x, int lanes, float rest) {
  if (lanes == kLanes) return x;
  float each[kLanes];
  write(each, x);
  for (int lane = lanes; lane < kLanes; ++lane) each[lane] = rest;
  return read<Floats>(each);
}

template <class Stored>
void gather_logits(const Logits& job) {
  enum { kLargest, kTotal, kPicked, kWeighted };
  parallel_for(job.rows, job.columns, job.max_threads, [l = job](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const auto* const row = static_cast<typename Stored::Element*>(l.values) + r * l.stride;
      F32 most = everywhere(kHidden);
      for_each_vector(0, l.columns, [&](int64_t c, int lanes) FXCAST_LAMBDA {
        const Floats x = with_rest(load<Stored>(row + c, lanes), lanes, kHidden);
        most = greater(greater(x.low, x.high), most);
      });
      float largest = l.of(kLargest, r);
      const F32 tops = logits_of(l, {most, most}).low;
      for (int lane = 0; lane < kFloats; ++lane) largest = greater(tops[lane], largest);
      const Floats offset = splat(largest == kHidden ? 0 : largest);
      Floats totals{}, weighted{};
      for_each_vector(0, l.columns, [&](int64_t c, int lanes) FXCAST_LAMBDA {
        const Floats z = logits_of(l, load<Stored>(row + c, lanes, 0));
        totals = totals + with_rest(exponential(z - offset), lanes, 0);
        if (l.class_weights) weighted = weighted + z * load_cached(l.class_weights + l.first + c, lanes);
      });
      const float earlier = l.of(kTotal, r) * exponential(l.of(kLargest, r) - offset.low)[0];
      l.of(kLargest, r) = largest, l.of(kTotal, r) = earlier + sum_of_lanes(totals);
      l.of(kWeighted, r) += sum_of_lanes(weighted);
      const uint64_t target = l.targets[r] - l.first;
      if (target < uint64_t(l.columns)) l.of(kPicked, r) = logits_of(l, broadcast<Stored>(row + target)).low[0];
    }
  });
}

template <class Stored>
void differentiate_logits(const Logits& job) {
  enum { kLargest, kLogTotal, kOfPicked, kOfWeighted, kOfAll };
  parallel_for(job.rows, job.columns, job.max_threads, [l = job](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      auto* const row = static_cast<typename Stored::Element*>(l.values) + r * l.stride;
      if (l.targets[r] < 0) {
        __builtin_memset(row, 0, l.columns * sizeof *row);
        continue;
      }
      const Floats largest = splat(l.of(kLargest, r)), log_total = splat(l.of(kLogTotal, r));
      const float of_weighted = l.of(kOfWeighted, r), of_all = l.of(kOfAll, r);
      const int64_t target = l.targets[r] - l.first;
      for_each_vector(0, l.columns, [&](int64_t c, int lanes) FXCAST_LAMBDA {
        const Floats z = logits_of(l, load<Stored>(row + c, lanes));
        Floats g = exponential(z - largest - log_total) * -of_all;
        if (l.class_weights) g = g + load_cached(l.class_weights + l.first + c, lanes) * of_weighted;
        if (uint64_t(target - c) < kLanes) {
          float picked[kLanes] = {};
          picked[target - c] = l.of(kOfPicked, r);
          g = g + read<Floats>(picked);
        }
        if (l.cap) g = g * (splat(l.cap) - z * z * float(1 / l.cap));
        store<Stored, fp32>(row + c, lanes, g * float(l.scale));
      });
    }
  });
}

}  // namespace fxcast
