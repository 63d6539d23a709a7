// Each format's conversions from and to fp32, a vector at a time.
//
// None does arithmetic whose result depends on an fp32 subnormal, so flush-to-zero changes none.
#pragma once

#include "simd.h"

namespace fxcast {

// Rounds to the nearest value of a format with fewer exponent bits than fp32, ties to even.
// Magnitudes are first limited to `limit`: the largest finite value to saturate, or else the value
// that the next code would have. Bits above the format's own are left undefined.
template <int kBits, int kMantissa, int kBias>
FXCAST_INLINE Words encode_narrow(Floats x, float limit) {
  constexpr int kDropped = 23 - kMantissa;
  constexpr uint32_t kSign = 1u << (kBits - 1);
  constexpr uint32_t kSmallestNormal = (128 - kBias) << 23;
  constexpr uint32_t kRebias = -(kSmallestNormal >> kDropped) % (2 * kSign);

  const Ints absolute = Ints(x) & 0x7fffffff;
  const Ints ceiling = Ints{} + bit_cast<int32_t>(limit);
  const Ints magnitude = absolute < ceiling ? absolute : ceiling;
  const Ints floor = Ints{} + int32_t{kSmallestNormal};
  const Words exponent = Words(magnitude > floor ? magnitude : floor) & 0x7f800000;

  // In a number 2^kDropped times as large, fp32's last place is the format's. Adding one makes
  // the FPU do the rounding, for subnormals too, and leaves the significand in the lowest bits.
  // kRebias rides along in those bits; it is even, so ties are not disturbed.
  const Floats shifter = Floats(exponent + ((kDropped << 23) + kRebias));
  const Words code = Words(Floats(magnitude) + shifter) + (exponent >> kDropped);
  return code | (nan_mask(x) >> (33 - kBits)) | ((Words(x) ^ Words(absolute)) >> (32 - kBits));
}

struct fp32 {
  using Element = float;
  using Vector = Floats;

  static FXCAST_INLINE Floats decode(Floats x) { return x; }
  static FXCAST_INLINE Floats encode(Floats x) { return x; }
};

struct bf16 {
  using Element = uint16_t;
  using Vector = Halves;

  static FXCAST_INLINE Floats decode(Halves code) { return Floats(zero_extend(code) << 16); }

  static FXCAST_INLINE Halves encode(Floats x) {
    const Words odd = (Words(x) >> 16) & 1;
    return high_halves((Words(x) + 0x7fff + odd) | nan_mask(x));
  }
};

struct fp16 {
  using Element = uint16_t;
  using Vector = Halves;

#ifdef FXCAST_HARDWARE_FP16
  static FXCAST_INLINE Floats decode(Halves code) { return hardware_decode_fp16(code); }
  static FXCAST_INLINE Halves encode(Floats x) { return hardware_encode_fp16(x); }
#else
  static FXCAST_INLINE Floats decode(Halves code) {
    const Words word = zero_extend(code);
    const Ints magnitude = Ints(word & 0x7fff);
    const Ints normal = (magnitude << 13) + ((127 - 15) << 23);
    const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
    const Ints finite = magnitude < 0x0400 ? subnormal : normal;
    const Ints special = (magnitude >= 0x7c00) & 0x7f800000;
    return Floats(Words(finite | special) | ((word & 0x8000) << 16));
  }

  static FXCAST_INLINE Halves encode(Floats x) {
    return high_halves(encode_narrow<16, 10, 15>(x, 65536.0f) << 16);
  }
#endif
};

// Whether overflow saturates or gives NaN depends on the release of torch.
template <bool kSaturates>
struct basic_e4m3 {
  using Element = uint8_t;
  using Vector = Bytes;

  // Under a fifth exponent bit of zero, the code is the fp16 number 256 times smaller.
  static FXCAST_INLINE Floats decode(Bytes code) {
    const Halves scaled = (sign_extend(code) << 7) & 0xbfff;
    const Halves nan = (scaled + 0x0080) & 0x4000;  // Only NaN's seven ones carry that far.
    return fp16::decode(scaled | nan) * 256.0f;
  }

  static FXCAST_INLINE Bytes encode(Floats x) {
    return low_bytes(encode_narrow<8, 3, 7>(x, kSaturates ? 448.0f : 480.0f));
  }
};

struct e5m2 {
  using Element = uint8_t;
  using Vector = Bytes;

  // The code is the upper byte of the same number in fp16.
  static FXCAST_INLINE Floats decode(Bytes code) { return fp16::decode(sign_extend(code) << 8); }

  static FXCAST_INLINE Bytes encode(Floats x) {
    return low_bytes(encode_narrow<8, 2, 15>(x, 65536.0f));
  }
};

template <class Format>
FXCAST_INLINE Floats round_to(Floats x) {
  return Format::decode(Format::encode(x));
}

// Loads and stores touch the first `lanes` elements only, and need no alignment.

template <class Format>
FXCAST_INLINE Floats load(const typename Format::Element* source, int lanes) {
  typename Format::Vector code{};
  __builtin_memcpy(&code, source, lanes * sizeof *source);
  return Format::decode(code);
}

template <class Format>
FXCAST_INLINE void store(typename Format::Element* target, int lanes, Floats x) {
  const typename Format::Vector code = Format::encode(x);
  __builtin_memcpy(target, &code, lanes * sizeof *target);
}

// One element, in every lane.
template <class Format>
FXCAST_INLINE Floats broadcast(const typename Format::Element* source) {
  return constant(Words(load<Format>(source, 1))[0]);
}

}  // namespace fxcast
