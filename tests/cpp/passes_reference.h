// Runs both passes over the tiles of a vocabulary, and compares them with double precision. Every
// buffer has its exact size, so that AddressSanitizer sees a step past either end.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "check.h"
#include "head/passes.h"

namespace reference {

using namespace trainer_rank;

struct Case {
  int rows;
  std::vector<int> tiles;  // their columns
  int alignment = 8;       // of their rows, in elements
  int k = 0;
  int most_targets = 3;  // for a row. Row 1 has none
  int width = 0;         // of the mean, if there is one
  bool bias = false;
  bool direct = false;
  bool statistics = false;
  double temperature = 1, scale = 1, softcap = 0;
};

inline const std::vector<Case> kAwkwardCases = {
    {.rows = 1, .tiles = {1}, .k = 1, .statistics = true},
    {.rows = 2, .tiles = {7, 8, 9}, .alignment = 1, .k = 24, .width = 5, .temperature = 2},
    {.rows = 9, .tiles = {261}, .k = 20, .bias = true, .direct = true, .scale = -0.5},
    {.rows = 3,
     .tiles = {2057, 31},
     .k = 300,
     .most_targets = 300,
     .width = 1030,
     .bias = true,
     .statistics = true,
     .temperature = 0.7,
     .scale = 1.5,
     .softcap = 12},
    {.rows = 4, .tiles = {9, 300, 77}, .statistics = true, .temperature = 1.3, .scale = -0.5},
    {.rows = 2, .tiles = {8203}, .alignment = 1, .k = 3, .direct = true, .softcap = 5},
};

// How a tile's elements are stored.
struct Float32 {
  using Stored = float;
  static constexpr Element kElement = Element::kFloat32;
  static constexpr double kRounding = 0;
  static float store(float x) { return x; }
  static float load(float x) { return x; }
};

template <typename Format, typename Run>
class Comparison {
 public:
  Comparison(const Case& c, const Run& run)
      : c_(c), run_(run), vocabulary_(std::reduce(c.tiles.begin(), c.tiles.end())) {
    raw_ = sample(c.rows * vocabulary_, 3);
    direct_ = sample(c.rows * vocabulary_, 1);
    bias_ = sample(vocabulary_, 1);
    for (int token = 0; token < vocabulary_; token += 50) bias_[token] = -INFINITY * c.scale;
    for (int row = 0; row < c.rows; ++row) {
      for (int i = 0; i < (row == 1 ? 0 : c.most_targets); ++i) {  // the last column, twice
        tokens_.push_back(i < 2 ? vocabulary_ - 1 : random_() % vocabulary_);
      }
      starts_.push_back(starts_[0] + tokens_.size());
    }
    tokens_.shrink_to_fit();
    starts_.shrink_to_fit();
    target_values_.resize(tokens_.size(), NAN);
    top_.resize(c.rows * c.k, INFINITY);
    top_tokens_.resize(c.rows * c.k, -1);
    best_tokens_.resize(c.rows);
    logit_sums_.resize(c.rows);
    square_sums_.resize(c.rows);
  }

  void check_accumulation() {
    std::vector<float> state(3 * c_.rows), mean(c_.rows * c_.width, 1);
    for (int row = 0; row < c_.rows; ++row) state[3 * row] = -FLT_MAX;
    std::vector<double> max(c_.rows, -FLT_MAX);
    for_each_tile([&](const Tile& tile, int first) {
      std::ranges::fill(mean, 1);
      const Rows<float> means{c_.width ? mean.data() : nullptr, c_.width};
      run_(Accumulation{
          tile, {state.data(), 3}, targets(), top(), means, c_.width, kGain, statistics()});
      for (int row = 0; row < c_.rows; ++row) {
        const double before = max[row];
        for (int i = 0; i < tile.columns; ++i) max[row] = std::max(max[row], logit(row, first + i));
        for (int i = 0; i < tile.columns; ++i) {
          const double value = logit(row, first + i);
          const double weight = kGain * term(value, max[row]) * cap_derivative(value);
          CHECK(close(stored(tile, row, i), c_.width ? weight : value, 2 * Format::kRounding,
                      c_.width ? 1e-2 : 1e-5));
        }
        for (int i = 0; i < c_.width; ++i) {
          CHECK(close(mean[row * c_.width + i], term(before, max[row])));
        }
      }
    });
    for (int row = 0; row < c_.rows; ++row) check_row(row, &state[3 * row], max[row]);
  }

  // After `check_accumulation`, whose top tokens it uses.
  void check_differentiation() {
    target_values_ = sample(target_values_.size(), 1);
    top_ = sample(top_.size(), 1);
    std::vector<float> coefficients;
    for (int row = 0; row < c_.rows; ++row) {
      coefficients.insert(coefficients.end(), {9.0f + row, 0.5f, -1.5f, 0.25f});
    }
    for_each_tile([&](const Tile& tile, int first) {
      auto direct = cut(direct_, first, tile.columns);
      const Rows<void> directs{c_.direct ? direct.data() : nullptr, tile.raw.stride};
      run_(Differentiation{tile, {coefficients.data(), 4}, directs, targets(), top()});
      for (int row = 0; row < c_.rows; ++row) {
        std::vector<double> added(vocabulary_);
        for (int64_t i = start(row); i < start(row + 1); ++i)
          added[tokens_[i]] += target_values_[i];
        for (int i = row * c_.k; i < (row + 1) * c_.k; ++i) added[top_tokens_[i]] += top_[i];
        for (int token = first; token < first + tile.columns; ++token) {
          const double value = logit(row, token);
          const double log_p = std::max((value - 9 - row) / c_.temperature - 0.5, -1e3);
          const double own = std::exp(log_p) * (-1.5 + 0.25 * log_p) +
                             c_.direct * direct_[row * vocabulary_ + token];
          CHECK(close(stored(tile, row, token - first),
                      own * c_.scale * cap_derivative(value) + added[token], Format::kRounding,
                      1e-5 * (1 + std::abs(own))));
        }
      }
    });
  }

 private:
  using Stored = typename Format::Stored;
  static constexpr float kGain = 16384;
  static constexpr float kPadding = 77;

  static bool close(double found, double expected, double rounding = 0, double slack = 1e-5) {
    return found == expected ||
           std::abs(found - expected) <= (rounding + 1e-5) * std::abs(expected) + slack;
  }

  static double stored(const Tile& tile, int row, int column) {
    return Format::load(tile.raw.row<Stored>(row)[column]);
  }

  std::vector<float> sample(size_t count, float spread) {
    std::vector<float> values(count);
    std::normal_distribution<float> normal(0, spread);
    for (float& value : values) value = Format::load(Format::store(normal(random_)));
    return values;
  }

  double logit(int row, int64_t token) const {
    const double bias = c_.bias ? bias_[token] : 0;
    const double scaled = c_.scale * (raw_.at(row * vocabulary_ + token) + bias);
    return c_.softcap == 0 ? scaled : c_.softcap * std::tanh(scaled / c_.softcap);
  }

  double term(double logit, double max) const { return std::exp((logit - max) / c_.temperature); }
  double cap_derivative(double logit) const {
    return c_.softcap == 0 ? 1 : 1 - std::pow(logit / c_.softcap, 2);
  }

  int64_t start(int row) const { return starts_[row] - starts_[0]; }
  int stride(int columns) const {
    return (columns + c_.alignment - 1) / c_.alignment * c_.alignment;
  }
  Targets targets() {
    return {starts_.data(), tokens_.data(), target_values_.data(), std::ssize(tokens_)};
  }
  Top top() { return {{top_tokens_.data(), c_.k}, {top_.data(), c_.k}, c_.k}; }
  Statistics statistics() {
    if (!c_.statistics) return {};
    return {best_tokens_.data(), logit_sums_.data(), square_sums_.data()};
  }

  std::vector<Stored> cut(const std::vector<float>& matrix, int first, int columns) const {
    std::vector<Stored> part((c_.rows - 1) * stride(columns) + columns, Format::store(kPadding));
    for (int row = 0; row < c_.rows; ++row) {
      std::transform(&matrix[row * vocabulary_ + first],
                     &matrix[row * vocabulary_ + first] + columns, &part[row * stride(columns)],
                     Format::store);
    }
    return part;
  }

  template <typename Check>
  void for_each_tile(const Check& check) {
    int first = 0;
    for (const int columns : c_.tiles) {
      auto raw = cut(raw_, first, columns);
      std::vector<float> bias(&bias_[first], &bias_[first] + columns);
      check(Tile{{raw.data(), stride(columns)},
                 Format::kElement,
                 c_.rows,
                 columns,
                 first,
                 c_.bias ? bias.data() : nullptr,
                 {c_.temperature, c_.scale, c_.softcap}},
            first);
      for (int i = 0; i < std::ssize(raw); ++i) {
        CHECK(i % stride(columns) < columns || Format::load(raw[i]) == kPadding);
      }
      first += columns;
    }
  }

  void check_row(int row, const float* state, double max) {
    std::vector<double> logits;
    double sum = 0, weighted = 0, squares = 0;
    for (int token = 0; token < vocabulary_; ++token) {
      logits.push_back(logit(row, token));
      const double value = term(logits.back(), max);
      sum += value;
      squares += value * value;
      weighted += value == 0 ? 0 : value * std::log(value);
    }
    CHECK(close(state[0], max) && close(state[1], sum) && close(state[2], weighted));
    CHECK(state[1] >= 1);  // with the next, no logprob is above zero
    for (int64_t i = start(row); i < start(row + 1); ++i) {
      CHECK(close(target_values_[i], logits[tokens_[i]]) && target_values_[i] <= state[0]);
    }
    if (c_.statistics) {
      CHECK(best_tokens_[row] == std::ranges::max_element(logits) - logits.begin());
      CHECK(close(logit_sums_[row], std::reduce(logits.begin(), logits.end()), 0, 1e-3));
      CHECK(close(square_sums_[row], squares));
    }
    std::vector<float> values(top_.begin() + row * c_.k, top_.begin() + (row + 1) * c_.k);
    std::set<int64_t> tokens;
    for (int i = 0; i < c_.k; ++i) {
      const int64_t token = top_tokens_[row * c_.k + i];
      CHECK(tokens.insert(token).second && close(values[i], logits.at(token)));
    }
    std::ranges::sort(values, std::greater{});
    std::ranges::sort(logits, std::greater{});
    for (int i = 0; i < c_.k; ++i) CHECK(close(values[i], logits[i]));
  }

  const Case& c_;
  const Run& run_;
  const int vocabulary_;
  std::mt19937 random_{0};
  std::vector<float> raw_, direct_, bias_, target_values_, top_, logit_sums_, square_sums_;
  std::vector<int64_t> starts_{40}, tokens_, top_tokens_, best_tokens_;
};

template <typename Format, typename Run>
void check_awkward_cases(const Run& run) {
  for (const Case& c : kAwkwardCases) {
    Comparison<Format, Run> comparison(c, run);
    comparison.check_accumulation();
    comparison.check_differentiation();
  }
}

// Equal maxima lie in one pack, in other threads and warps, and in a later tile.
template <typename Run>
void check_the_first_maximum_is_best(const Run& run) {
  constexpr int kColumns = 2051;
  float state[] = {-FLT_MAX, 0, 0};
  int64_t best = 0;
  for (const int first : {0, kColumns}) {
    std::vector<float> raw(kColumns);
    for (const int column : {901, 902, 910, 1024, 2050}) raw[first ? column - 900 : column] = 2;
    const Tile tile{{raw.data(), kColumns}, Element::kFloat32, 1, kColumns, first, nullptr, {}};
    run(Accumulation{tile, {state, 3}, {}, {}, {}, 0, 1, {.best_tokens = &best}});
    CHECK(best == 901);
  }
}

// The second row starts past 2^32 elements and its tokens past 2^32. Only two pages are touched.
template <typename Format, typename Run>
void check_large_offsets(const Run& run) {
  using Stored = typename Format::Stored;
  constexpr int64_t kFar = (int64_t{1} << 32) + 8;
  constexpr size_t kBytes = (kFar + 2) * sizeof(Stored);
  void* const memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  CHECK(memory != MAP_FAILED);
  Stored* const far = static_cast<Stored*>(memory) + kFar;
  far[1] = Format::store(3);
  const Tile tile{{memory, kFar}, Format::kElement, 2, 2, kFar, nullptr, {}};
  const int64_t starts[] = {0, 0, 2}, tokens[] = {kFar + 1, 9};
  int64_t top_tokens[] = {0, 0}, best[] = {0, 0};
  float state[] = {0, 1, 0, 0, 1, 0}, values[] = {-1, -1}, top[] = {1, 1};
  const Targets targets{starts, tokens, values, 2};
  run(Accumulation{tile, {state, 3}, targets, {{top_tokens, 1}, {top, 1}, 1}, {}, 0, 1, {best}});
  CHECK(best[0] == 0 && best[1] == kFar + 1);
  CHECK(state[0] == 0 && state[3] == 3 && values[0] == 3 && values[1] == -1);
  CHECK(top_tokens[0] == 0 && top_tokens[1] == kFar + 1);
  float coefficients[] = {0, 0, 0, 0, 3, 0, 2, 0};
  run(Differentiation{tile, {coefficients, 4}, {}, targets, {}});
  CHECK(Format::load(far[1]) == 2 + 3);
  munmap(memory, kBytes);
}

}  // namespace reference
