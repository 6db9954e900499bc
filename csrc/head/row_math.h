// Arithmetic on one logit, for host and device. Branch-free and free of library calls, so that
// loops over it vectorise.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define TRAINER_RANK_INLINE __host__ __device__ __forceinline__
#else
#define TRAINER_RANK_INLINE inline
#endif

namespace trainer_rank {

// Below this, exp() leaves float's normal range.
constexpr float kLowestExponent = -87.0f;

// Keeps 0 * -inf out of entropies and gradients. NaN passes through.
TRAINER_RANK_INLINE float clamp_exponent(float x) {
  return x < kLowestExponent ? kLowestExponent : x;
}

// exp(x) for a clamped x <= 0, within 2 ulp. Exactly 1 at 0, and exactly 0 at the clamp.
TRAINER_RANK_INLINE float exp_clamped(float x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer and leaves n in the low mantissa bits.
  constexpr float kRound = 12582912.0f;
  const float shifted = x * 1.44269504f + kRound;
  const float n = shifted - kRound;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts
  float series = 1.0f / 5040;
  series = series * r + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  uint32_t bits;
  memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127u) << 23;
  float power;
  memcpy(&power, &bits, sizeof power);
  return x <= kLowestExponent ? 0.0f : series * power;
}

// tanh(x), within 3 ulp. Near 0, where 1 - exp(-2x) cancels, it is Lambert's continued fraction.
TRAINER_RANK_INLINE float hyperbolic_tangent(float x) {
  const float size = fabsf(x);
  const float square = x * x;
  const float decay = exp_clamped(clamp_exponent(-2 * size));
  const bool small = size < 0.75f;
  const float above = small ? size * ((square + 105) * square + 945) : 1 - decay;
  const float below = small ? (15 * square + 420) * square + 945 : 1 + decay;
  return copysignf(above / below, x);
}

// A product that is never fused into the next sum. A logit that is computed twice must have the
// same bits, or the largest would not cancel against the row's maximum.
TRAINER_RANK_INLINE float rounded_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;  // the CPU's kernels store a logit, and compute it once
#endif
}

// Logits are softcap * tanh(scale * (raw logit + bias) / softcap).
struct Transform {
  Transform() = default;
  Transform(double temperature, double scale, double softcap)
      : inverse_temperature(1 / temperature),
        scale(scale),
        softcap(softcap),
        inverse_softcap(softcap == 0 ? 0 : 1 / softcap),
        scale_over_softcap(softcap == 0 ? 0 : scale / softcap) {}

  TRAINER_RANK_INLINE float scaled(float biased) const { return rounded_product(biased, scale); }

  TRAINER_RANK_INLINE float capped(float biased) const {
    return rounded_product(hyperbolic_tangent(rounded_product(biased, scale_over_softcap)),
                           softcap);
  }

  // The derivative of the cap alone, from its value.
  TRAINER_RANK_INLINE float cap_derivative(float logit) const {
    const float tanh = logit * inverse_softcap;
    return 1.0f - tanh * tanh;
  }

  float inverse_temperature = 1;
  float scale = 1;
  float softcap = 0;  // 0 for none
  float inverse_softcap = 0;
  float scale_over_softcap = 0;
};

// The running softmax of one row. With d = (logit - max) / temperature over the logits seen so far:
struct Softmax {
  float max = -FLT_MAX;
  float sum = 0;       // of exp(d)
  float weighted = 0;  // sum of d exp(d), so that entropy = log(sum) - weighted / sum
};

// Restates `state` relative to a maximum that is at least its own. Returns what its terms shrank
// by.
TRAINER_RANK_INLINE float raise_max(Softmax& state, float max, float inverse_temperature) {
  const float shift = clamp_exponent((state.max - max) * inverse_temperature);
  const float factor = exp_clamped(shift);
  state.weighted = (state.weighted + shift * state.sum) * factor;
  state.sum *= factor;
  state.max = max;
  return factor;
}

// Through a row's softmax p, the gradient of a logit is p * (constant + slope * log p).
struct SoftmaxGradient {
  float max;
  float log_sum;
  float constant;
  float slope;
};

TRAINER_RANK_INLINE float logit_gradient(float logit, SoftmaxGradient row,
                                         float inverse_temperature) {
  const float log_p = clamp_exponent((logit - row.max) * inverse_temperature - row.log_sum);
  return exp_clamped(log_p) * (row.constant + row.slope * log_p);
}

// The k largest logits of a row so far, as a binary heap with the smallest at the root.
struct TopHeap {
  float* values;
  int64_t* tokens;
  int64_t k;

  // A row's tokens must be offered from 0 upwards. Past the first k, those that do not beat the
  // root may be left out.
  TRAINER_RANK_INLINE void offer(float value, int64_t token) const {
    if (token < k) {
      place(rise(token, value), value, token);
    } else if (value > values[0]) {
      place(sink(value), value, token);
    }
  }

 private:
  TRAINER_RANK_INLINE void place(int64_t slot, float value, int64_t token) const {
    values[slot] = value;
    tokens[slot] = token;
  }

  // These two make room for `value`, from a new last slot or from the root, and return where.
  TRAINER_RANK_INLINE int64_t rise(int64_t slot, float value) const {
    while (slot > 0 && value < values[(slot - 1) / 2]) {
      const int64_t parent = (slot - 1) / 2;
      place(slot, values[parent], tokens[parent]);
      slot = parent;
    }
    return slot;
  }

  TRAINER_RANK_INLINE int64_t sink(float value) const {
    int64_t slot = 0;
    for (int64_t child = 1; child < k; child = 2 * slot + 1) {
      if (child + 1 < k && values[child + 1] < values[child]) ++child;
      if (!(values[child] < value)) break;
      place(slot, values[child], tokens[child]);
      slot = child;
    }
    return slot;
  }
};

}  // namespace trainer_rank
