// Feeds a ledger from PyTorch's CPU allocator.
#pragma once

#include "memory/ledger.h"

namespace trainer_rank {

// Wraps the current CPU allocator, once and for the life of the process. Tensors allocated before
// this call are never seen, not even when they are freed.
void install_cpu_hook();

// Throws if the hook could not be installed, or if another allocator has since replaced it.
Ledger& cpu_ledger();

// While one exists, large tensors ask the kernel for huge pages. malloc gives a micro-batch's
// activations back after each backward, and faulting them in again 4 KiB at a time costs a tenth
// of a step.
class HugePages {
 public:
  HugePages();
  ~HugePages();
  HugePages(const HugePages&) = delete;
  HugePages& operator=(const HugePages&) = delete;
};

}  // namespace trainer_rank
