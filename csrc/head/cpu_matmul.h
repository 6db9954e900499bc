// A float32 matmul for AMD's CPUs with AVX-512, which PyTorch's BLAS leaves partly idle.
// Raw pointers, no torch, no threads.
#pragma once

#include <cstdint>

namespace trainer_rank {

struct Strided {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;

  const float* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
};

// total = left @ right, or += if it `adds`. The total has contiguous rows, and depth is not 0.
struct Matmul {
  Strided left;
  Strided right;
  float* total;
  int64_t total_stride;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool adds;
};

// Elsewhere the matmul is right too, but slower than the BLAS's or not known to be faster.
bool matmul_beats_blas();

// Computes one of `parts` disjoint rectangles of the total. No element's value depends on `parts`.
void multiply_part(const Matmul& matmul, int part, int parts);

}  // namespace trainer_rank
