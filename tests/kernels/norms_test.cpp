#include <cmath>

#include "tests/kernels/row_shapes.h"

namespace kiln::test {

TEST_CASE("norms are right for rows of every kind") {
  for (const RowShape& shape : row_shapes) {
    shape.check("rms_norm", {shape.matrix(), shape.vector()}, {{"eps", 0.01}});
    shape.check("layer_norm", {shape.matrix(3), shape.vector(), shape.vector()});
  }
  const RowShape& longest = longest_rows;
  longest.check("layer_norm", {longest.matrix(3), longest.vector(), longest.vector()});
}

TEST_CASE("the norms' gradients are right for rows of every kind") {
  for (const RowShape& shape : row_shapes) {
    shape.check("rms_norm_backward", {shape.matrix(), shape.matrix(), shape.vector()},
                {{"eps", 0.01}});
    shape.check("layer_norm_backward", {shape.matrix(), shape.matrix(3), shape.vector()});
  }
}

TEST_CASE("a cluster goes round many rows for a weight's gradient, or streams long ones") {
  for (const RowShape& shape : {RowShape{bf16, 70, 8203}, {f32, 2, 270'000}})
    shape.check("layer_norm_backward", {shape.matrix(), shape.matrix(3), shape.vector()});
}

TEST_CASE("a block fetches its next aligned rows while it adds to a weight's gradient") {
  for (const RowShape& shape : {RowShape{bf16, 203, 776},
                                {f16, 45, 9128},
                                {f32, 37, 9004},
                                {bf16, 41, 6000, Storage::dense, "sm_80"}}) {
    shape.check("layer_norm_backward", {shape.matrix(), shape.matrix(3), shape.vector()});
    shape.check("rms_norm_backward", {shape.matrix(), shape.matrix(), shape.vector()},
                {{"eps", 0.01}});
  }
}

TEST_CASE("a cluster keeps its weights for a run of rows, the last of which are short or empty") {
  for (const RowShape& shape : {RowShape{bf16, 75, 17003}, {f16, 67, 17000}})
    shape.check("layer_norm", {shape.matrix(3), shape.vector(), shape.vector()});
}

TEST_CASE("a weight's gradient gathers many rows from each block, or none") {
  const RowShape many{f32, 601, 1001}, none{f32, 0, 9};
  for (const RowShape& shape : {many, none})
    shape.check("layer_norm_backward", {shape.matrix(), shape.matrix(), shape.vector()},
                {{"eps", 0.0}});
  check({"rms_norm_backward",
         {normal(bf16, {3, 5, 40}), normal(bf16, {3, 5, 40}), normal(f32, {40})},
         {{"eps", 0.0}}});
}

TEST_CASE("the column sums of long rows that lie side by side fit in shared memory") {
  const RowShape shape{f32, 3, 65534, Storage::transposed};
  shape.check("layer_norm_backward", {shape.matrix(), shape.matrix(), shape.vector()});
}

TEST_CASE("a mean far from zero does not cancel the variance") {
  for (const int64_t length : {100, 20000}) {
    const RowShape shape{f32, 2, length};
    shape.check("layer_norm", {shape.matrix(4096), shape.vector(), shape.vector()});
  }
}

TEST_CASE("rows with a small mean and with a large one take turns in a cluster") {
  const RowShape shape{f32, 41, 8200};
  Data x = shape.matrix();
  for (int64_t i = 0; i < std::ssize(x.values); ++i)
    x.values[i] = static_cast<float>(x.values[i] + (i / shape.length % 3 == 0 ? 512 : 1));
  shape.check("layer_norm", {x, shape.vector(), shape.vector()});
  shape.check("layer_norm_backward", {shape.matrix(), x, shape.vector()});
}

TEST_CASE("norms give values that can be checked by eye") {
  const Data x{f64, {2}, {1, 7}}, weight{f64, {2}, {10, 5}}, bias{f64, {2}, {100, 200}};
  const auto near = [](const std::vector<Data>& y, double first, double second) {
    return std::abs(y[0].values[0] - first) + std::abs(y[0].values[1] - second) < 1e-12;
  };
  CHECK(near(results({"rms_norm", {x, weight}, {{"eps", 0.0}}}), 2, 7));
  CHECK(near(results({"layer_norm", {x, weight, bias}, {{"eps", 16.0}}}), 94, 203));
  check_refused({"rms_norm", {x, normal(f64, {3})}}, "as long as");
}

TEST_CASE("an RMS norm's default eps is that of its arithmetic") {
  for (const auto& [dtype, root] : {std::pair(f64, 0x1p-26), {f32, 0x1p-12}, {bf16, 0x1p-12}}) {
    // The mean square is eps, so the result is x over the root of twice that.
    const double eps = dtype == f64 ? 0x1p-52 : 0x1p-23;
    const Data x{dtype, {2}, {dtype == f64 ? root : 2 * root, dtype == f64 ? root : 0}},
        ones{dtype, {2}, {1, 1}};
    const auto first = [&](const char* kernel, const std::vector<Data>& inputs,
                           const std::vector<Named>& settings) {
      return results({kernel, inputs, settings})[0].values[0];
    };
    CHECK(std::abs(first("rms_norm", {x, ones}, {}) - x.values[0] / std::sqrt(2 * eps)) < 1e-6);
    CHECK(first("rms_norm_backward", {ones, x, ones}, {}) ==
          first("rms_norm_backward", {ones, x, ones}, {{"eps", eps}}));
  }
}

TEST_CASE("group norm scales each channel") {
  check({"group_norm",
         {normal(bf16, {2, 12, 8, 16}, 1), normal(bf16, {12}), normal(bf16, {12})},
         {{"groups", 3}}});
  check({"group_norm",
         {normal(f32, {3, 6, 7, 53}), normal(f32, {6}), normal(f32, {6})},
         {{"groups", 2}}});
  check({"group_norm",
         {normal(f32, {2, 4, 9}).stored(Storage::transposed), normal(f32, {4}), normal(f32, {4})},
         {{"groups", 4}}});
  check({"group_norm", {normal(f32, {5, 6}), normal(f32, {6}), normal(f32, {6})}, {{"groups", 2}}});
  check_refused(
      {"group_norm", {normal(f32, {5, 6}), normal(f32, {6}), normal(f32, {6})}, {{"groups", 4}}},
      "divide");
}

}  // namespace kiln::test
