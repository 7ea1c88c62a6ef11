#include <cmath>

#include "tests/kernels/row_shapes.h"

namespace kiln::test {

TEST_CASE("sums and maxima are right for rows of every kind") {
  for (const RowShape& shape : row_shapes) {
    shape.check("sum", {shape.matrix()});
    shape.check("argmax", {shape.matrix(-9)});
    shape.check("cumsum", {shape.matrix()});
  }
  longest_rows.check("cumsum", {longest_rows.matrix()});
}

TEST_CASE("reductions work on any axis") {
  for (const int axis : {0, 1, 2})
    for (const char* kernel : {"sum", "max", "cumsum"})
      check({kernel, {normal(f32, {6, 35, 9}, -9)}, {{"axis", axis}}});
  CHECK(results({"sum", {normal(f32, {6, 5})}, {{"axis", 0}, {"keepdim", true}}})[0].shape ==
        std::vector<int64_t>{1, 5});
  check({"sum", {normal(f32, {})}});
  check_refused({"sum", {normal(f32, {6, 5})}, {{"axis", 2}}}, "out of range");
}

TEST_CASE("a long axis with few results is split among blocks") {
  for (const char* kernel : {"sum", "argmax"}) {
    check({kernel, {integers(f32, {100'003}, -9, 9)}});
    check({kernel, {integers(bf16, {2, 700, 40}, -9, -1)}, {{"axis", 1}}});
    check({kernel, {integers(i32, {3, 2000}, -9, 9).stored(Storage::transposed)}});
  }
}

TEST_CASE("narrow types are summed in wide ones") {
  const Data bytes{i8, {300}, std::vector<double>(300, 127)},
      ones{bf16, {1024}, std::vector<double>(1024, 1)};
  CHECK(results({"sum", {bytes}})[0].values == std::vector<double>{38100});
  CHECK(results({"sum", {ones}})[0].values == std::vector<double>{1024});
  CHECK(results({"cumsum", {ones}})[0].values.back() == 1024);
  check({"cumsum", {integers(boolean, {3, 77}, 0, 1)}});
  check({"max", {integers(u8, {3, 77}, 0, 255)}});
}

TEST_CASE("ties, NaN and empty axes behave as in PyTorch") {
  const Data x{f32, {5, 3}, {1, 5, 5, -inf, -inf, -inf, inf, nan, nan, nan, inf, 0, -0.0, 0, -1}};
  CHECK(results({"argmax", {x}})[0].values == std::vector<double>{1, 0, 1, 0, 0});
  check({"max", {x}});
  check({"sum", {x}});
  check({"cumsum", {x}});
  CHECK(results({"sum", {normal(f32, {2, 0})}})[0].values == std::vector<double>{0, 0});
  check_refused({"max", {normal(f32, {2, 0})}}, "empty axis");
  check_refused({"argmax", {normal(f32, {2, 0})}}, "empty axis");
}

TEST_CASE("gemv takes a matrix in either order") {
  check({"gemv", {normal(bf16, {13, 4104}), normal(bf16, {4104})}});
  check({"gemv", {normal(f32, {70, 1031}), normal(f32, {1031}).stored(Storage::reversed)}});
  check({"gemv", {normal(f16, {300, 600}).stored(Storage::transposed), normal(f16, {600})}});
  check({"gemv", {normal(f32, {3, 0}), normal(f32, {0})}});
  check_refused({"gemv", {normal(f32, {3, 4}), normal(f32, {3})}}, "as long as");
}

}  // namespace kiln::test
