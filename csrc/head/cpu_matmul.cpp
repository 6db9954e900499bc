#include "head/cpu_matmul.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "head/cpu_rows.h"

namespace trainer_rank {
namespace {

constexpr int kLanes = 16;
using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

// A patch of the total is summed in 24 of the 32 registers.
constexpr int kPatchRows = 6;
constexpr int kPatchVectors = 4;
constexpr int kPatchColumns = kPatchVectors * kLanes;
// A strip of the left stays in the first cache, and a block of the right in the second.
constexpr int kDepth = 640;
constexpr int kPanels = 3;

// Whole lines of cache, also where the baseline aligns a Vector to less.
struct alignas(64) PanelRow {
  float values[kPatchColumns];
};

int64_t divide_up(int64_t total, int64_t step) { return (total + step - 1) / step; }

// The largest step up to `most` that leaves no short remainder.
int64_t even_step(int64_t total, int64_t most) { return divide_up(total, divide_up(total, most)); }

void pack_panel(const Strided from, int depth, int columns, PanelRow* panel) {
  if (columns < kPatchColumns) std::fill_n(panel, depth, PanelRow{});
  if (from.column_stride == 1) {
    for (int k = 0; k < depth; ++k) std::copy_n(from.at(k, 0), columns, panel[k].values);
    return;
  }
  for (int first = 0; first < depth; first += kLanes) {
    const int last = std::min(depth, first + kLanes);
    for (int j = 0; j < columns; ++j) {
      for (int k = first; k < last; ++k) panel[k].values[j] = *from.at(k, j);
    }
  }
}

void sum_patch(const Strided left, const PanelRow* panel, int depth, float* total,
               int64_t total_stride, int rows, int columns, bool adds) {
  const float* strip[kPatchRows];
  for (int i = 0; i < kPatchRows; ++i) {
    const int row = std::min(i, rows - 1);
    strip[i] = left.at(row, 0);
    for (int j = 0; j < columns; j += kLanes) __builtin_prefetch(total + row * total_stride + j, 1);
  }
  Vector sums[kPatchRows][kPatchVectors] = {};
#pragma GCC unroll 2
  for (int k = 0; k < depth; ++k) {
    Vector right[kPatchVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kPatchVectors; ++j) {
      memcpy(&right[j], panel[k].values + j * kLanes, sizeof(Vector));
    }
#pragma GCC unroll 6
    for (int i = 0; i < kPatchRows; ++i) {
      const float factor = strip[i][k * left.column_stride];
#pragma GCC unroll 4
      for (int j = 0; j < kPatchVectors; ++j) sums[i][j] += factor * right[j];
    }
  }
  PanelRow patch[kPatchRows];
#pragma GCC unroll 6
  for (int i = 0; i < kPatchRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kPatchVectors; ++j) {
      const Vector sum = sums[i][j];
      memcpy(patch[i].values + j * kLanes, &sum, sizeof sum);
    }
  }
  for (int i = 0; i < rows; ++i) {
    float* const row = total + i * total_stride;
#pragma omp simd
    for (int j = 0; j < columns; ++j) row[j] = patch[i].values[j] + (adds ? row[j] : 0.0f);
  }
}

// Strips of a transposed left, whose own lines of cache would all compete for a few sets.
constexpr int kGatheredRows = 8 * kPatchRows;

void multiply(const Matmul& matmul, PanelRow* panels, float* gathered) {
  const int64_t depth_step = even_step(matmul.depth, kDepth);
  const int64_t column_step =
      even_step(divide_up(matmul.columns, kPatchColumns), kPanels) * kPatchColumns;
  for (int64_t k = 0; k < matmul.depth; k += depth_step) {
    const int depth = std::min(depth_step, matmul.depth - k);
    for (int64_t first = 0; first < matmul.columns; first += column_step) {
      const int columns = std::min(column_step, matmul.columns - first);
      for (int j = 0; j < columns; j += kPatchColumns) {
        Strided right = matmul.right;
        right.data = right.at(k, first + j);
        pack_panel(right, depth, std::min(kPatchColumns, columns - j),
                   panels + j / kPatchColumns * depth);
      }
      for (int64_t top = 0; top < matmul.rows; top += kGatheredRows) {
        const int rows = std::min<int64_t>(kGatheredRows, matmul.rows - top);
        Strided left = matmul.left;
        left.data = left.at(top, k);
        if (left.row_stride == 1 && rows == kGatheredRows) {
          for (int d = 0; d < depth; ++d) {
            memcpy(gathered + d * kGatheredRows, left.at(0, d), sizeof(float) * kGatheredRows);
          }
          left = {gathered, 1, kGatheredRows};
        }
        for (int i = 0; i < rows; i += kPatchRows) {
          const Strided strip{left.at(i, 0), left.row_stride, left.column_stride};
          float* const total = matmul.total + (top + i) * matmul.total_stride + first;
          for (int j = 0; j < columns; j += kPatchColumns) {
            sum_patch(strip, panels + j / kPatchColumns * depth, depth, total + j,
                      matmul.total_stride, std::min(kPatchRows, rows - i),
                      std::min(kPatchColumns, columns - j), matmul.adds || k > 0);
          }
        }
      }
    }
  }
}

#ifdef __x86_64__
__attribute__((target("avx512f,avx512dq,avx2,fma"),
               flatten)) void multiply_avx512(const Matmul& matmul, PanelRow* panels,
                                              float* gathered) {
  multiply(matmul, panels, gathered);
}
#endif

// Each rectangle packs its columns for itself, which takes about as long as this many more rows.
constexpr int64_t kPackingRows = 32;

int parts_across(const Matmul& matmul, int parts) {
  const auto work = [&](int across) {
    return (divide_up(matmul.rows, parts / across) + kPackingRows) *
           divide_up(divide_up(matmul.columns, kPatchColumns), across);
  };
  int best = 1;
  for (int across = 2; across <= parts; ++across) {
    if (work(across) < work(best)) best = across;
  }
  return best;
}

}  // namespace

bool matmul_beats_blas() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && widest_instruction_set() == InstructionSet::kAvx512;
#else
  return false;
#endif
}

void multiply_part(const Matmul& matmul, int part, int parts) {
  const int across = parts_across(matmul, parts);
  const int64_t height = divide_up(matmul.rows, parts / across);
  const int64_t width = divide_up(matmul.columns, int64_t{kPatchColumns} * across) * kPatchColumns;
  const int64_t top = part / across * height;
  const int64_t first = part % across * width;
  if (top >= matmul.rows || first >= matmul.columns) return;

  Matmul own = matmul;
  own.left.data = matmul.left.at(top, 0);
  own.right.data = matmul.right.at(0, first);
  own.total += top * matmul.total_stride + first;
  own.rows = std::min(height, matmul.rows - top);
  own.columns = std::min(width, matmul.columns - first);

  thread_local std::vector<PanelRow> panels(kPanels * kDepth);
  thread_local std::vector<float> gathered(kGatheredRows * kDepth);
#ifdef __x86_64__
  if (widest_instruction_set() == InstructionSet::kAvx512) {
    return multiply_avx512(own, panels.data(), gathered.data());
  }
#endif
  multiply(own, panels.data(), gathered.data());
}

}  // namespace trainer_rank
