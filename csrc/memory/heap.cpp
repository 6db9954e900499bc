#include "memory/heap.h"

#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

namespace trainer_rank {
namespace {

constexpr int64_t no_ceiling = 0;

// Threads may race on these. That can only move a check, or repeat one.
std::atomic<int64_t> ceiling{no_ceiling};
std::atomic<int64_t> interval{0};
std::atomic<int64_t> allocated_since_check{0};

}  // namespace

int64_t resident_bytes() {
  std::FILE* const statm = std::fopen("/proc/self/statm", "re");
  if (statm == nullptr) return 0;
  long resident_pages = 0, file_pages = 0;
  const bool parsed = std::fscanf(statm, "%*d %ld %ld", &resident_pages, &file_pages) == 2;
  std::fclose(statm);
  return parsed ? int64_t{resident_pages - file_pages} * getpagesize() : 0;
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void set_heap_ceiling(int64_t ceiling_bytes, int64_t interval_bytes) {
  interval = interval_bytes;
  allocated_since_check = interval_bytes;  // so that the next block is checked
  ceiling = ceiling_bytes;
}

void clear_heap_ceiling() { ceiling = no_ceiling; }

void keep_heap_under_ceiling(int64_t block_bytes) {
  const int64_t ceiling_bytes = ceiling.load(std::memory_order_relaxed);
  if (ceiling_bytes == no_ceiling || (allocated_since_check += block_bytes) < interval) return;
  allocated_since_check = 0;
  if (resident_bytes() + block_bytes + interval <= ceiling_bytes) return;
  trim_heap();
  if (resident_bytes() > ceiling_bytes) clear_heap_ceiling();
}

}  // namespace trainer_rank
