#include "head/cpu_product.h"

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

void multiply(const Product& product, PanelRow* panels, float* gathered) {
  const int64_t depth_step = even_step(product.depth, kDepth);
  const int64_t column_step =
      even_step(divide_up(product.columns, kPatchColumns), kPanels) * kPatchColumns;
  for (int64_t k = 0; k < product.depth; k += depth_step) {
    const int depth = std::min(depth_step, product.depth - k);
    for (int64_t first = 0; first < product.columns; first += column_step) {
      const int columns = std::min(column_step, product.columns - first);
      for (int j = 0; j < columns; j += kPatchColumns) {
        Strided right = product.right;
        right.data = right.at(k, first + j);
        pack_panel(right, depth, std::min(kPatchColumns, columns - j),
                   panels + j / kPatchColumns * depth);
      }
      for (int64_t top = 0; top < product.rows; top += kGatheredRows) {
        const int rows = std::min<int64_t>(kGatheredRows, product.rows - top);
        Strided left = product.left;
        left.data = left.at(top, k);
        if (left.row_stride == 1 && rows == kGatheredRows) {
          for (int d = 0; d < depth; ++d) {
            memcpy(gathered + d * kGatheredRows, left.at(0, d), sizeof(float) * kGatheredRows);
          }
          left = {gathered, 1, kGatheredRows};
        }
        for (int i = 0; i < rows; i += kPatchRows) {
          const Strided strip{left.at(i, 0), left.row_stride, left.column_stride};
          float* const total = product.total + (top + i) * product.total_stride + first;
          for (int j = 0; j < columns; j += kPatchColumns) {
            sum_patch(strip, panels + j / kPatchColumns * depth, depth, total + j,
                      product.total_stride, std::min(kPatchRows, rows - i),
                      std::min(kPatchColumns, columns - j), product.adds || k > 0);
          }
        }
      }
    }
  }
}

#ifdef __x86_64__
__attribute__((target("avx512f,avx512dq,avx2,fma"),
               flatten)) void multiply_avx512(const Product& product, PanelRow* panels,
                                              float* gathered) {
  multiply(product, panels, gathered);
}
#endif

// Each rectangle packs its columns for itself, which takes about as long as this many more rows.
constexpr int64_t kPackingRows = 32;

int parts_across(const Product& product, int parts) {
  const auto work = [&](int across) {
    return (divide_up(product.rows, parts / across) + kPackingRows) *
           divide_up(divide_up(product.columns, kPatchColumns), across);
  };
  int best = 1;
  for (int across = 2; across <= parts; ++across) {
    if (work(across) < work(best)) best = across;
  }
  return best;
}

}  // namespace

bool product_beats_blas() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && widest_instruction_set() == InstructionSet::kAvx512;
#else
  return false;
#endif
}

void multiply_part(const Product& product, int part, int parts) {
  const int across = parts_across(product, parts);
  const int64_t height = divide_up(product.rows, parts / across);
  const int64_t width = divide_up(product.columns, int64_t{kPatchColumns} * across) * kPatchColumns;
  const int64_t top = part / across * height;
  const int64_t first = part % across * width;
  if (top >= product.rows || first >= product.columns) return;

  Product own = product;
  own.left.data = product.left.at(top, 0);
  own.right.data = product.right.at(0, first);
  own.total += top * product.total_stride + first;
  own.rows = std::min(height, product.rows - top);
  own.columns = std::min(width, product.columns - first);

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
