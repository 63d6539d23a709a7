// Runs any kernel over strided inputs, by gathering a tile at a time into the first-level cache.
#pragma once

#include <utility>

#include "loops.h"

namespace fxcast {

constexpr int64_t kTileElements = 8192;
constexpr int64_t kTileRows = 32;
constexpr int64_t kBufferElements = kTileElements + kRegister;

// Followed in memory by each operand's address, by each one's element size (0 for an input that is
// not read element by element), and for each dimension by its size and each operand's stride.
struct Tiling {
  void (*span)(const int64_t* job, int64_t begin, int64_t end);
  int64_t max_threads, operands, inputs, rank;

  int64_t field(int64_t n) const { return reinterpret_cast<const int64_t*>(this + 1)[n]; }
  int64_t address(int64_t operand) const { return field(operand); }
  int64_t bytes(int64_t operand) const { return field(operands + operand); }
  int64_t size(int64_t dimension) const { return field(2 * operands + dimension * (operands + 1)); }
  int64_t stride(int64_t dimension, int64_t operand) const {
    return field(2 * operands + dimension * (operands + 1) + 1 + operand);
  }
};

template <int kFirst, class Vector, int... kLane>
FXCAST_INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  return Vector{(kLane % 2 ? b : a)[kFirst + kLane / 2]...};
}

// A square of 128-bit lines. Interleaving its two halves log2(kSide) times transposes it.
template <class Element>
FXCAST_INLINE void transpose(const Element* source, int64_t step, Element* tile, int64_t columns) {
  constexpr int kSide = 16 / sizeof(Element), kHalf = kSide / 2;
  typedef Element Line __attribute__((vector_size(16)));
  constexpr auto kEachLane = std::make_integer_sequence<int, kSide>();
  Line lines[kSide], next[kSide];
#pragma GCC unroll 16
  for (int j = 0; j < kSide; ++j) lines[j] = read<Line>(source + j * step);
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kSide); ++round) {
#pragma GCC unroll 8
    for (int j = 0; j < kHalf; ++j) {
      next[2 * j] = interleave<0>(lines[j], lines[j + kHalf], kEachLane);
      next[2 * j + 1] = interleave<kHalf>(lines[j], lines[j + kHalf], kEachLane);
    }
#pragma GCC unroll 16
    for (int j = 0; j < kSide; ++j) lines[j] = next[j];
  }
#pragma GCC unroll 16
  for (int j = 0; j < kSide; ++j) write(tile + j * columns, lines[j]);
}

template <class Element>
void gather(int64_t address, int64_t row_step, int64_t step, int64_t rows, int64_t columns,
            void* buffer) {
  constexpr int kSide = 16 / sizeof(Element);
  const auto* source = reinterpret_cast<const Element*>(address);
  auto* tile = static_cast<Element*>(buffer);
  if (step == 0) {
    typedef Element Line __attribute__((vector_size(kRegister)));
    // The last line of a row runs into the next row, or into the slack after the tile.
    for (int64_t r = 0; r < rows; ++r) {
      const Line line = Line{} + source[r * row_step];
      for (int64_t c = 0; c < columns; c += kRegister / sizeof(Element)) {
        write(tile + r * columns + c, line);
      }
    }
    return;
  }
  const int64_t square_rows = row_step == 1 ? rows / kSide * kSide : 0;
  const int64_t square_columns = columns / kSide * kSide;
  for (int64_t c = 0; c < square_columns; c += kSide) {
    for (int64_t r = 0; r < square_rows; r += kSide) {
      transpose(source + c * step + r, step, tile + r * columns + c, columns);
    }
  }
  for (int64_t r = 0; r < rows; ++r) {
#pragma GCC unroll 4
    for (int64_t c = r < square_rows ? square_columns : 0; c < columns; ++c) {
      tile[r * columns + c] = source[r * row_step + c * step];
    }
  }
}

inline void run_tiles(const Tiling& t) {
  const int64_t last = t.operands - 1, width = t.size(0), height = t.size(1);
  bool transposes = false;
  for (int64_t k = 0; k < t.inputs; ++k) transposes |= t.stride(1, k) == 1 && t.stride(0, k) > 1;
  const int64_t least_rows = transposes ? lesser(height, kTileRows) : 1;
  const int64_t tile_width = lesser(width, kTileElements / least_rows);
  const int64_t tile_height = lesser(height, kTileElements / tile_width);
  const int64_t across = (width - 1) / tile_width + 1, down = (height - 1) / tile_height + 1;
  int64_t tiles = across * down;
  for (int64_t d = 2; d < t.rank; ++d) tiles *= t.size(d);
  // Short rows would be mostly tail, so those that adjoin in the outputs run as one.
  const bool joins = width < 128 && t.stride(1, last) == width;

  parallel_for(tiles, tile_width * tile_height, t.max_threads, [&](int64_t begin, int64_t end) {
    uint32_t* const buffers = new uint32_t[t.inputs * kBufferElements];
    int64_t* const job = new int64_t[1 + 2 * t.operands];
    int64_t *const addresses = job + 1, *const row_bytes = addresses + t.operands;
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t column = tile % across * tile_width, row = tile / across % down * tile_height;
      const int64_t columns = lesser(tile_width, width - column);
      const int64_t rows = lesser(tile_height, height - row);
      for (int64_t k = 0; k < t.operands; ++k) {
        const int64_t bytes = t.bytes(k), step = t.stride(0, k), row_step = t.stride(1, k);
        int64_t offset = column * step + row * row_step;
        for (int64_t d = 2, rest = tile / across / down; d < t.rank; rest /= t.size(d++)) {
          offset += rest % t.size(d) * t.stride(d, k);
        }
        addresses[k] = t.address(k) + offset * bytes;
        row_bytes[k] = row_step * bytes;
        if (k >= t.inputs || bytes == 0 || (step == 1 && (!joins || row_step == width))) continue;
        uint32_t* const buffer = buffers + k * kBufferElements;
        const auto fill =
            bytes == 1 ? gather<uint8_t> : bytes == 2 ? gather<uint16_t> : gather<uint32_t>;
        fill(addresses[k], row_step, step, rows, columns, buffer);
        addresses[k] = reinterpret_cast<int64_t>(buffer);
        row_bytes[k] = columns * bytes;
      }
      job[0] = joins ? rows * columns : columns;
      for (int64_t r = 0; r < (joins ? 1 : rows); ++r) {
        t.span(job, 0, job[0]);
        for (int64_t k = 0; k < t.operands; ++k) addresses[k] += row_bytes[k];
      }
    }
    delete[] job;
    delete[] buffers;
  });
}

}  // namespace fxcast
