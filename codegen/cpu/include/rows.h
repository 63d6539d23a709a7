// An elementwise kernel that a product runs before or after its own work, on rows that are in the cache.
#pragma once

#include "simd.h"

namespace fxcast {

// Followed in memory by its inputs.
struct RowKernel {
  static constexpr int kMostInputs = 8;

  struct Input {
    int64_t address, row_bytes, column_bytes;  // No address stands for the product's own result.
  };

  void (*span)(const int64_t* job, int64_t begin, int64_t end);
  int64_t inputs, result_bytes;

  void run(int64_t row, int64_t column, int64_t count, void* result, const void* own = nullptr) const {
    int64_t job[kMostInputs + 2] = {count};
    for (int64_t at = 0; at < inputs; ++at) {
      const Input& one = reinterpret_cast<const Input*>(this + 1)[at];
      job[1 + at] = one.address ? one.address + row * one.row_bytes + column * one.column_bytes : int64_t(own);
    }
    job[1 + inputs] = int64_t(result);
    span(job, 0, count);
  }
};

}  // namespace fxcast
