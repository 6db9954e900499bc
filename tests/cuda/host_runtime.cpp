// A simulated CUDA runtime and driver: two pretend devices whose memory is host address space.
// PyTorch's real caching allocator runs on it. Kernels do not, so nothing here is a GPU result.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

namespace {

constexpr int kDevices = 2;
constexpr size_t kDeviceBytes = size_t{16} << 30;
constexpr int kMapFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Allocation {
  int device;
  size_t bytes;
};

std::mutex mutex;
auto& allocations = *new std::map<void*, Allocation>;
size_t used[kDevices];
thread_local int current = 0;
std::atomic<uintptr_t> next_handle{0x1000};
std::atomic<bool> streams_busy{false};
std::atomic<int> synchronizations{0};
std::atomic<int> frees{0};

template <typename T>
cudaError_t give(T* out, T value) {
  *out = value;
  return cudaSuccess;
}

template <typename Handle>
cudaError_t give_handle(Handle* out) {
  return give(out, reinterpret_cast<Handle>(next_handle += 0x100));
}

cudaError_t synchronize() {
  ++synchronizations;
  return cudaSuccess;
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

extern "C" {

// For the tests.
void host_runtime_set_streams_busy(int busy) { streams_busy = busy; }
int host_runtime_synchronizations() { return synchronizations; }
int host_runtime_frees() { return frees; }

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const std::lock_guard lock(mutex);
  if (used[current] + bytes > kDeviceBytes) return cudaErrorMemoryAllocation;
  *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kMapFlags, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  used[current] += bytes;
  allocations[*pointer] = {current, bytes};
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  const std::lock_guard lock(mutex);
  if (const auto node = allocations.extract(pointer)) {
    used[node.mapped().device] -= node.mapped().bytes;
    munmap(pointer, node.mapped().bytes);
    ++frees;
  }
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const std::lock_guard lock(mutex);
  *total = kDeviceBytes;
  return give(free, kDeviceBytes - used[current]);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "simulated runtime");
  properties->major = 8;
  properties->totalGlobalMem = kDeviceBytes;
  properties->multiProcessorCount = 1;
  properties->warpSize = 32;
  properties->memoryBusWidth = 5120;
  return cudaSuccess;
}

// transformers chooses how to run experts by the memory's bandwidth.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return give(value, attribute == cudaDevAttrMemoryClockRate ? 1'500'000 : 0);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t n, cudaMemcpyKind, cudaStream_t) {
  std::memcpy(to, from, n);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device < kDevices ? give(&current, device) : cudaErrorInvalidDevice;
}

cudaError_t cudaGetDevice(int* device) { return give(device, current); }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, kDevices); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return synchronize(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return synchronize(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return synchronize(); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return give_handle(event); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return streams_busy ? cudaErrorNotReady : cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return give_handle(stream);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *greatest = -1;
  return give(least, 0);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status, cudaStreamCaptureStatusNone);
}

// Its later parameters differ between CUDA versions, so it is bound by symbol name.
cudaError_t capture_info(cudaStream_t, cudaStreamCaptureStatus*) asm("cudaStreamGetCaptureInfo");
cudaError_t capture_info(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status, cudaStreamCaptureStatusNone);
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(0x10);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

// Expandable segments. Pages count against the device, but nothing is mapped at their addresses.

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* const ours = dlsym(RTLD_DEFAULT, name);
  *function = ours ? ours : reinterpret_cast<void*>(unsupported);
  return give(result, cudaDriverEntryPointSuccess);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  void* const range = mmap(nullptr, bytes, PROT_NONE, kMapFlags, -1, 0);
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

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  cudaFree(reinterpret_cast<void*>(handle));
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr, size_t) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) {
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}

}  // extern "C"
