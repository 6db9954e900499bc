// The entry points of the CUDA kernels. They are a library of their own, which nvcc builds without
// torch's headers and the extension opens at run time: the extension then needs no nvcc.
#pragma once

#include "head/passes.h"

// Each queues a pass on `stream`, a cudaStream_t of `device`, and does not wait for it. The tile
// must not be empty. They return null, or what went wrong with the launch.
extern "C" {

[[gnu::visibility("default")]] const char* trainer_rank_accumulate(
    const trainer_rank::Accumulation& pass, int device, void* stream);

[[gnu::visibility("default")]] const char* trainer_rank_differentiate(
    const trainer_rank::Differentiation& pass, int device, void* stream);
}
