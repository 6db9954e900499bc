// CPU kernels for one row of a tile of logits. Raw pointers, no torch, no threads.
#pragma once

#include <cstdint>

#include "head/row_math.h"

namespace trainer_rank {

// The baseline is SSE2 on x86-64 and NEON on aarch64.
enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

InstructionSet widest_instruction_set();

// Folds `count` more logits into `state`.
void accumulate_row(InstructionSet set, const float* logits, int64_t count,
                    float inverse_temperature, Softmax& state);

// Keeps the k largest logits of a row, unordered, in `values` and `tokens`. The logits are those of
// tokens `first_token` onwards, and a row must be fed from token 0 upwards without gaps.
void select_row(InstructionSet set, const float* logits, int64_t count, int64_t first_token,
                int64_t k, float* values, int64_t* tokens);

struct Transform {
  float inverse_temperature;
  float scale;
  float softcap;  // 0 for none
};

// Replaces each logit by the gradient of the matrix product that it was made from. `direct` is the
// gradient that reaches the logits other than through the softmax, or null.
void differentiate_row(InstructionSet set, float* logits, int64_t count, SoftmaxGradient row,
                       const float* direct, Transform transform);

}  // namespace trainer_rank
