// The head's operators: check the tensors, then spread a tile's rows over PyTorch's threads.
// trainer_rank/head/kernels.py gives the PyTorch expression that each one equals.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include "head/cpu_rows.h"

namespace trainer_rank {
namespace {

using at::Tensor;

void check_matrix(const char* name, const Tensor& matrix, at::ScalarType dtype) {
  TORCH_CHECK(matrix.dim() == 2 && matrix.scalar_type() == dtype &&
                  (matrix.size(1) <= 1 || matrix.stride(1) == 1),
              name, " must be a ", dtype, " matrix with contiguous rows; found ",
              matrix.scalar_type(), " of shape ", matrix.sizes(), " and strides ",
              matrix.strides());
}

void check_shape(const char* name, const Tensor& matrix, at::ScalarType dtype, int64_t rows,
                 int64_t columns) {
  check_matrix(name, matrix, dtype);
  TORCH_CHECK(matrix.size(0) == rows && matrix.size(1) == columns, name, " must have shape [", rows,
              ", ", columns, "]; found ", matrix.sizes());
}

template <typename T>
struct Rows {
  explicit Rows(const Tensor& matrix) : data(matrix.data_ptr<T>()), stride(matrix.stride(0)) {}
  T* operator[](int64_t row) const { return data + row * stride; }

  T* data;
  int64_t stride;
};

template <typename Kernel>
void for_each_row(const Tensor& tile, const Kernel& kernel) {
  constexpr int64_t kLogitsPerTask = 1 << 14;
  const int64_t columns = tile.size(1);
  const Rows<float> logits(tile);
  const InstructionSet set = widest_instruction_set();
  const int64_t grain = 1 + kLogitsPerTask / std::max<int64_t>(columns, 1);
  at::parallel_for(0, tile.size(0), grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) kernel(set, row, logits[row], columns);
  });
}

void accumulate(const Tensor& tile, const Tensor& state, double temperature) {
  check_matrix("tile", tile, at::kFloat);
  check_shape("state", state, at::kFloat, tile.size(0), 3);
  const Rows<float> states(state);
  for_each_row(tile, [&](InstructionSet set, int64_t row, const float* logits, int64_t count) {
    float* const stored = states[row];
    Softmax softmax{stored[0], stored[1], stored[2]};
    accumulate_row(set, logits, count, static_cast<float>(1 / temperature), softmax);
    stored[0] = softmax.max;
    stored[1] = softmax.sum;
    stored[2] = softmax.weighted;
  });
}

void select_top(const Tensor& tile, int64_t first_token, const Tensor& values,
                const Tensor& tokens) {
  check_matrix("tile", tile, at::kFloat);
  const int64_t k = values.size(-1);
  TORCH_CHECK(k > 0 && first_token >= 0, "k must be positive, and first_token not negative");
  check_shape("values", values, at::kFloat, tile.size(0), k);
  check_shape("tokens", tokens, at::kLong, tile.size(0), k);
  const Rows<float> best_values(values);
  const Rows<int64_t> best_tokens(tokens);
  for_each_row(tile, [&](InstructionSet set, int64_t row, const float* logits, int64_t count) {
    select_row(set, logits, count, first_token, k, best_values[row], best_tokens[row]);
  });
}

void differentiate(const Tensor& tile, const Tensor& coefficients,
                   const std::optional<Tensor>& direct, double temperature, double scale,
                   std::optional<double> softcap) {
  check_matrix("tile", tile, at::kFloat);
  check_shape("coefficients", coefficients, at::kFloat, tile.size(0), 4);
  std::optional<Rows<float>> direct_rows;
  if (direct) {
    check_shape("direct", *direct, at::kFloat, tile.size(0), tile.size(1));
    direct_rows.emplace(*direct);
  }
  const Rows<float> rows(coefficients);
  const Transform transform{static_cast<float>(1 / temperature), static_cast<float>(scale),
                            static_cast<float>(softcap.value_or(0))};
  for_each_row(tile, [&](InstructionSet set, int64_t row, float* logits, int64_t count) {
    const float* const c = rows[row];
    differentiate_row(set, logits, count, {c[0], c[1], c[2], c[3]},
                      direct_rows ? (*direct_rows)[row] : nullptr, transform);
  });
}

}  // namespace

TORCH_LIBRARY(trainer_rank, library) {
  library.def("accumulate(Tensor tile, Tensor(a!) state, float temperature) -> ()");
  library.def(
      "select_top(Tensor tile, int first_token, Tensor(a!) values, Tensor(b!) tokens) -> ()");
  library.def(
      "differentiate(Tensor(a!) tile, Tensor coefficients, Tensor? direct, float temperature, "
      "float scale, float? softcap) -> ()");
}

TORCH_LIBRARY_IMPL(trainer_rank, CPU, library) {
  library.impl("accumulate", &accumulate);
  library.impl("select_top", &select_top);
  library.impl("differentiate", &differentiate);
}

}  // namespace trainer_rank
