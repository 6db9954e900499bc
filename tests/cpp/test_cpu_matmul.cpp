// The CPU's matmul, on small integers, whose sums are exact.
#include <cmath>
#include <vector>

#include "check.h"
#include "head/cpu_matmul.h"

using namespace trainer_rank;

namespace {

struct Operand {
  Operand(int rows, int columns, bool transposed, int seed) : values(rows * columns) {
    for (float& value : values) value = (seed = (seed * 75 + 74) % 65537) % 7 - 3;
    view = transposed ? Strided{values.data(), 1, rows} : Strided{values.data(), columns, 1};
  }

  std::vector<float> values;
  Strided view;
};

// The total has a spare column, which must stay as it is.
void check(int rows, int columns, int depth, int layout, int parts) {
  const Operand left(rows, depth, layout & 1, 1), right(depth, columns, layout & 2, 2);
  const bool adds = layout & 4;
  std::vector<float> total(rows * (columns + 1), adds ? 5 : NAN);
  const Matmul matmul{left.view, right.view, total.data(), columns + 1, rows, columns, depth, adds};
  for (int part = 0; part < parts; ++part) multiply_part(matmul, part, parts);
  for (int i = 0; i < rows; ++i) {
    const float* const row = &total[i * (columns + 1)];
    for (int j = 0; j < columns; ++j) {
      float expected = adds ? 5 : 0;
      for (int k = 0; k < depth; ++k) expected += *left.view.at(i, k) * *right.view.at(k, j);
      CHECK(row[j] == expected);
    }
    CHECK(adds ? row[columns] == 5 : std::isnan(row[columns]));
  }
}

}  // namespace

TEST(every_layout_matches_on_awkward_shapes) {
  for (int layout = 0; layout < 8; ++layout) {
    check(1, 1, 1, layout, 1);
    check(48, 64, 17, layout, 1);
    check(101, 259, 5, layout, 1);
    check(53, 65, 1283, layout, 1);
  }
}

TEST(any_number_of_parts_covers_the_total_once) {
  for (const int parts : {2, 3, 7, 16, 200}) {
    check(101, 259, 3, 5, parts);
    check(7, 1000, 3, 6, parts);
  }
}
