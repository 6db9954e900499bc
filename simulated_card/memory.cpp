// The simulated devices' memory, which is host address space, and copies to and from it.
// PyTorch's real caching allocator runs on it, with and without expandable segments.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "runtime.h"

using namespace simulated;

namespace {

constexpr int kHost = -1;  // in place of a device, for pinned memory
constexpr size_t kHostBytes = size_t{4} << 40;
constexpr size_t kHostFreeBytes = size_t{512} << 30;  // at the start
constexpr int kMapFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Allocation {
  int device;
  size_t bytes;
};

// The tables are never destroyed, because libraries still free memory while the process exits.
std::mutex mutex;
auto& allocations = *new std::map<const void*, Allocation>;
auto& used_bytes = *new std::map<int, size_t>;
// What other processes hold.
auto& others_bytes = *new std::map<int, size_t>{{kHost, kHostBytes - kHostFreeBytes}};
std::atomic<int64_t> mallocs{0}, frees{0}, bytes_to_host{0}, bytes_to_device{0};

size_t total_bytes(int device) { return device == kHost ? kHostBytes : device_bytes(); }

size_t free_bytes(int device) {
  return total_bytes(device) - used_bytes[device] - others_bytes[device];
}

void* map_pages(size_t bytes) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kMapFlags, -1, 0);
}

cudaError_t allocate(void** pointer, size_t bytes, int device) {
  if (bytes == 0) return give<void*>(pointer, nullptr);
  const std::lock_guard lock(mutex);
  if (bytes > free_bytes(device)) return cudaErrorMemoryAllocation;
  void* const pages = map_pages(bytes);
  if (pages == MAP_FAILED) return cudaErrorMemoryAllocation;
  if (kDropsKernels) madvise(pages, bytes, MADV_NOHUGEPAGE);
  used_bytes[device] += bytes;
  allocations[pages] = {device, bytes};
  mallocs += device != kHost;
  return give(pointer, pages);
}

cudaError_t release(void* pointer) {
  const std::lock_guard lock(mutex);
  if (const auto node = allocations.extract(pointer)) {
    const auto [device, bytes] = node.mapped();
    used_bytes[device] -= bytes;
    munmap(pointer, bytes);
    frees += device != kHost;
  }
  return cudaSuccess;
}

bool is_pinned(const void* pointer) {
  const std::lock_guard lock(mutex);
  auto after = allocations.upper_bound(pointer);
  if (after == allocations.begin()) return false;
  const auto& [start, allocation] = *--after;
  return allocation.device == kHost && pointer < static_cast<const char*>(start) + allocation.bytes;
}

// Pinned memory is ours, so its whole pages are given back to the system in place of being written.
// They then read as zeros, and hundreds of GiB of them take no memory.
void fill_with_zeros(char* to, size_t bytes) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  const size_t head = -reinterpret_cast<uintptr_t>(to) % page;
  if (bytes >= head + page && is_pinned(to)) {
    const size_t whole = (bytes - head) / page * page;
    madvise(to + head, whole, MADV_DONTNEED);
    std::memset(to, 0, head);
    std::memset(to + head + whole, 0, bytes - head - whole);
  } else {
    std::memset(to, 0, bytes);
  }
}

void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, bool blocks) {
  if (!kDropsKernels) {
    std::memcpy(to, from, bytes);
  } else if (kind == cudaMemcpyDeviceToHost) {
    fill_with_zeros(static_cast<char*>(to), bytes);
  }
  if (kind == cudaMemcpyDeviceToHost) bytes_to_host += bytes;
  if (kind == cudaMemcpyHostToDevice) bytes_to_device += bytes;
  launch();
  if (blocks) {
    ++synchronizations;
    has_just_waited = true;
  }
}

}  // namespace

extern "C" {

int64_t simulated_mallocs() { return mallocs; }
int64_t simulated_frees() { return frees; }
int64_t simulated_bytes_to_host() { return bytes_to_host; }
int64_t simulated_bytes_to_device() { return bytes_to_device; }

size_t simulated_host_free_bytes() {
  const std::lock_guard lock(mutex);
  return free_bytes(kHost);
}

// Has other processes take or give back memory, until `bytes` are free. False if that is too many.
bool simulated_set_free_bytes(int device, size_t bytes) {
  const std::lock_guard lock(mutex);
  const size_t most = total_bytes(device) - used_bytes[device];
  if (bytes <= most) others_bytes[device] = most - bytes;
  return bytes <= most;
}

// Gives an allocation's pages back and keeps its addresses, without its owner being told.
void simulated_unmap(const void* pointer) {
  const std::lock_guard lock(mutex);
  Allocation& allocation = allocations.at(pointer);
  used_bytes[allocation.device] -= std::exchange(allocation.bytes, 0);
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, current_device());
}
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, kHost);
}
cudaError_t cudaFree(void* pointer) { return release(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const std::lock_guard lock(mutex);
  *total = device_bytes();
  return give(free, free_bytes(current_device()));
}

// PyTorch asks this only to learn whether host memory is pinned.
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  return give(&attributes->type,
              is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  copy(to, from, bytes, kind, kind != cudaMemcpyDeviceToDevice);
  return cudaSuccess;
}

// A copy from or to pageable memory may wait for the stream, in spite of this function's name.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  const bool pageable = (kind == cudaMemcpyHostToDevice && !is_pinned(from)) ||
                        (kind == cudaMemcpyDeviceToHost && !is_pinned(to));
  copy(to, from, bytes, kind, pageable);
  return cudaSuccess;
}

// Expandable segments. Their pages count against the device, but are not mapped at their addresses.

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  void* const range = map_pages(bytes);
  *address = reinterpret_cast<CUdeviceptr>(range);
  return range == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  munmap(reinterpret_cast<void*>(address), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  void* page = nullptr;
  if (cudaMalloc(&page, bytes) != cudaSuccess) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(page);
  return CUDA_SUCCESS;
}

}  // extern "C"

SIMULATED(cuMemRelease, (void* page), release(page))
SUCCEEDS(cuMemMap)
SUCCEEDS(cuMemUnmap)
SUCCEEDS(cuMemSetAccess)
