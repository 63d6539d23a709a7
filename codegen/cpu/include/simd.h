// Vectors, and the few operations on them that depend on the instruction set.
//
// Arithmetic uses the vector extensions of GCC and Clang, so it is written once. The rest is named
// by instruction, because <immintrin.h> takes longer to parse than a kernel takes to compile.
#pragma once

#include <stdint.h>

#include <initializer_list>

#define FXCAST_INLINE inline __attribute__((always_inline))
#define FXCAST_LAMBDA __attribute__((always_inline))

namespace fxcast {

#if defined(FXCAST_AVX512)
constexpr int kRegister = 64;
#elif defined(FXCAST_AVX2)
constexpr int kRegister = 32;
#else
constexpr int kRegister = 16;
#endif

// Most of a conversion's work is on 16-bit lanes, so a vector is one register of those.
constexpr int kLanes = kRegister / 2;

typedef float F32 __attribute__((vector_size(kRegister)));
typedef int32_t I32 __attribute__((vector_size(kRegister)));
typedef uint32_t U32 __attribute__((vector_size(kRegister)));
typedef int16_t I16 __attribute__((vector_size(kRegister)));
typedef uint16_t U16 __attribute__((vector_size(kRegister)));
typedef uint16_t HalfU16 __attribute__((vector_size(kRegister / 2)));
typedef uint8_t HalfU8 __attribute__((vector_size(kRegister / 2)));

// The kLanes fp32 values that a kernel computes at a time.
struct Floats {
  F32 low, high;
};

template <class Vector>
FXCAST_INLINE Vector read(const void* source) {
  Vector vector;
  __builtin_memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
FXCAST_INLINE void write(void* target, Vector vector) {
  __builtin_memcpy(target, &vector, sizeof vector);
}

// Register by register: GCC would copy the whole struct through the stack.
template <>
FXCAST_INLINE Floats read<Floats>(const void* source) {
  return {read<F32>(source), read<F32>(static_cast<const char*>(source) + kRegister)};
}

FXCAST_INLINE void write(void* target, Floats x) {
  write(target, x.low);
  write(static_cast<char*>(target) + kRegister, x.high);
}

// By default one page ahead, where the hardware's own prefetching does not look. A prefetch beyond
// the end of a tensor is harmless.
template <class Vector>
FXCAST_INLINE void prefetch_ahead(const void* address, int64_t bytes = 4096) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(address) + bytes;
  // Each cache line of the vector: fetching every other line is slower than fetching none.
  for (unsigned line = 0; line < sizeof(Vector); line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
  }
}

// Writes an output. Streaming goes around the caches, which saves reading each line in first; it
// needs an aligned target, and `finish_streaming` before another thread reads it.
template <class Vector>
FXCAST_INLINE void put(void* target, Vector vector, [[maybe_unused]] bool streams) {
#if defined(FXCAST_AVX2) || defined(FXCAST_AVX512)
  if (streams) {
    asm("vmovntdq %1, %0" : "=m"(*static_cast<Vector*>(target)) : "x"(vector));
    return;
  }
#endif
  prefetch_ahead<Vector>(target);
  write(target, vector);
}

FXCAST_INLINE void put(void* target, Floats x, bool streams) {
  put(target, x.low, streams);
  put(static_cast<char*>(target) + kRegister, x.high, streams);
}

FXCAST_INLINE void finish_streaming() {
#if defined(FXCAST_AVX2) || defined(FXCAST_AVX512)
  asm volatile("sfence" ::: "memory");
#endif
}

FXCAST_INLINE HalfU16 low_half(U16 x) { return read<HalfU16>(&x); }

#if defined(FXCAST_AVX2) || defined(FXCAST_AVX512)
#define FXCAST_HARDWARE_FP16

// The result of an instruction, whose width follows from the types of its operands.
#define FXCAST_ASM(Result, instruction, ...)       \
  ({                                               \
    Result result;                                 \
    asm(instruction : "=x"(result) : __VA_ARGS__); \
    result;                                        \
  })

FXCAST_INLINE U16 sign_extend(HalfU8 x) { return FXCAST_ASM(U16, "vpmovsxbw %1, %0", "x"(x)); }
FXCAST_INLINE F32 from_fp16(HalfU16 x) { return FXCAST_ASM(F32, "vcvtph2ps %1, %0", "x"(x)); }

// Each 16-bit lane is the sum of two products of a byte without a sign and one with.
FXCAST_INLINE I16 multiply_byte_pairs(U32 a, U32 b) {
  return FXCAST_ASM(I16, "vpmaddubsw %2, %1, %0", "v"(a), "v"(b));
}

FXCAST_INLINE I32 multiply_word_pairs(I16 a, I16 b) {
  return FXCAST_ASM(I32, "vpmaddwd %2, %1, %0", "v"(a), "v"(b));
}

typedef int8_t I8 __attribute__((vector_size(kRegister)));

FXCAST_INLINE U32 byte_magnitudes(I32 x) { return FXCAST_ASM(U32, "vpabsb %1, %0", "v"(x)); }

// Negates the bytes whose counterparts are negative. Where those are 0, it may give anything.
FXCAST_INLINE U32 with_byte_signs(I32 x, I32 signs) {
#ifdef FXCAST_AVX2
  return FXCAST_ASM(U32, "vpsignb %2, %1, %0", "x"(x), "x"(signs));
#else
  return U32(I8(signs) < 0 ? -I8(x) : I8(x));
#endif
}

// GCC would otherwise hold all the terms of an unrolled integer sum first, and run out of registers.
FXCAST_INLINE void keep_in_order(I32& sum) { asm("" : "+v"(sum)); }

// The 0 rounds to nearest, ties to even.
FXCAST_INLINE HalfU16 to_fp16(F32 x) { return FXCAST_ASM(HalfU16, "vcvtps2ph $0, %1, %0", "x"(x)); }

#else

FXCAST_INLINE U16 sign_extend(HalfU8 x) { return (__builtin_convertvector(x, U16) ^ 0x80) - 0x80; }

#endif

#if defined(FXCAST_AVX512)

FXCAST_INLINE HalfU16 high_half(U16 x) {
  return FXCAST_ASM(HalfU16, "vextracti64x4 $1, %1, %0", "x"(x));
}

FXCAST_INLINE U16 join(HalfU16 low, HalfU16 high) {
  return FXCAST_ASM(U16, "vinserti64x4 $1, %2, %g1, %0", "x"(low), "x"(high));
}

#elif defined(FXCAST_AVX2)

FXCAST_INLINE HalfU16 high_half(U16 x) {
  return FXCAST_ASM(HalfU16, "vextracti128 $1, %1, %0", "x"(x));
}

FXCAST_INLINE U16 join(HalfU16 low, HalfU16 high) {
  return FXCAST_ASM(U16, "vinserti128 $1, %2, %t1, %0", "x"(low), "x"(high));
}

#else

FXCAST_INLINE HalfU16 high_half(U16 x) { return HalfU16{x[4], x[5], x[6], x[7]}; }

FXCAST_INLINE U16 join(HalfU16 low, HalfU16 high) {
  return U16{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
}

#endif

// `above_zeros` makes each 16-bit lane the upper half of a 32-bit one. Each `narrow` halves the
// width of lanes whose values already fit.
#if defined(FXCAST_AVX2)

// Packing and unpacking work within 128 bits, and so see the two middle quarters swapped.
FXCAST_INLINE U16 swap_middle(U16 x) { return FXCAST_ASM(U16, "vpermq $0xd8, %1, %0", "x"(x)); }

FXCAST_INLINE Floats above_zeros(U16 x) {
  const U16 zeros{}, swapped = swap_middle(x);
  return {FXCAST_ASM(F32, "vpunpcklwd %2, %1, %0", "x"(zeros), "x"(swapped)),
          FXCAST_ASM(F32, "vpunpckhwd %2, %1, %0", "x"(zeros), "x"(swapped))};
}

FXCAST_INLINE U16 narrow(U32 low, U32 high) {
  return swap_middle(FXCAST_ASM(U16, "vpackusdw %2, %1, %0", "x"(low), "x"(high)));
}

FXCAST_INLINE HalfU8 narrow(U16 x) {
  const HalfU16 low = low_half(x), high = high_half(x);
  return FXCAST_ASM(HalfU8, "vpackuswb %2, %1, %0", "x"(low), "x"(high));
}

#else

FXCAST_INLINE Floats above_zeros(U16 x) {
  return {F32(__builtin_convertvector(low_half(x), U32) << 16),
          F32(__builtin_convertvector(high_half(x), U32) << 16)};
}

FXCAST_INLINE U16 narrow(U32 low, U32 high) {
  return join(__builtin_convertvector(low, HalfU16), __builtin_convertvector(high, HalfU16));
}

FXCAST_INLINE HalfU8 narrow(U16 x) { return __builtin_convertvector(x, HalfU8); }

#endif

template <class Vector>
FXCAST_INLINE Vector lesser(Vector a, Vector b) {
  return a < b ? a : b;
}

template <class Vector>
FXCAST_INLINE Vector greater(Vector a, Vector b) {
  return a > b ? a : b;
}

FXCAST_INLINE int32_t largest_lane(I32 x) {
  typedef int32_t Four __attribute__((vector_size(16)));
  Four four = {x[0], x[1], x[2], x[3]};
#pragma GCC unroll 4
  for (int j = 4; j < kRegister / 4; j += 4) {
    four = greater(four, Four{x[j], x[j + 1], x[j + 2], x[j + 3]});
  }
  four = greater(four, Four{four[2], four[3], four[0], four[1]});
  return greater(four, Four{four[1], four[0], four[3], four[2]})[0];
}

// Each lane of the result is the one `kApart` from it, within groups of twice that many.
template <int kApart, int... kLane>
FXCAST_INLINE F32 swapped(F32 x) {
  if constexpr (sizeof...(kLane) == kRegister / 4) {
    return F32{x[kLane ^ kApart]...};
  } else {
    return swapped<kApart, kLane..., sizeof...(kLane)>(x);
  }
}

// All ones in the lanes that hold NaN.
FXCAST_INLINE U32 nan_mask(F32 x) { return U32(x != x); }

FXCAST_INLINE Floats constant(uint32_t bits) { return {F32(U32{} + bits), F32(U32{} + bits)}; }

FXCAST_INLINE Floats operator+(Floats a, Floats b) { return {a.low + b.low, a.high + b.high}; }
FXCAST_INLINE Floats operator-(Floats a, Floats b) { return {a.low - b.low, a.high - b.high}; }
FXCAST_INLINE Floats operator*(Floats a, Floats b) { return {a.low * b.low, a.high * b.high}; }
FXCAST_INLINE Floats operator/(Floats a, Floats b) { return {a.low / b.low, a.high / b.high}; }
FXCAST_INLINE Floats operator*(Floats a, float b) { return {a.low * b, a.high * b}; }
FXCAST_INLINE Floats operator/(Floats a, float b) { return {a.low / b, a.high / b}; }

// Adding a number whose last place is 1 rounds to the nearest integer, ties to even.
FXCAST_INLINE F32 nearest(F32 x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

FXCAST_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
#if defined(FXCAST_AVX2) || defined(FXCAST_AVX512)
  asm("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(c));
  return a;
#else
  return a * b + c;
#endif
}

// A result below 2^-125 may be 0.
FXCAST_INLINE F32 exponential(F32 x) {
  constexpr F32 kZero{};
  x = lesser(kZero + 89, greater(kZero - 87.4f, x));
  // The last bits of this are the exponent of half the nearest power of two, which cannot overflow.
  const F32 shifted = multiply_add(x, kZero + 1.44269504f, kZero + (0x1.8p23f + 126)), twos = shifted - (0x1.8p23f + 126);
  const F32 rest = multiply_add(twos, kZero + 1.90465430e-9f, multiply_add(twos, kZero - 0.693147182f, x));
  F32 twice = kZero + 2.0f / 720;
#pragma GCC unroll 8
  for (const float term : {2.0f / 120, 2.0f / 24, 2.0f / 6, 1.0f, 2.0f, 2.0f}) twice = multiply_add(twice, rest, kZero + term);
  return twice * F32(U32(shifted) << 23);
}

FXCAST_INLINE Floats exponential(Floats x) { return {exponential(x.low), exponential(x.high)}; }

// As torch.minimum and torch.maximum: NaN if either operand is.
FXCAST_INLINE F32 minimum(F32 a, F32 b) { return F32(U32(lesser(a, b)) | nan_mask(a)); }
FXCAST_INLINE F32 maximum(F32 a, F32 b) { return F32(U32(greater(a, b)) | nan_mask(a)); }

FXCAST_INLINE Floats minimum(Floats a, Floats b) {
  return {minimum(a.low, b.low), minimum(a.high, b.high)};
}

FXCAST_INLINE Floats maximum(Floats a, Floats b) {
  return {maximum(a.low, b.low), maximum(a.high, b.high)};
}

}  // namespace fxcast
