// Keeps malloc's heap from making the process much larger than its tensors. No torch in here.
//
// glibc keeps freed blocks of up to 32 MiB for reuse, and tensors of ragged sizes reuse them
// poorly. Giving them back costs page faults later, so it is done only near a ceiling.
#pragma once

#include <cstdint>

namespace trainer_rank {

// The bytes of this process that are in RAM and belong to no file. 0 if Linux does not say.
int64_t resident_bytes();

// Gives the heap's unused pages back to the system. Only glibc's malloc can be asked to.
void trim_heap();

// From now on, trims the heap whenever `resident_bytes` is about to pass `ceiling_bytes`. That is
// checked each time another `interval_bytes` have been allocated. The ceiling holds until it is
// replaced or cleared, or until the process is above it even after a trim.
void set_heap_ceiling(int64_t ceiling_bytes, int64_t interval_bytes);
void clear_heap_ceiling();

// For the allocator to call with each new block, before the block is written to.
void keep_heap_under_ceiling(int64_t block_bytes);

}  // namespace trainer_rank
