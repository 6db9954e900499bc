// The head's operators: check the tensors, and hand their pointers to the device's kernels.
// trainer_rank/head/reference.py gives the PyTorch expression that each one equals.
#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <vector>

#include "head/cpu_matmul.h"
#include "head/cpu_rows.h"
#include "head/cuda_library.h"

namespace trainer_rank {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;

// A kernel's columns are ints, and CUDA's grids are bounded. Offsets between rows have 64 bits.
constexpr int64_t kLargestSide = int64_t{1} << 28;

// Takes pointers from the tensors that go with one tile.
class Operands {
 public:
  explicit Operands(const Tensor& tile) : tile_(tile) {
    TORCH_CHECK(tile.dim() == 2 && tile.size(0) <= kLargestSide && tile.size(1) <= kLargestSide,
                "tile must be a matrix with sides up to ", kLargestSide, "; found ", tile.sizes());
  }

  template <typename T>
  Rows<T> matrix(const char* name, const Tensor& tensor, at::ScalarType dtype,
                 int64_t columns) const {
    check(name, tensor, dtype, {tile_.size(0), columns});
    return {static_cast<T*>(tensor.data_ptr()), tensor.stride(0)};
  }

  template <typename T>
  T* vector(const char* name, const Tensor& tensor, int64_t length) const {
    check(name, tensor, c10::CppTypeToScalarType<T>::value, {length});
    return tensor.data_ptr<T>();
  }

  Tile tile(double temperature, double scale, std::optional<double> softcap, const Optional& bias,
            int64_t first_token) const {
    TORCH_CHECK(temperature > 0 && softcap.value_or(1) > 0 && first_token >= 0,
                "temperature and softcap must be positive, and first_token not negative");
    const int columns = tile_.size(1);
    return {matrix<void>("tile", tile_, tile_.scalar_type(), columns),
            element(),
            tile_.size(0),
            columns,
            first_token,
            bias ? vector<float>("bias", *bias, columns) : nullptr,
            Transform(temperature, scale, softcap.value_or(0))};
  }

  Targets targets(const Optional& starts, const Optional& tokens, const Optional& values) const {
    if (!starts && !tokens && !values) return {};
    TORCH_CHECK(starts && tokens && values, "targets need starts, tokens and values");
    const int64_t count = tokens->numel();
    return {vector<int64_t>("target_starts", *starts, tile_.size(0) + 1),
            vector<int64_t>("target_tokens", *tokens, count),
            vector<float>("target_values", *values, count), count};
  }

  Top top(const Optional& tokens, const Optional& values) const {
    if (!tokens && !values) return {};
    TORCH_CHECK(tokens && values, "a top needs tokens and values");
    const int64_t k = tokens->size(-1);
    return {matrix<int64_t>("top_tokens", *tokens, at::kLong, k),
            matrix<float>("top_values", *values, at::kFloat, k), k};
  }

  Statistics statistics(const Optional& best_tokens, const Optional& logit_sums,
                        const Optional& square_sums) const {
    const int64_t rows = tile_.size(0);
    return {best_tokens ? vector<int64_t>("best_tokens", *best_tokens, rows) : nullptr,
            logit_sums ? vector<float>("logit_sums", *logit_sums, rows) : nullptr,
            square_sums ? vector<float>("square_sums", *square_sums, rows) : nullptr};
  }

 private:
  void check(const char* name, const Tensor& tensor, at::ScalarType dtype,
             at::IntArrayRef shape) const {
    TORCH_CHECK(tensor.scalar_type() == dtype && tensor.device() == tile_.device(), name,
                " must be ", dtype, " on ", tile_.device(), "; found ", tensor.scalar_type(),
                " on ", tensor.device());
    TORCH_CHECK(tensor.sizes() == shape, name, " must have shape ", shape, "; found ",
                tensor.sizes());
    TORCH_CHECK(shape.back() <= 1 || tensor.stride(-1) == 1, name,
                " must have contiguous rows; found strides ", tensor.strides());
  }

  Element element() const {
    const at::ScalarType dtype = tile_.scalar_type();
    if (dtype == at::kBFloat16) return Element::kBFloat16;
    if (dtype == at::kHalf) return Element::kFloat16;
    TORCH_CHECK(dtype == at::kFloat, "there is no kernel for ", dtype);
    return Element::kFloat32;
  }

  const Tensor& tile_;
};

// The CPU's kernels work on floats. A 16-bit row goes through a buffer, and is rounded once.
template <typename T, typename Pass>
void run_widened(InstructionSet set, const Pass& pass, int64_t begin, int64_t end) {
  const int columns = pass.tile.columns;
  std::vector<float> raw(columns), direct(columns);
  Pass wide = pass;
  wide.tile.raw = {raw.data(), 0};
  for (int64_t row = begin; row < end; ++row) {
    T* const narrow = pass.tile.raw.template row<T>(row);
    std::copy_n(narrow, columns, raw.begin());
    if constexpr (std::is_same_v<Pass, Differentiation>) {
      if (pass.direct.data != nullptr) {
        std::copy_n(pass.direct.template row<T>(row), columns, direct.begin());
        wide.direct = {direct.data(), 0};
      }
    }
    run_row(set, wide, row);
    std::copy_n(raw.begin(), columns, narrow);
  }
}

template <typename Pass>
void run(const Pass& pass, [[maybe_unused]] c10::Device device) {
  if (pass.tile.rows == 0 || pass.tile.columns == 0) return;
#ifdef TRAINER_RANK_CUDA
  if (device.is_cuda()) return run_on_cuda(pass, device);
#endif
  constexpr int64_t kLogitsPerTask = 1 << 14;
  const InstructionSet set = widest_instruction_set();
  const Element element = pass.tile.element;
  const int64_t grain = 1 + kLogitsPerTask / pass.tile.columns;
  at::parallel_for(0, pass.tile.rows, grain, [&](int64_t begin, int64_t end) {
    if (element == Element::kBFloat16) return run_widened<at::BFloat16>(set, pass, begin, end);
    if (element == Element::kFloat16) return run_widened<at::Half>(set, pass, begin, end);
    for (int64_t row = begin; row < end; ++row) run_row(set, pass, row);
  });
}

void accumulate(const Tensor& tile, const Tensor& state, double temperature, double scale,
                std::optional<double> softcap, const Optional& bias, int64_t first_token,
                const Optional& target_starts, const Optional& target_tokens,
                const Optional& target_values, const Optional& top_tokens,
                const Optional& top_values, const Optional& mean, double gain,
                const Optional& best_tokens, const Optional& logit_sums,
                const Optional& square_sums) {
  const Operands operands(tile);
  const int64_t width = mean ? mean->size(-1) : 0;
  TORCH_CHECK(width <= kLargestSide, "mean must have at most ", kLargestSide, " columns");
  run(Accumulation{operands.tile(temperature, scale, softcap, bias, first_token),
                   operands.matrix<float>("state", state, at::kFloat, 3),
                   operands.targets(target_starts, target_tokens, target_values),
                   operands.top(top_tokens, top_values),
                   mean ? operands.matrix<float>("mean", *mean, at::kFloat, width) : Rows<float>{},
                   width, static_cast<float>(gain),
                   operands.statistics(best_tokens, logit_sums, square_sums)},
      tile.device());
}

void differentiate(const Tensor& tile, const Tensor& coefficients, double temperature, double scale,
                   std::optional<double> softcap, const Optional& bias, int64_t first_token,
                   const Optional& target_starts, const Optional& target_tokens,
                   const Optional& target_values, const Optional& top_tokens,
                   const Optional& top_values, const Optional& direct) {
  const Operands operands(tile);
  run(Differentiation{operands.tile(temperature, scale, softcap, bias, first_token),
                      operands.matrix<float>("coefficients", coefficients, at::kFloat, 4),
                      direct ? operands.matrix<void>("direct", *direct, tile.scalar_type(),
                                                     tile.size(1))
                             : Rows<void>{},
                      operands.targets(target_starts, target_tokens, target_values),
                      operands.top(top_tokens, top_values)},
      tile.device());
}

// Equals `total.addmm_(left, right, beta=adds)`.
void multiply(const Tensor& total, const Tensor& left, const Tensor& right, bool adds) {
  for (const Tensor& tensor : {total, left, right}) {
    TORCH_CHECK(tensor.dim() == 2 && tensor.scalar_type() == at::kFloat && tensor.is_cpu(),
                "operands must be float32 matrices on the CPU; found ", tensor.toString(), " ",
                tensor.sizes());
  }
  const int64_t depth = left.size(1);
  TORCH_CHECK(depth > 0 && right.size(0) == depth && left.size(0) == total.size(0),
              "cannot multiply ", left.sizes(), " by ", right.sizes(), " into ", total.sizes());
  const Rows<float> rows = Operands(total).matrix<float>("total", total, at::kFloat, right.size(1));
  at::assert_no_internal_overlap(total);
  at::assert_no_overlap(total, left);
  at::assert_no_overlap(total, right);
  const auto strided = [](const Tensor& tensor) {
    return Strided{tensor.const_data_ptr<float>(), tensor.stride(0), tensor.stride(1)};
  };
  const Matmul matmul{strided(left), strided(right), rows.row(0), total.stride(0),
                      total.size(0), total.size(1),  depth,       adds};
  const int parts = at::get_num_threads();
  at::parallel_for(0, parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) multiply_part(matmul, part, parts);
  });
}

void implement(torch::Library& library) {
  library.impl("accumulate", &accumulate);
  library.impl("differentiate", &differentiate);
}

}  // namespace

TORCH_LIBRARY(trainer_rank, library) {
  library.def(
      "accumulate(Tensor(a!) tile, Tensor(b!) state, float temperature, float scale=1., "
      "float? softcap=None, Tensor? bias=None, int first_token=0, Tensor? target_starts=None, "
      "Tensor? target_tokens=None, Tensor(c!)? target_values=None, Tensor(d!)? top_tokens=None, "
      "Tensor(e!)? top_values=None, Tensor(f!)? mean=None, float gain=1., "
      "Tensor(g!)? best_tokens=None, Tensor(h!)? logit_sums=None, Tensor(i!)? square_sums=None) "
      "-> ()");
  library.def(
      "differentiate(Tensor(a!) tile, Tensor coefficients, float temperature, float scale=1., "
      "float? softcap=None, Tensor? bias=None, int first_token=0, Tensor? target_starts=None, "
      "Tensor? target_tokens=None, Tensor? target_values=None, Tensor? top_tokens=None, "
      "Tensor? top_values=None, Tensor? direct=None) -> ()");
  library.def("multiply(Tensor(a!) total, Tensor left, Tensor right, bool adds) -> ()");
}

TORCH_LIBRARY_IMPL(trainer_rank, CPU, library) {
  implement(library);
  library.impl("multiply", &multiply);
}

#ifdef TRAINER_RANK_CUDA
TORCH_LIBRARY_IMPL(trainer_rank, CUDA, library) { implement(library); }
#endif

}  // namespace trainer_rank
