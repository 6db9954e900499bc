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

inline float largest(const float* logits, int64_t count, float max) {
#pragma omp simd reduction(max : max)
  for (int64_t i = 0; i < count; ++i) max = logits[i] > max ? logits[i] : max;
  return max;
}

// A binary heap with the smallest value at the root.
struct MinHeap {
  float* values;
  int64_t* tokens;

  void place(int64_t slot, float value, int64_t token) const {
    values[slot] = value;
    tokens[slot] = token;
  }

  void push(int64_t size, float value, int64_t token) const {
    int64_t slot = size;
    while (slot > 0 && value < values[(slot - 1) / 2]) {
      const int64_t parent = (slot - 1) / 2;
      place(slot, values[parent], tokens[parent]);
      slot = parent;
    }
    place(slot, value, token);
  }

  void replace_root(int64_t size, float value, int64_t token) const {
    int64_t slot = 0;
    for (int64_t child = 1; child < size; child = 2 * slot + 1) {
      if (child + 1 < size && values[child + 1] < values[child]) ++child;
      if (!(values[child] < value)) break;
      place(slot, values[child], tokens[child]);
      slot = child;
    }
    place(slot, value, token);
  }
};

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

void accumulate_row(InstructionSet set, const float* logits, int64_t count,
                    float inverse_temperature, Softmax& state) {
  run(set, [=, &state] {
    const float max = largest(logits, count, state.max);
    float sum = 0;
    float weighted = 0;
#pragma omp simd reduction(+ : sum, weighted)
    for (int64_t i = 0; i < count; ++i) {
      const float exponent = clamp_exponent((logits[i] - max) * inverse_temperature);
      const float term = exp_clamped(exponent);
      sum += term;
      weighted += term * exponent;
    }
    raise_max(state, max, inverse_temperature);
    state.sum += sum;
    state.weighted += weighted;
  });
}

void select_row(InstructionSet set, const float* logits, int64_t count, int64_t first_token,
                int64_t k, float* values, int64_t* tokens) {
  run(set, [=] {
    const MinHeap heap{values, tokens};
    int64_t i = 0;
    for (; i < count && first_token + i < k; ++i) {
      heap.push(first_token + i, logits[i], first_token + i);
    }
    // Few logits beat the root, so a vector pass rules out most blocks.
    constexpr int64_t kBlock = 64;
    for (; i < count; i += kBlock) {
      const int64_t end = std::min(i + kBlock, count);
      const float root = values[0];
      int beating = 0;
#pragma omp simd reduction(+ : beating)
      for (int64_t j = i; j < end; ++j) beating += logits[j] > root;
      if (beating == 0) continue;
      for (int64_t j = i; j < end; ++j) {
        if (logits[j] > values[0]) heap.replace_root(k, logits[j], first_token + j);
      }
    }
  });
}

void differentiate_row(InstructionSet set, float* logits, int64_t count, SoftmaxGradient row,
                       const float* direct, Transform transform) {
  const auto pass = [=](auto direct_at, auto derivative_at) {
    run(set, [=] {
      float* const out = logits;
      const SoftmaxGradient coefficients = row;
      const Transform by = transform;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        const float through_softmax = logit_gradient(out[i], coefficients, by.inverse_temperature);
        out[i] = (through_softmax + direct_at(i)) * by.scale * derivative_at(out[i]);
      }
    });
  };
  const auto with_softcap = [=](auto direct_at) {
    if (transform.softcap == 0) return pass(direct_at, [](float) { return 1.0f; });
    const float inverse = 1 / transform.softcap;
    pass(direct_at, [inverse](float logit) { return softcap_derivative(logit, inverse); });
  };
  if (direct == nullptr) return with_softcap([](int64_t) { return 0.0f; });
  with_softcap([direct](int64_t i) { return direct[i]; });
}

}  // namespace trainer_rank
