// Keeps malloc's heap from making the process much larger than its tensors. No torch in here.
//
// glibc keeps freed blocks of up to 32 MiB for reuse, and tensors of ragged sizes reuse them
// poorly. Giving them back costs page faults later, so it is done only near a ceiling.
//
// `tensors` is the ledger of the CPU's tensors. What else is resident after a trim, such as
// Python's objects and autograd's nodes, is the *overhead*. No trim can lower it.
#pragma once

#include <cstdint>
#include <optional>

#include "memory/ledger.h"

namespace trainer_rank {

// The bytes of this process that are in RAM and belong to no file. 0 if Linux does not say.
int64_t resident_bytes();

// About what a trim would give back. Overhead that is newer than the last trim is in it too.
int64_t unused_heap_bytes(const Ledger& tensors);

// Gives the heap's unused pages back to the system. Only glibc's malloc can be asked to.
void trim_heap(const Ledger& tensors);

// From construction until `close` or destruction, the heap is trimmed whenever the process is about
// to pass `process_bytes`, or the tensors and the unused heap together `heap_bytes`. That is
// checked each time another `interval_bytes` have been allocated, and a trim must promise to gain
// as much. Of several ceilings the lowest holds. A forked child has none of its parent's.
class HeapCeiling {
 public:
  HeapCeiling(int64_t process_bytes, std::optional<int64_t> heap_bytes, int64_t interval_bytes);
  ~HeapCeiling();
  HeapCeiling(const HeapCeiling&) = delete;
  HeapCeiling& operator=(const HeapCeiling&) = delete;

  void close();

 private:
  static void publish_lowest();

  const int64_t process_bytes_, heap_bytes_, interval_bytes_;
};

// For the allocator to call once the ledger has a new block, and before the block is written to.
void keep_heap_under_ceilings(const Ledger& tensors, int64_t block_bytes);

}  // namespace trainer_rank
