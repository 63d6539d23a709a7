// The values of a weight that was laid out as codes, with a column for each output.
#pragma once

#include "int4.h"

namespace fxcast {

struct Decoded {
  int64_t max_threads, depth, columns;
  const int8_t* codes;
  const void* scales;
  const float *factors, *means;  // Each may be null.
  void* result;
};

// Calls body(k, column, lanes) for each eighth row of the result, and each vector of it.
template <class Body>
FXCAST_INLINE void for_each_word(const Decoded& d, Body body) {
  parallel_for(count_of(d.depth, kBlock), kBlock * d.columns, d.max_threads, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kBlock; first < end * kBlock; first += kBlock) {
      for_each_vector(0, d.columns, [&](int64_t column, int lanes) FXCAST_LAMBDA {
        for (int64_t k = first; k < first + kBlock; k += 8) body(k, column, lanes);
      });
    }
  });
}

template <class Result>
FXCAST_INLINE void store_decoded(const Decoded& d, int64_t k, int64_t column, int lanes, Floats x) {
  if (k >= d.depth) return;
  if (d.factors) x = x * d.factors[k];
  if (d.means) x = x + broadcast<fp32>(d.means + k);
  auto* const target = static_cast<typename Result::Element*>(d.result) + k * d.columns + column;
  const auto code = Result::template encode<fp32>(x);
  lanes == kLanes ? write(target, code) : store_code<Result>(target, lanes, code);
}

template <class Result, class Scale>
void decode_nibbles(const Decoded& job) {
  for_each_word(job, [d = job](int64_t k, int64_t column, int lanes) FXCAST_LAMBDA {
    const int64_t block = column / kPanel * count_of(d.depth, kBlock) + k / kBlock, lane = column % kPanel;
    const auto* const words = reinterpret_cast<const uint32_t*>(d.codes) + (block * kWords + k / 8 % kWords) * kPanel + lane;
    const Floats scales = load<Scale>(static_cast<const typename Scale::Element*>(d.scales) + block * kPanel + lane, kLanes, 0);
#pragma GCC unroll 8
    for (int at = 0; at < 8; ++at) {
      const auto codes = [=](U32 x) FXCAST_LAMBDA { return __builtin_convertvector(I32(x >> 4 * at & 15) - 8, F32); };
      const Floats x{codes(read<U32>(words)), codes(read<U32>(words + kLanes / 2))};
      store_decoded<Result>(d, k + at, column, lanes, x * scales);
    }
  });
}

template <class Result, class Codes>
void decode_bytes(const Decoded& job) {
  for_each_word(job, [d = job](int64_t k, int64_t column, int lanes) FXCAST_LAMBDA {
    const int8_t* const step = d.codes + (column / kPanel * count_of(d.depth, kStep) + k / kStep) * kStepBytes;
    const Floats scales = load_cached(static_cast<const float*>(d.scales) + column, lanes);
#pragma GCC unroll 8
    for (int at = 0; at < 8; ++at) {
      const auto codes = [=](int64_t c) FXCAST_LAMBDA {
        return Codes::decode(read<U32>(step + c / 16 * kTileBytes + (k + at) % kStep / 4 * kStep + c % 16 * 4), at % 4);
      };
      const Floats x{codes(column % kPanel), codes(column % kPanel + kLanes / 2)};
      store_decoded<Result>(d, k + at, column, lanes, x * scales);
    }
  });
}

}  // namespace fxcast
