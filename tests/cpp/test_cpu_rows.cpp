// The CPU's kernels against double precision, in every instruction set that this processor has.
#include "head/cpu_rows.h"
#include "passes_reference.h"

using namespace trainer_rank;

TEST(exp_is_within_two_ulp_and_exact_at_both_ends) {
  for (float x = 0; x > kLowestExponent; x -= 0.00137f) {
    CHECK(std::abs(exp_clamped(x) / std::exp(double{x}) - 1) <= 2 * FLT_EPSILON);
  }
  CHECK(exp_clamped(0) == 1);
  CHECK(exp_clamped(clamp_exponent(-INFINITY)) == 0);
  CHECK(std::isnan(exp_clamped(clamp_exponent(NAN))));
}

TEST(tanh_is_within_three_ulp_and_exact_at_its_limits) {
  for (float x = 1e-30f; x < 100; x *= 1.0003f) {
    CHECK(std::abs(hyperbolic_tangent(x) / std::tanh(double{x}) - 1) <= 3 * FLT_EPSILON);
    CHECK(hyperbolic_tangent(-x) == -hyperbolic_tangent(x));
  }
  CHECK(hyperbolic_tangent(0) == 0);
  CHECK(hyperbolic_tangent(-INFINITY) == -1);
  CHECK(std::isnan(hyperbolic_tangent(NAN)));
}

TEST(both_passes_match_on_awkward_shapes_and_past_32_bits) {
  for (int set = 0; set <= static_cast<int>(widest_instruction_set()); ++set) {
    const auto run = [set](const auto& pass) {
      for (int64_t row = 0; row < pass.tile.rows; ++row) {
        run_row(static_cast<InstructionSet>(set), pass, row);
      }
    };
    reference::check_awkward_cases<reference::Float32>(run);
    reference::check_the_first_maximum_is_best(run);
    reference::check_large_offsets<reference::Float32>(run);
  }
}

TEST(no_starts_lead_outside_the_targets) {
  const int64_t starts[] = {5, -9, 6, 1000};
  const Targets targets{starts, nullptr, nullptr, 3};
  CHECK(targets.start(0) == 0 && targets.start(1) == 0 && targets.start(2) == 1 &&
        targets.start(3) == 3);
}
