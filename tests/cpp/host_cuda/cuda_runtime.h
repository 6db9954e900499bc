// As much of CUDA as the head's kernels use, so that a C++ compiler can build and run their source.
// A block is real threads with barriers, and blocks run one after another. It shows wrong results,
// bad accesses and, under ThreadSanitizer, missing barriers. It shows nothing about a GPU's speed.
#pragma once

#include <pthread.h>

#include <bit>
#include <cstdint>
#include <deque>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // and so, as on a GPU, it starts with what the last block left

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};

using cudaStream_t = struct CUstream_st*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };

inline thread_local dim3 threadIdx, blockIdx;

// What the last launch was given, for tests of the code that calls it.
extern "C" {
[[gnu::used]] inline int host_cuda_device = -1;
[[gnu::used]] inline void* host_cuda_stream = nullptr;
}

namespace host_cuda {

constexpr unsigned kLanes = 32;

class Barrier {
 public:
  explicit Barrier(unsigned threads) { pthread_barrier_init(&barrier_, nullptr, threads); }
  ~Barrier() { pthread_barrier_destroy(&barrier_); }
  void wait() { pthread_barrier_wait(&barrier_); }

 private:
  pthread_barrier_t barrier_;
};

struct Warp {
  Barrier barrier{kLanes};
  uint32_t slots[2][kLanes];
};

inline thread_local Barrier* block;
inline thread_local Warp* warp;
inline thread_local unsigned exchanges;

// Every lane's value. Two sets of slots take turns, so one barrier is enough.
inline const uint32_t* exchange(uint32_t value) {
  uint32_t* const slots = warp->slots[exchanges++ % 2];
  slots[threadIdx.x % kLanes] = value;
  warp->barrier.wait();
  return slots;
}

}  // namespace host_cuda

// A thread that misses one of these hangs the others, as it may on a GPU.
inline void __syncthreads() { host_cuda::block->wait(); }
inline void __syncwarp() { host_cuda::warp->barrier.wait(); }

template <typename T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  const uint32_t* const lanes = host_cuda::exchange(std::bit_cast<uint32_t>(value));
  return std::bit_cast<T>(lanes[(threadIdx.x % host_cuda::kLanes) ^ distance]);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const uint32_t* const lanes = host_cuda::exchange(vote);
  unsigned votes = 0;
  for (unsigned lane = 0; lane < host_cuda::kLanes; ++lane) votes |= lanes[lane] << lane;
  return votes;
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }

inline cudaError_t cudaSetDevice(int device) {
  host_cuda_device = device;
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <typename Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t stream) {
  const bool valid = grid.x > 0 && grid.x < 1u << 31 && grid.y > 0 && grid.y < 1u << 16;
  if (!valid || block.x > 1024 || block.x % host_cuda::kLanes != 0 || sizeof(Argument) > 4096) {
    return cudaErrorInvalidConfiguration;
  }
  host_cuda_stream = stream;
  host_cuda::Barrier within_block(block.x), between_blocks(block.x);
  std::deque<host_cuda::Warp> warps(block.x / host_cuda::kLanes);
  std::vector<std::jthread> threads;
  for (unsigned thread = 0; thread < block.x; ++thread) {
    threads.emplace_back([&, thread] {
      threadIdx = dim3(thread, 0);
      host_cuda::block = &within_block;
      host_cuda::warp = &warps[thread / host_cuda::kLanes];
      for (unsigned index = grid.x * grid.y; index-- > 0;) {  // a GPU promises no order
        blockIdx = dim3(index % grid.x, index / grid.x);
        kernel(*static_cast<Argument*>(arguments[0]));
        between_blocks.wait();
      }
    });
  }
  return cudaSuccess;
}
