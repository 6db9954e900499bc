// Feeds two ledgers for each device from PyTorch's CUDA caching allocator.
#pragma once

#include "memory/ledger.h"

namespace trainer_rank {

struct CudaLedgers {
  Ledger requested;  // follows `requested_bytes` in torch.cuda.memory_stats
  Ledger reserved;   // follows `reserved_bytes`
};

// Attaches the hook on the first call, for the life of the process. Throws wherever the hook would
// see nothing: before CUDA is initialised, under another allocator backend, or with caching off.
CudaLedgers& cuda_ledgers(int device);

}  // namespace trainer_rank
