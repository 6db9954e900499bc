// The two passes over a tile, as the CPU's and CUDA's kernels are given them. Raw pointers, no
// torch. trainer_rank/head/reference.py has the PyTorch expression that each one equals.
#pragma once

#include <cstdint>

#include "head/row_math.h"

namespace trainer_rank {

enum class Element { kFloat32, kBFloat16, kFloat16 };

// Rows that are contiguous, `stride` elements apart. Null if the matrix is not given.
template <typename T>
struct Rows {
  template <typename As = T>
  TRAINER_RANK_INLINE As* row(int64_t index) const {
    return static_cast<As*>(data) + index * stride;
  }

  T* data = nullptr;
  int64_t stride = 0;
};

// Part of `hidden @ weight.T`, and how logits are made from it.
struct Tile {
  // Where `token` is in a row, or -1 if another tile has it.
  TRAINER_RANK_INLINE int column_of(int64_t token) const {
    const bool inside = token >= first_token && token < first_token + columns;
    return inside ? static_cast<int>(token - first_token) : -1;
  }

  TRAINER_RANK_INLINE bool raw_logits_are_final() const {
    return bias == nullptr && transform.scale == 1 && transform.softcap == 0;
  }

  Rows<void> raw;  // the matmul's result, which each pass overwrites
  Element element = Element::kFloat32;
  int64_t rows = 0;
  int columns = 0;
  int64_t first_token = 0;
  const float* bias = nullptr;  // [columns]
  Transform transform;
};

// Any number of tokens for each row, repeats allowed, and a value for each.
struct Targets {
  // Row r has those from `start(r)` to `start(r + 1)`. No `starts` can lead out of bounds.
  TRAINER_RANK_INLINE int64_t start(int64_t row) const {
    if (count == 0) return 0;
    const int64_t index = starts[row] - starts[0];
    return index < 0 ? 0 : index < count ? index : count;
  }

  const int64_t* starts = nullptr;  // [rows + 1]
  const int64_t* tokens = nullptr;
  float* values = nullptr;
  int64_t count = 0;
};

// k different tokens for each row, and a value for each.
struct Top {
  TRAINER_RANK_INLINE TopHeap heap(int64_t row) const {
    return {values.row(row), tokens.row(row), k};
  }

  Rows<int64_t> tokens;
  Rows<float> values;
  int64_t k = 0;
};

// More to keep for each row, over the tiles so far. One that is null is not wanted.
struct Statistics {
  bool any() const { return best_tokens || logit_sums || square_sums; }

  int64_t* best_tokens = nullptr;  // the first token that has the largest logit
  float* logit_sums = nullptr;
  float* square_sums = nullptr;  // of exp(d)^2, with d as in `Softmax`
};

// Folds a tile into each row's softmax, and notes the logits of its targets and of its top k.
// It leaves the logits in the tile. With a `mean`, it leaves each one's weight in that mean, and
// restates the mean relative to the row's new maximum.
struct Accumulation {
  Tile tile;
  Rows<float> state;  // [rows, 3]: a `Softmax`
  Targets targets;
  Top top;
  Rows<float> mean;  // [rows, width]
  int64_t width = 0;
  float gain = 1;  // the weight of the largest logit
  Statistics statistics = {};
};

// Replaces each raw logit by its gradient. The values of the targets and of the top are added last.
struct Differentiation {
  Tile tile;
  Rows<float> coefficients;  // [rows, 4]: a `SoftmaxGradient`
  Rows<void> direct;         // the gradient of the logits themselves, in the tile's type
  Targets targets;
  Top top;
};

}  // namespace trainer_rank
