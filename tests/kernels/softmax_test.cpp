#include <algorithm>
#include <cmath>

#include "dsl/kiln.h"
#include "kernels/library.h"
#include "runtime/array.h"
#include "runtime/plan.h"
#include "runtime/sim/simulator.h"
#include "tests/kernels/row_shapes.h"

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

TEST_CASE("rows may be those of merged axes that have no one stride") {
  const Kernel kernel = jit([](const Tensor& given) {
    const Tensor x = given.permute({1, 0, 2}).flatten(0, 1), y = output({x.dim(0)}, f32);
    for_rows(x, -1,
             [&](Rows& rows) { rows.store_each(y, rows.max([&] { return rows.load(x); })); });
  });
  for (const int64_t length : {100, 1001}) {
    const Data x = integers(f32, {2, 3, length}, 0, 0).with(7, {4 * length - 1});
    CHECK(results({.inputs = {x}, .own = &kernel})[0].values ==
          std::vector<double>{0, 7, 0, 0, 0, 0});
  }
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
  check_refused({"cross_entropy", {normal(f32, {2, 3}), integers(i64, {3}, 0, 1)}},
                "target must have");
}

TEST_CASE("cross-entropy and its gradient stop at a target that names no class") {
  for (const int64_t classes : {7, 20008}) {
    const Data logits = normal(bf16, {3, classes});
    for (const int64_t label : {classes, int64_t{-1}, int64_t{1} << 32}) {
      const Data target{i64, {3}, {-100, 0, static_cast<double>(label)}};
      const std::string cause = "target " + std::to_string(label) + " is out of range";
      check_refused({"cross_entropy", {logits, target}}, cause);
      check_refused({"cross_entropy", {logits, target}, {{"reduce", false}}}, cause);
      check_refused(
          {"cross_entropy_backward", {normal(bf16, {3}), logits, target}, {{"reduce", false}}},
          cause);
      check_refused({"cross_entropy_backward", {normal(bf16, {}), logits, target}}, cause);
    }
  }
}

TEST_CASE("softmax and cross-entropy take huge logits") {
  for (const auto& [dtype, length] : {std::pair(f32, 100), {bf16, 20008}}) {
    const Data logits = normal(dtype, {3, length}, 0, 1e30), target = integers(i64, {3}, 0, 99);
    std::vector<double> one_hot(logits.values.size()), gradient = one_hot;
    for (auto row = logits.values.begin(); row != logits.values.end(); row += length) {
      const double top = *std::max_element(row, row + length);
      const auto ties = static_cast<double>(std::count(row, row + length, top));
      for (auto x = row; x != row + length; ++x)
        one_hot[x - logits.values.begin()] = (*x == top) / ties;
    }
    gradient = one_hot;
    for (int row = 0; row < 3; ++row) gradient[row * length + std::lround(target.values[row])] -= 1;
    const auto gives = [](const std::vector<double>& wanted) {
      return [&wanted](const std::vector<Data>& found) { CHECK(found[0].values == wanted); };
    };
    for_each_result({"softmax", {logits}}, gives(one_hot));
    for_each_result(
        {"cross_entropy_backward", {{dtype, {3}, {1, 1, 1}}, logits, target}, {{"reduce", false}}},
        gives(gradient));
    check({"cross_entropy", {logits, target}, {{"reduce", false}}});
  }
}

}  // namespace kiln::test
