// Calls the library of CUDA kernels. Only a build against a CUDA torch defines these.
#pragma once

#include <c10/core/Device.h>

#include <string>

#include "head/passes.h"

namespace trainer_rank {

// The library stays open for the life of the process. Throws if it cannot be opened.
void open_cuda_kernels(const std::string& path);

// Queues a pass on the device's current stream. Throws if the launch fails.
void run_on_cuda(const Accumulation& pass, c10::Device device);
void run_on_cuda(const Differentiation& pass, c10::Device device);

}  // namespace trainer_rank
