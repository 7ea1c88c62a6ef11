#include <cmath>

#include "kiln/kernels/library.h"
#include "kiln/runtime/array.h"
#include "kiln/runtime/plan.h"
#include "kiln/runtime/sim/simulator.h"
#include "kiln/tests/kernels/row_shapes.h"

namespace kiln::test {

TEST_CASE("softmax and its gradient are right for rows of every kind") {
  for (const RowShape& shape : row_shapes) {
    shape.check("softmax", {shape.matrix(-50, 3)});
    shape.check("softmax_backward", {shape.matrix(), shape.matrix()});
  }
  longest_rows.check("softmax", {longest_rows.matrix()});
}

TEST_CASE("a small block prefetches its next row only if it loads one tensor") {
  const Array x(simulator(), bf16, {64, 8192});
  const auto prefetches = [](const char* kernel, const std::vector<Argument>& arguments) {
    return library_kernel(kernel).variant("sm_90a", {arguments})->ptx.find("prefetch") !=
           std::string::npos;
  };
  CHECK(prefetches("softmax", {x}));
  CHECK(!prefetches("softmax_backward", {x, x}));
}

TEST_CASE("softmax works on any axis, and into an output that is aligned differently") {
  for (const int axis : {0, 1, -1}) check({"softmax", {normal(f32, {5, 40, 3})}, {{"axis", axis}}});
  check({"softmax", {normal(bf16, {3000, 20})}, {{"axis", 0}}});
  check({"softmax", {normal(bf16, {2, 3, 1203})}, {}, Storage::odd});
  check({"softmax", {normal(f32, {})}});
  check({"softmax", {normal(f32, {0, 5})}});
  check({"softmax", {normal(f32, {5, 0})}});
  check_refused({"softmax", {normal(f32, {2, 3})}, {{"axis", -3}}}, "out of range");
}

TEST_CASE("softmax treats infinities and NaN as PyTorch does") {
  const Data x{f32, {5, 2}, {-inf, 3, -inf, -inf, inf, 0, nan, 0, 3e38, -3e38}};
  const std::vector<double> y = results({"softmax", {x}})[0].values;
  CHECK(std::vector{y[0], y[1], y[8], y[9]} == std::vector<double>{0, 1, 1, 0});
  for (int i = 2; i < 8; ++i) CHECK(std::isnan(y[i]));

  // A whole block of the cluster sees only -infinity, and the rest only very small numbers.
  Data masked = normal(f32, {1, 20000}, -1000);
  std::fill_n(masked.values.begin(), 15000, -inf);
  check({"softmax", {masked}});
}

TEST_CASE("cross-entropy and its gradient are right for rows of every kind") {
  for (const RowShape& shape : row_shapes) {
    const Data target = integers(i64, {shape.rows}, 0, shape.length - 1).with(-100, {0});
    shape.check("cross_entropy", {shape.matrix(20, 2), target}, {{"reduce", false}});
    shape.check("cross_entropy_backward",
                {normal(shape.dtype, {shape.rows}), shape.matrix(), target}, {{"reduce", false}});
  }
}

TEST_CASE("the mean cross-entropy leaves out ignored rows") {
  for (const int64_t rows : {50, 70'001}) {
    const Data logits = normal(f32, {rows, 3}), target = integers(i32, {rows}, 0, 2);
    check({"cross_entropy", {logits, target}, {{"ignore_index", 1}}});
    check({"cross_entropy_backward", {normal(f32, {}), logits, target}, {{"ignore_index", 1}}});
  }
  check({"cross_entropy", {normal(bf16, {2, 5, 3, 4}), integers(i64, {2, 3, 4}, 0, 4)}});
  check({"cross_entropy", {normal(f32, {5}), integers(i64, {}, 0, 4)}});

  const auto loss = [](const std::vector<double>& labels) {
    return results({"cross_entropy", {{f32, {2, 2}, {0, 0, 5, 7}}, {i64, {2}, labels}}})[0]
        .values.at(0);
  };
  CHECK(std::abs(loss({1, -100}) - 0.6931472) < 1e-6);
  CHECK(std::isnan(loss({-100, -100})));
  CHECK(std::isnan(loss({0, 2})));
  check_refused({"cross_entropy", {normal(f32, {2, 3}), integers(i64, {3}, 0, 1)}},
                "target must have");
}

}  // namespace kiln::test
