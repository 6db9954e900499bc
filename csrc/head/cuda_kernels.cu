// The passes over a tile on a GPU. They read the raw logits from cuBLAS in their own type, compute
// in float32, and round once. There are no atomics, so equal inputs give equal bits.
//
// tests/cpp/host_cuda runs this file on the host, and has only the parts of CUDA that it uses.
#include "head/cuda_block.cuh"
#include "head/cuda_kernels.h"

namespace trainer_rank {
namespace {

// The logits of N columns of a row.
template <int N, typename T>
__device__ __forceinline__ Floats<N> load_logits(const Tile& tile, const T* row, int column) {
  Floats<N> logits = load<N>(row + column);
  if (tile.bias != nullptr) {
    const Floats<N> bias = load<N>(tile.bias + column);
#pragma unroll
    for (int i = 0; i < N; ++i) logits.at[i] += bias.at[i];
  }
  if (tile.transform.softcap != 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) logits.at[i] = tile.transform.capped(logits.at[i]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) logits.at[i] = tile.transform.scaled(logits.at[i]);
  }
  return logits;
}

template <int N>
__device__ __forceinline__ float largest(const Floats<N>& values, float max) {
#pragma unroll
  for (int i = 0; i < N; ++i) max = fmaxf(max, values.at[i]);
  return max;
}

// Offers a row's columns from `begin` to `end` to its heap, N for each lane at a time. Of V logits
// in no special order, about k ln(V / k) ever enter, so most steps end at the vote.
template <int N, typename T>
__device__ __forceinline__ void offer_columns(const Tile& tile, const T* row, const TopHeap& heap,
                                              int begin, int end) {
  const int lane = threadIdx.x % kWarp;
  for (int step = begin; step < end; step += kWarp * N) {
    const int column = step + lane * N;
    const bool filling = tile.first_token + step < heap.k;
    const bool enters = column < end && (filling || largest(load_logits<N>(tile, row, column),
                                                            -INFINITY) > heap.values[0]);
    for (unsigned waiting = __ballot_sync(kAllLanes, enters); waiting; waiting &= waiting - 1) {
      if (lane == __ffs(waiting) - 1) {
#pragma unroll 1
        for (int i = column; i < column + N; ++i) {
          heap.offer(load_logits<1>(tile, row, i).at[0], tile.first_token + i);
        }
      }
      __syncwarp();  // the next lane sees this one's heap
    }
  }
}

// A warp to a row. A heap is serial, and this way thousands of them wait for memory together.
template <typename T>
__global__ void __launch_bounds__(kThreads) select_top(const Accumulation pass) {
  const Tile& tile = pass.tile;
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
  if (row >= tile.rows) return;
  const T* const raw = tile.raw.row<T>(row);
  const TopHeap heap = pass.top.heap(row);
  const int packed = aligned(raw, tile.bias) ? tile.columns - tile.columns % kWide<T> : 0;
  offer_columns<kWide<T>>(tile, raw, heap, 0, packed);
  offer_columns<1>(tile, raw, heap, packed, tile.columns);
}

// One thread's share of what a tile adds to a row's `Statistics`.
struct PartialStatistics {
  // Joins the shares of all the block's threads, which must all call it.
  __device__ __forceinline__ void add_to(const Accumulation& pass, int64_t row, bool max_rose,
                                         float shrink) const {
    __shared__ int columns[kWarps];
    __shared__ float sums[2][kWarps];
    const auto add = [](float a, float b) { return a + b; };
    const int column = reduce(best_column, columns, [](int a, int b) { return a < b ? a : b; });
    const float logits = reduce(logit_sum, sums[0], add);
    const float squares = reduce(square_sum, sums[1], add);
    if (threadIdx.x != 0) return;
    const auto [best_tokens, logit_sums, square_sums] = pass.statistics;
    if (best_tokens != nullptr && max_rose) best_tokens[row] = pass.tile.first_token + column;
    if (logit_sums != nullptr) logit_sums[row] += logits;
    if (square_sums != nullptr) square_sums[row] = square_sums[row] * shrink * shrink + squares;
  }

  int best_column = INT32_MAX;  // the first that has the row's maximum
  float logit_sum = 0;
  float square_sum = 0;
};

// A block to a row, which it reads twice: for the maximum, and then from the cache for the terms.
template <typename T, bool kStatistics>
__global__ void __launch_bounds__(kThreads) accumulate(const Accumulation pass) {
  __shared__ float scratch[3][kWarps];
  const Tile& tile = pass.tile;
  const Transform& transform = tile.transform;
  const int64_t row = blockIdx.x;
  T* const raw = tile.raw.row<T>(row);
  const bool wide = aligned(raw, tile.bias);
  float* const stored = pass.state.row(row);
  Softmax state{stored[0], stored[1], stored[2]};

  const Targets& targets = pass.targets;
  for (int64_t i = targets.start(row) + threadIdx.x, end = targets.start(row + 1); i < end;
       i += kThreads) {
    const int column = tile.column_of(targets.tokens[i]);
    if (column >= 0) targets.values[i] = load_logits<1>(tile, raw, column).at[0];
  }
  float max = state.max;
  for_each_pack<kWide<T>>(tile.columns, wide, [&](auto width, int column) {
    max = largest(load_logits<decltype(width)::value>(tile, raw, column), max);
  });
  // Nothing that was read above is written before this barrier.
  max = reduce(max, scratch[0], [](float a, float b) { return fmaxf(a, b); });
  const bool max_rose = max > state.max;
  const float shrink = raise_max(state, max, transform.inverse_temperature);

  const bool averages = pass.mean.data != nullptr;
  float sum = 0;
  float weighted = 0;
  PartialStatistics partial;
  for_each_pack<kWide<T>>(tile.columns, wide, [&](auto width, int column) {
    constexpr int N = decltype(width)::value;
    const Floats<N> logits = load_logits<N>(tile, raw, column);
    Floats<N> weights;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float exponent = clamp_exponent((logits.at[i] - max) * transform.inverse_temperature);
      const float term = exp_clamped(exponent);
      sum += term;
      weighted += term * exponent;
      weights.at[i] = pass.gain * term;
      if constexpr (kStatistics) {
        const bool is_best = logits.at[i] == max && column + i < partial.best_column;
        partial.best_column = is_best ? column + i : partial.best_column;
        partial.logit_sum += logits.at[i];
        partial.square_sum += term * term;
      }
    }
    if (averages && transform.softcap != 0) {
      // Rounded first, as backward rounds it: the largest logit's weight is then exact.
#pragma unroll
      for (int i = 0; i < N; ++i) {
        weights.at[i] *= widen(narrow<T>(transform.cap_derivative(logits.at[i])));
      }
    }
    if (averages) {
      store(raw + column, weights);
    } else if (!tile.raw_logits_are_final()) {
      store(raw + column, logits);
    }
  });

  if (averages && shrink != 1) {
    float* const mean = pass.mean.row(row);
    for_each_pack<kWide<float>>(pass.width, aligned(mean), [&](auto width, int column) {
      constexpr int N = decltype(width)::value;
      Floats<N> values = load<N>(mean + column);
#pragma unroll
      for (int i = 0; i < N; ++i) values.at[i] *= shrink;
      store(mean + column, values);
    });
  }

  const auto add = [](float a, float b) { return a + b; };
  state.sum += reduce(sum, scratch[1], add);
  state.weighted += reduce(weighted, scratch[2], add);
  if (threadIdx.x == 0) {
    stored[0] = state.max;
    stored[1] = state.sum;
    stored[2] = state.weighted;
  }
  if constexpr (kStatistics) partial.add_to(pass, row, max_rose, shrink);
}

constexpr int kSegment = 8192;  // columns: 32 KiB of shared memory

// Spreads the values of a row's targets and top over `sparse`, which has `count` columns from
// `begin`.
__device__ __forceinline__ void spread(const Differentiation& pass, int64_t row, int begin,
                                       int count, float* sparse) {
  const int thread = threadIdx.x;
  const auto slot_of = [&](int64_t token) {
    const int slot = pass.tile.column_of(token) - begin;
    return slot < count ? slot : -1;
  };
  // Targets may repeat, so each slot has one thread that clears it and adds to it.
  for (int slot = thread; slot < count; slot += kThreads) sparse[slot] = 0;
  for (int64_t i = pass.targets.start(row), end = pass.targets.start(row + 1); i < end; ++i) {
    const int slot = slot_of(pass.targets.tokens[i]);
    if (slot >= 0 && slot % kThreads == thread) sparse[slot] += pass.targets.values[i];
  }
  __syncthreads();
  for (int64_t i = thread; i < pass.top.k; i += kThreads) {
    const int slot = slot_of(pass.top.tokens.row(row)[i]);
    if (slot >= 0) sparse[slot] += pass.top.values.row(row)[i];
  }
  __syncthreads();
}

// A block to a segment of a row. A confident target's gradient is a small difference of two large
// terms, so its value joins the softmax's in float32, before anything is rounded.
template <typename T>
__global__ void __launch_bounds__(kThreads) differentiate(const Differentiation pass) {
  __shared__ Pack<float, kSegment> sparse;
  const Tile& tile = pass.tile;
  const Transform& transform = tile.transform;
  const int64_t row = blockIdx.x;
  const int begin = blockIdx.y * kSegment;
  const int count = tile.columns - begin < kSegment ? tile.columns - begin : kSegment;
  T* const raw = tile.raw.row<T>(row);
  const T* const direct = pass.direct.data == nullptr ? nullptr : pass.direct.row<T>(row);
  const float* const stored = pass.coefficients.row(row);
  const SoftmaxGradient softmax{stored[0], stored[1], stored[2], stored[3]};
  spread(pass, row, begin, count, sparse.at);

  for_each_pack<kWide<T>>(count, aligned(raw, tile.bias, direct), [&](auto width, int slot) {
    constexpr int N = decltype(width)::value;
    const int column = begin + slot;
    const Floats<N> logits = load_logits<N>(tile, raw, column);
    const Floats<N> added = load<N>(sparse.at + slot);
    Floats<N> gradients = direct == nullptr ? Floats<N>{} : load<N>(direct + column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float logit = logits.at[i];
      const float own =
          gradients.at[i] + logit_gradient(logit, softmax, transform.inverse_temperature);
      const float derivative = transform.softcap == 0 ? 1 : transform.cap_derivative(logit);
      gradients.at[i] = own * transform.scale * derivative + added.at[i];
    }
    store(raw + column, gradients);
  });
}

unsigned blocks_for(int64_t count, int each) { return (count + each - 1) / each; }

template <typename Pass>
cudaError_t launch(void (*kernel)(Pass), dim3 grid, Pass pass, cudaStream_t stream) {
  void* arguments[] = {&pass};
  return cudaLaunchKernel(kernel, grid, dim3(kThreads), arguments, 0, stream);
}

template <typename T>
cudaError_t queue(const Accumulation& pass, cudaStream_t stream) {
  if (pass.top.k > 0) {  // first, while the tile still holds the raw logits
    const dim3 grid(blocks_for(pass.tile.rows, kWarps));
    const cudaError_t error = launch(select_top<T>, grid, pass, stream);
    if (error != cudaSuccess) return error;
  }
  const auto kernel = pass.statistics.any() ? accumulate<T, true> : accumulate<T, false>;
  return launch(kernel, dim3(pass.tile.rows), pass, stream);
}

template <typename T>
cudaError_t queue(const Differentiation& pass, cudaStream_t stream) {
  const dim3 grid(pass.tile.rows, blocks_for(pass.tile.columns, kSegment));
  return launch(differentiate<T>, grid, pass, stream);
}

template <typename Pass>
const char* run(const Pass& pass, int device, void* any_stream) {
  const auto stream = static_cast<cudaStream_t>(any_stream);
  // This library has a CUDA runtime of its own, and the calling thread may have no context yet.
  cudaError_t error = cudaSetDevice(device);
  if (error == cudaSuccess) {
    const Element element = pass.tile.element;
    error = element == Element::kBFloat16  ? queue<__nv_bfloat16>(pass, stream)
            : element == Element::kFloat16 ? queue<__half>(pass, stream)
                                           : queue<float>(pass, stream);
  }
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace
}  // namespace trainer_rank

const char* trainer_rank_accumulate(const trainer_rank::Accumulation& pass, int device,
                                    void* stream) {
  return trainer_rank::run(pass, device, stream);
}

const char* trainer_rank_differentiate(const trainer_rank::Differentiation& pass, int device,
                                       void* stream) {
  return trainer_rank::run(pass, device, stream);
}
