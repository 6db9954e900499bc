// Each kernel against double precision, in every instruction set that this processor has.
#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <vector>

#include "check.h"
#include "head/cpu_rows.h"

using namespace trainer_rank;

namespace {

template <typename Check>
void for_each_case(const Check& check) {
  std::mt19937 random(0);
  std::normal_distribution<float> normal(30.0f, 6.0f);
  for (int set = 0; set <= static_cast<int>(widest_instruction_set()); ++set) {
    for (const int64_t count : {1, 7, 64, 65, 1031}) {
      std::vector<float> logits(count);
      for (float& logit : logits) logit = normal(random);
      check(static_cast<InstructionSet>(set), logits, count);
    }
  }
}

double log_sum_exp(const std::vector<float>& logits, double temperature) {
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit / temperature);
  return std::log(sum);
}

}  // namespace

TEST(exp_is_within_two_ulp_and_exact_at_both_ends) {
  for (float x = 0; x > kLowestExponent; x -= 0.00137f) {
    CHECK(std::abs(exp_clamped(x) / std::exp(double{x}) - 1) <= 2 * FLT_EPSILON);
  }
  CHECK(exp_clamped(0) == 1);
  CHECK(exp_clamped(clamp_exponent(-INFINITY)) == 0);
  CHECK(std::isnan(exp_clamped(clamp_exponent(NAN))));
}

TEST(accumulating_in_parts_gives_the_log_sum_and_the_entropy) {
  for_each_case([](InstructionSet set, const std::vector<float>& logits, int64_t count) {
    Softmax state;
    const std::vector<float> masked(19, -INFINITY);
    accumulate_row(set, masked.data(), 19, 0.5f, state);
    for (int64_t start = 0; start < count; start += 100) {
      accumulate_row(set, &logits[start], std::min<int64_t>(100, count - start), 0.5f, state);
    }
    const double total = log_sum_exp(logits, 2);
    double entropy = 0;
    for (const float logit : logits) entropy -= std::exp(logit / 2 - total) * (logit / 2 - total);
    CHECK(std::abs(state.max / 2 + std::log(state.sum) - total) < 1e-5);
    CHECK(std::abs(std::log(state.sum) - state.weighted / state.sum - entropy) < 1e-5);
  });
}

TEST(selecting_in_parts_keeps_the_largest) {
  for_each_case([](InstructionSet set, const std::vector<float>& logits, int64_t count) {
    for (const int64_t k : {int64_t{1}, (count + 1) / 2, count}) {
      std::vector<float> values(k);
      std::vector<int64_t> tokens(k);
      for (int64_t start = 0; start < count; start += 100) {
        const int64_t part = std::min<int64_t>(100, count - start);
        select_row(set, &logits[start], part, start, k, values.data(), tokens.data());
      }
      for (int64_t i = 0; i < k; ++i) CHECK(logits.at(tokens[i]) == values[i]);
      std::vector<float> sorted = logits;
      std::ranges::sort(sorted, std::greater{});
      std::ranges::sort(values, std::greater{});
      CHECK(std::equal(values.begin(), values.end(), sorted.begin()));
    }
  });
}

TEST(differentiating_gives_the_gradient_of_the_product) {
  for_each_case([](InstructionSet set, const std::vector<float>& logits, int64_t count) {
    const double total = log_sum_exp(logits, 2);
    const float max = std::ranges::max(logits);
    const SoftmaxGradient row{max, static_cast<float>(total - max / 2), -1.5f, 0.25f};
    const std::vector<float> direct(count, 0.125f);
    for (const float softcap : {0.0f, 60.0f}) {
      for (const bool has_direct : {false, true}) {
        std::vector<float> found = logits;
        differentiate_row(set, found.data(), count, row, has_direct ? direct.data() : nullptr,
                          {0.5f, 3.0f, softcap});
        for (int64_t i = 0; i < count; ++i) {
          const double log_p = logits[i] / 2 - total;
          const double derivative = softcap == 0 ? 1 : 1 - std::pow(logits[i] / softcap, 2);
          const double inner = std::exp(log_p) * (-1.5 + 0.25 * log_p) + 0.125 * has_direct;
          CHECK(std::abs(found[i] - 3 * inner * derivative) < 1e-5);
        }
      }
    }
  });
}
