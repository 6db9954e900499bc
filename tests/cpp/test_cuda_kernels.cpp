// The CUDA kernels' own source against double precision, run on the host by host_cuda/.
// To look for missing barriers, configure CMake with -DTRAINER_RANK_SANITIZERS=thread.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "head/cuda_kernels.h"
#include "passes_reference.h"

using namespace trainer_rank;
using reference::Float32;

namespace {

struct BFloat16 {
  using Stored = __nv_bfloat16;
  static constexpr Element kElement = Element::kBFloat16;
  static constexpr double kRounding = 0x1p-8;
  static Stored store(float x) { return __float2bfloat16_rn(x); }
  static float load(Stored x) { return __bfloat162float(x); }
};

struct Float16 {
  using Stored = __half;
  static constexpr Element kElement = Element::kFloat16;
  static constexpr double kRounding = 0x1p-11;
  static Stored store(float x) { return __float2half_rn(x); }
  static float load(Stored x) { return __half2float(x); }
};

struct Launch {
  void operator()(const Accumulation& pass) const {
    CHECK(trainer_rank_accumulate(pass, 0, nullptr) == nullptr);
  }
  void operator()(const Differentiation& pass) const {
    CHECK(trainer_rank_differentiate(pass, 0, nullptr) == nullptr);
  }
};

}  // namespace

TEST(float32_matches_on_awkward_shapes) { reference::check_awkward_cases<Float32>(Launch{}); }
TEST(bfloat16_matches_on_awkward_shapes) { reference::check_awkward_cases<BFloat16>(Launch{}); }
TEST(float16_matches_on_awkward_shapes) { reference::check_awkward_cases<Float16>(Launch{}); }
TEST(the_first_maximum_is_best) { reference::check_the_first_maximum_is_best(Launch{}); }
TEST(offsets_and_tokens_have_64_bits) { reference::check_large_offsets<BFloat16>(Launch{}); }

TEST(a_confident_target_is_rounded_after_it_cancels) {
  __nv_bfloat16 raw[] = {BFloat16::store(8), BFloat16::store(0)};
  const float tail = std::exp(-8.0f);
  float coefficients[] = {8, std::log1p(tail), -1, 0}, values[] = {1};
  const int64_t starts[] = {0, 1}, tokens[] = {0};
  const Tile tile{{raw, 2}, Element::kBFloat16, 1, 2, 0, nullptr, {}};
  Launch{}(Differentiation{tile, {coefficients, 4}, {}, {starts, tokens, values, 1}, {}});
  CHECK(std::abs(BFloat16::load(raw[0]) / tail - 1) < 0.01);
}

TEST(nan_reaches_its_own_row_and_leaves_valid_tokens) {
  float raw[] = {1, NAN, 3, 1, 2, 3}, state[] = {-FLT_MAX, 0, 0, -FLT_MAX, 0, 0}, top[4];
  int64_t tokens[] = {-1, -1, -1, -1};
  const Tile tile{{raw, 3}, Element::kFloat32, 2, 3, 0, nullptr, {}};
  Launch{}(Accumulation{tile, {state, 3}, {}, {{tokens, 2}, {top, 2}, 2}, {}});
  CHECK(std::isnan(state[1]) && std::isfinite(state[4]));
  for (const int64_t token : tokens) CHECK(token >= 0 && token < 3);
}

TEST(a_launch_that_fails_is_reported) {
  CHECK(trainer_rank_accumulate(Accumulation{}, 0, nullptr) != nullptr);
  CHECK(trainer_rank_differentiate(Differentiation{}, 0, nullptr) != nullptr);
}
