#include "head/cpu_rows.h"

#include <algorithm>
#include <cmath>

namespace trainer_rank {
namespace {

// `flatten` inlines the kernel, so each wrapper is that kernel compiled for its instruction set.
#ifdef __x86_64__
template <typename Kernel>
__attribute__((target("avx2,fma"), flatten)) void run_avx2(const Kernel& kernel) {
  kernel();
}

template <typename Kernel>
__attribute__((target("avx512f,avx512dq,avx2,fma"), flatten)) void run_avx512(
    const Kernel& kernel) {
  kernel();
}
#endif

template <typename Kernel>
void run([[maybe_unused]] InstructionSet set, const Kernel& kernel) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return run_avx512(kernel);
  if (set == InstructionSet::kAvx2) return run_avx2(kernel);
#endif
  kernel();
}

// The steps take numbers by value, so that no store to the row can seem to change them.

void make_logits(float* row, int count, const float* bias, const Transform transform) {
  if (bias != nullptr) {
#pragma omp simd
    for (int i = 0; i < count; ++i) row[i] += bias[i];
  }
  if (transform.softcap != 0) {
#pragma omp simd
    for (int i = 0; i < count; ++i) row[i] = transform.capped(row[i]);
  } else if (transform.scale != 1) {
#pragma omp simd
    for (int i = 0; i < count; ++i) row[i] = transform.scaled(row[i]);
  }
}

float largest(const float* logits, int count, float max) {
#pragma omp simd reduction(max : max)
  for (int i = 0; i < count; ++i) max = logits[i] > max ? logits[i] : max;
  return max;
}

float sum_of(const float* logits, int count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += logits[i];
  return sum;
}

void select_top(const float* logits, int count, int64_t first_token, const TopHeap heap) {
  int i = 0;
  for (; i < count && first_token + i < heap.k; ++i) heap.offer(logits[i], first_token + i);
  // Few logits beat the root, so a vector pass rules out most blocks.
  constexpr int kBlock = 32;
  for (; i + kBlock <= count; i += kBlock) {
    const float root = heap.values[0];
    int beating = 0;
#pragma omp simd reduction(| : beating)
    for (int j = 0; j < kBlock; ++j) beating |= logits[i + j] > root;
    if (beating == 0) continue;
    for (int j = i; j < i + kBlock; ++j) heap.offer(logits[j], first_token + j);
  }
  for (; i < count; ++i) heap.offer(logits[i], first_token + i);
}

// To the nearest number without the `dropped` lowest bits.
float rounded(float x, int dropped) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  bits = (bits + (1u << dropped) / 2) >> dropped << dropped;
  memcpy(&x, &bits, sizeof x);
  return x;
}

// Adds the row's terms to a `state` that has their maximum. `leave` sees each logit and its term.
// With `kSquares`, it returns the sum of the terms' squares.
template <bool kSquares, typename Leave>
float add_terms(float* logits, int count, float inverse_temperature, Softmax& state, Leave leave) {
  const float max = state.max;
  float sum = 0;
  float weighted = 0;
  float squares = 0;
#pragma omp simd reduction(+ : sum, weighted, squares)
  for (int i = 0; i < count; ++i) {
    const float exponent = clamp_exponent((logits[i] - max) * inverse_temperature);
    const float term = exp_clamped(exponent);
    sum += term;
    weighted += term * exponent;
    if constexpr (kSquares) squares += term * term;
    leave(logits[i], term);
  }
  state.sum += sum;
  state.weighted += weighted;
  return squares;
}

void accumulate(const Accumulation& pass, int64_t row) {
  const Tile& tile = pass.tile;
  const Transform transform = tile.transform;
  float* const logits = tile.raw.row<float>(row);
  make_logits(logits, tile.columns, tile.bias, transform);

  const Targets& targets = pass.targets;
  for (int64_t i = targets.start(row), end = targets.start(row + 1); i < end; ++i) {
    const int column = tile.column_of(targets.tokens[i]);
    if (column >= 0) targets.values[i] = logits[column];
  }
  const float max = largest(logits, tile.columns, -FLT_MAX);
  if (pass.top.k > 0) {
    const TopHeap heap = pass.top.heap(row);
    if (tile.first_token < heap.k || max > heap.values[0]) {
      select_top(logits, tile.columns, tile.first_token, heap);
    }
  }

  float* const stored = pass.state.row(row);
  Softmax state{stored[0], stored[1], stored[2]};
  const auto [best_tokens, logit_sums, square_sums] = pass.statistics;
  if (best_tokens != nullptr && max > state.max) {
    best_tokens[row] = tile.first_token + (std::find(logits, logits + tile.columns, max) - logits);
  }
  if (logit_sums != nullptr) logit_sums[row] += sum_of(logits, tile.columns);

  const float inverse_temperature = transform.inverse_temperature;
  const float shrink = raise_max(state, std::max(state.max, max), inverse_temperature);
  float* const squares = square_sums == nullptr ? nullptr : square_sums + row;
  const auto add = [&](auto leave) {
    if (squares == nullptr) {
      add_terms<false>(logits, tile.columns, inverse_temperature, state, leave);
    } else {
      *squares = *squares * shrink * shrink +
                 add_terms<true>(logits, tile.columns, inverse_temperature, state, leave);
    }
  };
  const float gain = pass.gain;
  if (pass.mean.data == nullptr) {
    add([](float&, float) {});
  } else if (transform.softcap == 0) {
    add([gain](float& logit, float term) { logit = gain * term; });
  } else {
    // Rounded first, as backward rounds it: the largest logit's weight is then exact.
    const int dropped = tile.element == Element::kBFloat16  ? 16
                        : tile.element == Element::kFloat16 ? 13
                                                            : 0;
    add([=](float& logit, float term) {
      logit = gain * term * rounded(transform.cap_derivative(logit), dropped);
    });
  }
  stored[0] = state.max;
  stored[1] = state.sum;
  stored[2] = state.weighted;

  if (pass.mean.data != nullptr && shrink != 1) {
    float* const mean = pass.mean.row(row);
    for (int64_t i = 0, width = pass.width; i < width; ++i) mean[i] *= shrink;
  }
}

template <typename Direct, typename Derivative>
void make_gradients(float* row, int count, const SoftmaxGradient softmax, const Transform transform,
                    Direct direct, Derivative derivative) {
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    const float through_softmax = logit_gradient(row[i], softmax, transform.inverse_temperature);
    row[i] = (through_softmax + direct(i)) * transform.scale * derivative(row[i]);
  }
}

void differentiate(const Differentiation& pass, int64_t row) {
  const Tile& tile = pass.tile;
  const Transform transform = tile.transform;
  float* const values = tile.raw.row<float>(row);
  make_logits(values, tile.columns, tile.bias, transform);

  const float* const stored = pass.coefficients.row(row);
  const SoftmaxGradient softmax{stored[0], stored[1], stored[2], stored[3]};
  const auto with = [&](auto direct) {
    if (transform.softcap == 0) {
      make_gradients(values, tile.columns, softmax, transform, direct, [](float) { return 1.0f; });
    } else {
      make_gradients(values, tile.columns, softmax, transform, direct,
                     [transform](float logit) { return transform.cap_derivative(logit); });
    }
  };
  if (pass.direct.data == nullptr) {
    with([](int) { return 0.0f; });
  } else {
    with([direct = pass.direct.row<float>(row)](int i) { return direct[i]; });
  }

  const auto add = [&](int64_t token, float value) {
    if (const int column = tile.column_of(token); column >= 0) values[column] += value;
  };
  for (int64_t i = pass.targets.start(row), end = pass.targets.start(row + 1); i < end; ++i) {
    add(pass.targets.tokens[i], pass.targets.values[i]);
  }
  for (int64_t i = 0; i < pass.top.k; ++i) {
    add(pass.top.tokens.row(row)[i], pass.top.values.row(row)[i]);
  }
}

}  // namespace

InstructionSet widest_instruction_set() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
    return InstructionSet::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return InstructionSet::kAvx2;
#endif
  return InstructionSet::kBaseline;
}

void run_row(InstructionSet set, const Accumulation& pass, int64_t row) {
  run(set, [&] { accumulate(pass, row); });
}

void run_row(InstructionSet set, const Differentiation& pass, int64_t row) {
  run(set, [&] { differentiate(pass, row); });
}

}  // namespace trainer_rank
