// Arithmetic on one logit. Branch-free and free of library calls, so that loops over it vectorise.
#pragma once

#include <cfloat>
#include <cstdint>

namespace trainer_rank {

// Below this, exp() leaves float's normal range.
constexpr float kLowestExponent = -87.0f;

// Keeps 0 * -inf out of entropies and gradients. NaN passes through.
inline float clamp_exponent(float x) { return x < kLowestExponent ? kLowestExponent : x; }

// exp(x) for a clamped x <= 0, within 2 ulp. Exactly 1 at 0, and exactly 0 at the clamp.
inline float exp_clamped(float x) {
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
  __builtin_memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127u) << 23;
  float power;
  __builtin_memcpy(&power, &bits, sizeof power);
  return x <= kLowestExponent ? 0.0f : series * power;
}

// The running softmax of one row. With d = (logit - max) / temperature over the logits seen so far:
struct Softmax {
  float max = -FLT_MAX;
  float sum = 0;       // of exp(d)
  float weighted = 0;  // sum of d exp(d), so that entropy = log(sum) - weighted / sum
};

// Restates `state` relative to a maximum that is at least its own.
inline void raise_max(Softmax& state, float max, float inverse_temperature) {
  const float shift = clamp_exponent((state.max - max) * inverse_temperature);
  const float factor = exp_clamped(shift);
  state.weighted = (state.weighted + shift * state.sum) * factor;
  state.sum *= factor;
  state.max = max;
}

// Through a row's softmax p, the gradient of a logit is p * (constant + slope * log p).
struct SoftmaxGradient {
  float max;
  float log_sum;
  float constant;
  float slope;
};

inline float logit_gradient(float logit, SoftmaxGradient row, float inverse_temperature) {
  const float log_p = clamp_exponent((logit - row.max) * inverse_temperature - row.log_sum);
  return exp_clamped(log_p) * (row.constant + row.slope * log_p);
}

// The derivative of cap * tanh(x / cap), from its value.
inline float softcap_derivative(float logit, float inverse_softcap) {
  const float tanh = logit * inverse_softcap;
  return 1.0f - tanh * tanh;
}

}  // namespace trainer_rank
