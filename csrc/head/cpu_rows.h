// CPU kernels for one row of a tile, which they are given as floats. Raw pointers, no torch, no
// threads.
#pragma once

#include <cstdint>

#include "head/passes.h"

namespace trainer_rank {

// The baseline is SSE2 on x86-64 and NEON on aarch64.
enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

InstructionSet widest_instruction_set();

// A row is read from memory once: every step after the first finds it in the nearest cache.
void run_row(InstructionSet set, const Accumulation& pass, int64_t row);
void run_row(InstructionSet set, const Differentiation& pass, int64_t row);

}  // namespace trainer_rank
