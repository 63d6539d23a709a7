// The product of packed operands: the loops over panels, and the scaling of the sums.
#pragma once

#include "engines.h"

namespace fxcast {

struct PackedProduct {
  int64_t max_threads, rows, steps, columns;
  const int8_t *left, *right;
  const float *left_scales, *right_scales, *bias;  // Each may be null.
  void* result;
  const RowKernel* epilogue;  // It may be null too.
};

FXCAST_INLINE Floats load_sums(const float* sums) { return read<Floats>(sums); }

FXCAST_INLINE Floats load_sums(const int32_t* sums) {
  return {__builtin_convertvector(read<I32>(sums), F32),
          __builtin_convertvector(read<I32>(sums + kLanes / 2), F32)};
}

// The lesser scale comes first, so that nothing overflows unless the result does. A NaN in either
// scale comes through one of the two.
FXCAST_INLINE F32 scaled(F32 sums, F32 a, F32 b) { return sums * lesser(a, b) * greater(b, a); }

template <class Result, class Sum>
FXCAST_INLINE void scale_and_store(const PackedProduct& p, const Sum (&sums)[kPanel][kPanel],
                                   int64_t row, int64_t rows, int64_t column, float otherwise = 1) {
  const int64_t columns = p.columns;
  const float* const left_scales = p.left_scales;
  auto* const result = static_cast<typename Result::Element*>(p.result) + row * columns + column;
  for_each_vector(0, lesser(kPanel, columns - column), [&](int64_t c, int lanes) FXCAST_LAMBDA {
    const Floats right_scales =
        p.right_scales ? load<fp32>(p.right_scales + column + c, lanes) : constant(0x3f800000);
    const Floats bias = p.bias ? load<fp32>(p.bias + column + c, lanes) : Floats{};
    for (int64_t r = 0; r < rows; ++r) {
      const Floats sum = load_sums(&sums[r][c]);
      const F32 left = (left_scales ? left_scales[row + r] : otherwise) - F32{};
      const Floats values{scaled(sum.low, left, right_scales.low), scaled(sum.high, left, right_scales.high)};
      const auto code = Result::template encode<fp32>(values + bias);
      auto* const target = result + r * columns + c;
      if (lanes < kLanes) {
        store_code<Result>(target, lanes, code);
      } else {
        prefetch_ahead<typename Result::Vector>(target, 2 * kPanel * sizeof *target);
        write(target, code);
      }
    }
  });
}

constexpr int64_t kBandBytes = 512 << 10;

// A band of one operand's panels stays in the second-level cache, while the other's pass by. Calls
// body(engine, passing, first, last) for each passing panel and each band.
template <class Engine, class Body>
FXCAST_INLINE void for_each_band(int64_t passing, int64_t staying, int64_t panel_bytes,
                                 int64_t max_threads, Body body) {
  const int64_t to_fit = count_of(staying * panel_bytes, kBandBytes);
  const int64_t bands = lesser(staying, greater(to_fit, count_of(max_threads, passing)));
  parallel_for(bands * passing, staying / bands * panel_bytes, max_threads, [&](int64_t begin, int64_t end) {
    Engine engine;
    for (int64_t job = begin; job < end; ++job) {
      const int64_t band = job / passing;
      body(engine, job % passing, staying * band / bands, staying * (band + 1) / bands);
    }
  });
}

// The panels of columns that wait in the cache for an epilogue.
constexpr int64_t kStaged = 24;

template <class Engine, class Result>
void multiply_packed(const PackedProduct& p) {
  const int64_t bytes = p.steps * kStepBytes;
  const int64_t down = count_of(p.rows, kPanel), across = count_of(p.columns, kPanel);
  const auto body = [&](Engine& engine, int64_t row, int64_t first, int64_t last) FXCAST_LAMBDA {
    alignas(64) typename Engine::Sum sums[kPanel][kPanel];
    const int8_t* const left = p.left + row * bytes;
    const int64_t rows = lesser(kPanel, p.rows - row * kPanel);
    Prefetcher ahead{left + bytes, count_of(kStepBytes / 64, last - first)};
    for (int64_t start = first; start < last; start += kStaged) {
      alignas(64) typename Result::Element staged[kPanel * kStaged * kPanel];
      const int64_t end = lesser(start + kStaged, last), offset = start * kPanel;
      PackedProduct part = p;
      part.columns = lesser(end * kPanel, p.columns) - offset, part.result = staged;
      part.left_scales += row * kPanel, part.right_scales += offset, part.bias += p.bias ? offset : 0;
      for (int64_t column = start; column < end; ++column) {
        const Block block{left, p.right + column * bytes, rows, p.steps, kStep, kStepBytes};
        engine.template multiply</*kReusesLeft=*/true>(block, sums, ahead);
        const bool stages = p.epilogue;
        scale_and_store<Result>(stages ? part : p, sums, stages ? 0 : row * kPanel, rows, column * kPanel - stages * offset);
      }
      for (int64_t r = 0, at = row * kPanel; p.epilogue && r < rows; ++r, ++at) {
        int8_t* const target = static_cast<int8_t*>(p.result) + (at * p.columns + offset) * p.epilogue->result_bytes;
        p.epilogue->run(at, offset, part.columns, target, staged + r * part.columns);
      }
    }
  };
  for_each_band<Engine>(down, across, bytes, p.max_threads, body);
}

}  // namespace fxcast
