// The simulated devices, which describe themselves as H100s, and their streams and events.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "runtime.h"

using namespace simulated;

namespace {

constexpr size_t kH100Mebibytes = 80500;  // what is left once a process has its context

thread_local int current = 0;
std::atomic<bool> streams_busy{false};

int device_count() {
  const char* const variable = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::string_view visible = variable ? variable : "0";
  return visible.empty() ? 0 : 1 + std::count(visible.begin(), visible.end(), ',');
}

// The runtime's and the driver's attributes have the same numbers.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      return 9;
    case cudaDevAttrMultiProcessorCount:
      return 132;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return 32;
    case cudaDevAttrMaxGridDimX:
      return INT32_MAX;
    case cudaDevAttrMaxRegistersPerBlock:
      return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return 227 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return 228 << 10;
    case cudaDevAttrL2CacheSize:
      return 50 << 20;
    case cudaDevAttrClockRate:
      return 1'980'000;
    // transformers chooses how to run experts by the memory's bandwidth.
    case cudaDevAttrMemoryClockRate:
      return 2'619'000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 5120;
    default:
      return 0;
  }
}

cudaError_t synchronize() {
  synchronizations += !has_just_waited;
  has_just_waited = false;
  return cudaSuccess;
}

cudaError_t query() { return streams_busy ? cudaErrorNotReady : cudaSuccess; }
CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

int simulated::current_device() { return current; }

size_t simulated::device_bytes() {
  static const char* const variable = std::getenv("SIMULATED_CARD_MIB");
  static const size_t mebibytes = variable ? std::strtoull(variable, nullptr, 10) : kH100Mebibytes;
  return mebibytes << 20;
}

extern "C" {

int64_t simulated_launches() { return launches; }
int64_t simulated_synchronizations() { return synchronizations; }
void simulated_set_streams_busy(int busy) { streams_busy = busy; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  std::strcpy(card->name, "simulated H100");
  card->totalGlobalMem = device_bytes();
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->maxThreadsDim[0] = card->maxThreadsDim[1] = card->maxThreadsPerBlock;
  card->maxThreadsDim[2] = 64;
  card->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
  card->maxGridSize[1] = card->maxGridSize[2] = 65535;
  card->regsPerBlock = card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device < device_count() ? give(&current, device) : cudaErrorInvalidDevice;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *greatest = -1;
  return give(least, 0);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* const ours = dlsym(RTLD_DEFAULT, name);
  *function = ours ? ours : reinterpret_cast<void*>(unsupported);
  return give(result, cudaDriverEntryPointSuccess);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

}  // extern "C"

SIMULATED(cudaGetDevice, (int* device), give(device, current))
SIMULATED(cudaGetDeviceCount, (int* count), give(count, device_count()))
SIMULATED(cudaDriverGetVersion, (int* version), give(version, CUDART_VERSION))
SIMULATED(cudaDeviceGetAttribute, (int* value, int which), give(value, attribute(which)))
SIMULATED(cuDeviceGetAttribute, (int* value, int which), give(value, attribute(which)))
SIMULATED(cuCtxGetCurrent, (uintptr_t* context), give<uintptr_t>(context, 0x10))
SUCCEEDS(cuInit)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaPeekAtLastError)

// All work is done as soon as it is queued, unless a test has made the streams busy.
GIVES_HANDLE(cudaStreamCreate)
GIVES_HANDLE(cudaStreamCreateWithFlags)
GIVES_HANDLE(cudaStreamCreateWithPriority)
GIVES_HANDLE(cudaEventCreate)
GIVES_HANDLE(cudaEventCreateWithFlags)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaStreamWaitEvent)
SIMULATED(cudaStreamGetPriority, (void*, int* priority), give(priority, 0))
SIMULATED(cudaStreamQuery, (), query())
SIMULATED(cudaEventQuery, (), query())
SIMULATED(cudaDeviceSynchronize, (), synchronize())
SIMULATED(cudaStreamSynchronize, (), synchronize())
SIMULATED(cudaEventSynchronize, (), synchronize())
// Nothing takes time here. It is not zero, because tuners divide by it.
SIMULATED(cudaEventElapsedTime, (float* milliseconds), give(milliseconds, 1.0f))

// No stream is ever captured into a graph.
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SIMULATED(cudaStreamIsCapturing, (void*, int* status),
          give<int>(status, cudaStreamCaptureStatusNone))
SIMULATED(cuStreamIsCapturing, (void*, int* status), give<int>(status, cudaStreamCaptureStatusNone))
SIMULATED(cudaStreamGetCaptureInfo, (void*, int* status),
          give<int>(status, cudaStreamCaptureStatusNone))
