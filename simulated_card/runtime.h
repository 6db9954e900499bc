// What the parts of the simulated runtime share.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>

namespace simulated {

// Whether the library was built with kernels.cpp. Device memory then holds no values.
#ifdef DROPS_KERNELS
constexpr bool kDropsKernels = true;
#else
constexpr bool kDropsKernels = false;
#endif

inline std::atomic<int64_t> launches{0};
inline std::atomic<int64_t> synchronizations{0};
// PyTorch follows a blocking copy with a wait for the stream, and the two count as one.
inline thread_local bool has_just_waited = false;

inline cudaError_t launch() {
  ++launches;
  has_just_waited = false;
  return cudaSuccess;
}

template <typename T>
cudaError_t give(T* out, T value) {
  *out = value;
  return cudaSuccess;
}

template <typename Handle>
cudaError_t give_handle(Handle* out) {
  static std::atomic<uintptr_t> next{0x1000};
  return give(out, reinterpret_cast<Handle>(next += 0x100));
}

int current_device();
size_t device_bytes();

}  // namespace simulated

// These define a function by its symbol alone, whatever parameters the headers give it.
#define SIMULATED(name, parameters, result)        \
  extern "C" int sim_##name parameters asm(#name); \
  extern "C" int sim_##name parameters { return result; }
#define SUCCEEDS(name) SIMULATED(name, (), 0)
#define LAUNCHES(name) SIMULATED(name, (), simulated::launch())
#define GIVES_HANDLE(name) SIMULATED(name, (void** out), simulated::give_handle(out))
