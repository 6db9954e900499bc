#include "memory/heap.h"

#include <malloc.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <limits>
#include <mutex>
#include <vector>

namespace trainer_rank {
namespace {

constexpr int64_t none = std::numeric_limits<int64_t>::max();

// Threads may race on these. That can only move a check or a trim, or repeat one.
std::atomic<int64_t> process_ceiling{none};
std::atomic<int64_t> heap_ceiling{none};
std::atomic<int64_t> interval{none};
std::atomic<int64_t> allocated_since_check{0};
std::atomic<int64_t> overhead{none};

struct OpenCeilings {
  std::mutex mutex;
  std::vector<const HeapCeiling*> all;
};

// Leaked, because a ceiling may be closed after static destructors have run.
OpenCeilings& open_ceilings() {
  static OpenCeilings* const open = [] {
    pthread_atfork([] { open_ceilings().mutex.lock(); }, [] { open_ceilings().mutex.unlock(); },
                   [] {
                     open_ceilings().all.clear();
                     interval = none;
                     open_ceilings().mutex.unlock();
                   });
    return new OpenCeilings;
  }();
  return *open;
}

// The overhead is the least that has been resident beside the tensors since the last trim.
int64_t unused_of(int64_t resident, int64_t tensor_bytes) {
  const int64_t beside_tensors = resident - tensor_bytes;
  const int64_t least = std::min(overhead.load(), beside_tensors);
  overhead = least;
  return beside_tensors - least;
}

void trim_beside(int64_t tensor_bytes) {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
  overhead = resident_bytes() - tensor_bytes;
}

}  // namespace

int64_t resident_bytes() {
  std::FILE* const statm = std::fopen("/proc/self/statm", "re");
  if (statm == nullptr) return 0;
  long resident_pages = 0, file_pages = 0;
  const bool parsed = std::fscanf(statm, "%*d %ld %ld", &resident_pages, &file_pages) == 2;
  std::fclose(statm);
  return parsed ? int64_t{resident_pages - file_pages} * getpagesize() : 0;
}

int64_t unused_heap_bytes(const Ledger& tensors) {
  return unused_of(resident_bytes(), tensors.level_bytes());
}

void trim_heap(const Ledger& tensors) { trim_beside(tensors.level_bytes()); }

HeapCeiling::HeapCeiling(int64_t process_bytes, std::optional<int64_t> heap_bytes,
                         int64_t interval_bytes)
    : process_bytes_(process_bytes),
      heap_bytes_(heap_bytes.value_or(none)),
      interval_bytes_(interval_bytes) {
  const std::lock_guard lock(open_ceilings().mutex);
  open_ceilings().all.push_back(this);
  publish_lowest();
  allocated_since_check = interval_bytes;  // so that the next block is checked
}

HeapCeiling::~HeapCeiling() { close(); }

void HeapCeiling::close() {
  const std::lock_guard lock(open_ceilings().mutex);
  auto& all = open_ceilings().all;
  all.erase(std::remove(all.begin(), all.end(), this), all.end());
  publish_lowest();
}

void HeapCeiling::publish_lowest() {
  int64_t process_bytes = none, heap_bytes = none, interval_bytes = none;
  for (const HeapCeiling* one : open_ceilings().all) {
    process_bytes = std::min(process_bytes, one->process_bytes_);
    heap_bytes = std::min(heap_bytes, one->heap_bytes_);
    interval_bytes = std::min(interval_bytes, one->interval_bytes_);
  }
  process_ceiling = process_bytes;
  heap_ceiling = heap_bytes;
  interval = interval_bytes;
}

void keep_heap_under_ceilings(const Ledger& tensors, int64_t block_bytes) {
  const int64_t interval_bytes = interval.load(std::memory_order_relaxed);
  if (interval_bytes == none || (allocated_since_check += block_bytes) < interval_bytes) return;
  allocated_since_check = 0;
  const int64_t resident = resident_bytes(), written = tensors.level_bytes() - block_bytes;
  const int64_t unused = unused_of(resident, written), until_next = block_bytes + interval_bytes;
  const bool is_near =
      resident + until_next > process_ceiling || written + unused + until_next > heap_ceiling;
  if (is_near && unused >= interval_bytes) trim_beside(written);
}

}  // namespace trainer_rank
