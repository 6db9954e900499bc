// What the CUDA kernels are made of: 16-byte accesses, and reductions over a block.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace trainer_rank {

constexpr int kWarp = 32;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarp;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kAccessBytes = 16;

// The elements in one access.
template <typename T>
constexpr int kWide = kAccessBytes / sizeof(T);

template <int N>
using Width = std::integral_constant<int, N>;

__device__ __forceinline__ float widen(float x) { return x; }
__device__ __forceinline__ float widen(__half x) { return __half2float(x); }
__device__ __forceinline__ float widen(__nv_bfloat16 x) { return __bfloat162float(x); }

template <typename T>
__device__ __forceinline__ T narrow(float x) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(x);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(x);
  } else {
    return x;
  }
}

// N elements that move together. Their alignment is what lets the compiler use wide accesses.
template <typename T, int N>
struct alignas(N == 1 ? sizeof(T) : kAccessBytes) Pack {
  T at[N];
};

// A pack in registers. It is only ever indexed in unrolled loops, which keeps it there.
template <int N>
struct Floats {
  float at[N];
};

template <int N, typename T>
__device__ __forceinline__ Floats<N> load(const T* from) {
  const Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(from);
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.at[i] = widen(pack.at[i]);
  return values;
}

template <int N, typename T>
__device__ __forceinline__ void store(T* to, const Floats<N>& values) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.at[i] = narrow<T>(values.at[i]);
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

// Whether wide accesses may start at all of these. Null does not stand in the way.
template <typename... T>
__device__ __forceinline__ bool aligned(const T*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % kAccessBytes == 0;
}

// Shares `count` columns among a block's threads, and calls `body(Width<N>, column)` for each run
// of N. Runs are wide as far as they can be, and single after that.
template <int N, typename Body>
__device__ __forceinline__ void for_each_pack(int count, bool wide, const Body& body) {
  const int thread = threadIdx.x;
  const int packed = wide ? count - count % N : 0;
#pragma unroll 2
  for (int column = thread * N; column < packed; column += kThreads * N) body(Width<N>{}, column);
#pragma unroll 1
  for (int column = packed + thread; column < count; column += kThreads) body(Width<1>{}, column);
}

// Combines one value of each thread, in a fixed order, and gives every thread the result. It is
// also a barrier. `scratch` is shared memory that nothing else uses.
template <typename T, typename Combine>
__device__ __forceinline__ T reduce(T value, T (&scratch)[kWarps], Combine combine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  if (threadIdx.x % kWarp == 0) scratch[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = scratch[0];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, scratch[warp]);
  return value;
}

}  // namespace trainer_rank
