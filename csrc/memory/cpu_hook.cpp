#include "memory/cpu_hook.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>
#include <omp.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "memory/heap.h"

namespace trainer_rank {
namespace {

constexpr size_t huge_page_bytes = size_t{2} << 20;

std::atomic<int> huge_page_requests{0};

// Only advice: where it is refused or switched off, the block has ordinary pages.
void advise_huge_pages(void* data, size_t size) {
  if (size < huge_page_bytes || huge_page_requests.load(std::memory_order_relaxed) == 0) return;
  const size_t into_page = reinterpret_cast<uintptr_t>(data) % getpagesize();
  madvise(static_cast<char*>(data) - into_page, size + into_page, MADV_HUGEPAGE);
}

// Sizes live in the ledger rather than in a header before each block. The wrapped allocator, and
// so the profiler, then sees the true size, and `raw_allocate` keeps working for oneDNN.
class TrackedAllocator final : public c10::Allocator {
 public:
  // Leaked, because tensors are still freed after static destructors have run.
  static TrackedAllocator& instance() {
    static auto* const allocator = new TrackedAllocator(*c10::GetCPUAllocator());
    return *allocator;
  }

  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, nullptr, &release, c10::DeviceType::CPU};
    const bool by_worker = omp_get_thread_num() != 0;
    void* data = nullptr;
    try {
      data = wrapped_.raw_allocate(size);
    } catch (const c10::Error& error) {
      ledger.fail(static_cast<int64_t>(size), by_worker);
      C10_THROW_ERROR(OutOfMemoryError, error.what_without_backtrace());
    }
    if (!ledger.allocate(reinterpret_cast<uintptr_t>(data), static_cast<int64_t>(size),
                         by_worker)) {
      wrapped_.raw_deallocate(data);
      C10_THROW_ERROR(
          OutOfMemoryError,
          c10::str("CPU out of memory. Tried to allocate ", size, " bytes with ",
                   ledger.headroom_bytes().value_or(0), " bytes left under the limit."));
    }
    advise_huge_pages(data, size);
    keep_heap_under_ceilings(ledger, static_cast<int64_t>(size));
    return {data, data, &release, c10::DeviceType::CPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* destination, const void* source, size_t count) const override {
    wrapped_.copy_data(destination, source, count);
  }

  Ledger ledger;

 private:
  explicit TrackedAllocator(c10::Allocator& wrapped) : wrapped_(wrapped) {}

  // The ledger hears first: once the block is returned, another thread may be given its address.
  static void release(void* data) {
    if (data == nullptr) return;
    instance().ledger.release(reinterpret_cast<uintptr_t>(data));
    instance().wrapped_.raw_deallocate(data);
  }

  c10::Allocator& wrapped_;
};

}  // namespace

HugePages::HugePages() { ++huge_page_requests; }

HugePages::~HugePages() { --huge_page_requests; }

void install_cpu_hook() {
  if (c10::GetCPUAllocator()->raw_deleter() == nullptr) return;  // it cannot be wrapped
  c10::SetCPUAllocator(&TrackedAllocator::instance());
}

Ledger& cpu_ledger() {
  TORCH_CHECK(c10::GetCPUAllocator() == &TrackedAllocator::instance(),
              "another library has installed its own CPU allocator in PyTorch");
  return TrackedAllocator::instance().ledger;
}

}  // namespace trainer_rank
