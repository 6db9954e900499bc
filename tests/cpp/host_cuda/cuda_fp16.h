// float16 for the host. Not every compiler has _Float16.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

struct __half {
  uint16_t bits;
};

inline float __half2float(__half x) {
  const int exponent = x.bits >> 10 & 31;
  const int fraction = x.bits & 1023;
  float size = std::ldexp(float(fraction + (exponent > 0) * 1024), std::max(exponent, 1) - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return x.bits >> 15 ? -size : size;
}

inline __half __float2half_rn(float x) {
  const float size = std::fabs(x);
  int bits = x != x ? 0x7fff : 0x7c00;
  if (size < 65520) {
    const int exponent = std::max(size == 0 ? -14 : std::ilogb(size), -14);
    bits = ((exponent + 14) << 10) + static_cast<int>(std::rint(std::ldexp(size, 10 - exponent)));
  }
  return {static_cast<uint16_t>(bits | std::signbit(x) << 15)};
}
