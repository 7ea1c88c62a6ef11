#include <catch2/generators/catch_generators.hpp>
#include <cmath>

#include "kernels/library.h"
#include "tests/kernels/harness.h"

namespace kiln::test {
namespace {

Data rows_of(const Data& x, int64_t first, int64_t count) {
  const auto begin = x.values.begin() + first * (std::ssize(x.values) / x.shape[0]);
  Data part{x.dtype, x.shape, {begin, begin + count * (std::ssize(x.values) / x.shape[0])}};
  part.shape[0] = count;
  return part;
}

/// Whether the first input's last rows give the same bits by themselves, on each device.
bool is_invariant(Trial trial, bool asked, std::initializer_list<int64_t> counts = {1, 3}) {
  const Kernel kernel = library_kernel(trial.kernel).with({{"batch_invariant", asked}});
  trial.own = &kernel;
  const Data whole = trial.inputs[0];
  std::vector<Data> together;
  for_each_result(trial, [&](const auto& outputs) { together.push_back(outputs[0]); });
  bool same = !together.empty();
  for (const int64_t count : counts) {
    const int64_t first = whole.shape[0] - count;
    trial.inputs[0] = rows_of(whole, first, count);
    size_t device = 0;
    for_each_result(trial, [&](const auto& outputs) {
      const Data expected = rows_of(together.at(device++), first, count);
      same &= outputs[0].values == expected.values;
    });
  }
  return same;
}

/// Each row's halves cancel, so that another order of summing shows in a 16-bit result too.
Trial product(const char* kernel, DType type, int64_t rows, int64_t columns, int64_t depth) {
  Data x = normal(type, {rows, depth}), weight = normal(type, {columns, depth});
  for (Data* matrix : {&x, &weight}) {
    for (int64_t i = 0; i < std::ssize(matrix->values); ++i)
      if (i % depth >= depth / 2)
        matrix->values[i] = matrix->values[i - depth / 2] * (matrix == &x ? -1 : 1);
  }
  return {kernel, {x, weight}};
}

TEST_CASE("on request, a token's product does not depend on the batch") {
  Trial trial = product("linear", bf16, 600, 768, 3072);
  CHECK_FALSE(is_invariant(trial, false, {1, 40}));
  CHECK(is_invariant(trial, true, {1, 40, 130}));
  for (const char* target : {"sm_80", "sm_90a", "sm_100a"}) {
    for (const DType type : {f16, f32}) {
      trial = product("linear", type, 140, 40, 1040);
      trial.target = target;
      CHECK(is_invariant(trial, true));
    }
  }
}

TEST_CASE("on request, quantised products do not depend on the batch") {
  const Data one{f32, {1, 1}, {1}};
  const Trial fp8{
      "scaled_matmul",
      {normal(e4m3, {260, 8192}), normal(e4m3, {8192, 64}).stored(Storage::transposed), one, one},
      {{"dtype", f32}}};
  CHECK(is_invariant(fp8, true, {2}));
  const Trial int4{"int4_matmul",
                   {normal(f16, {40, 2048}), integers(i32, {512, 256}, INT32_MIN, INT32_MAX),
                    normal(f16, {16, 512})}};
  CHECK_FALSE(is_invariant(int4, false, {16}));
  CHECK(is_invariant(int4, true, {1, 16}));
}

TEST_CASE("on request, a row's norm does not depend on the batch") {
  const int64_t length = GENERATE(7, 96, 333, 1001, 4096, 9001);
  INFO("rows of " << length);
  const Data x = normal(f32, {10, length}), weight = normal(f32, {length});
  CHECK(is_invariant({"rms_norm", {x, weight}}, true));
  CHECK(is_invariant({"layer_norm", {x, weight, weight}}, true));
  CHECK(is_invariant({"softmax", {x}}, true));
  if (length == 9001) CHECK_FALSE(is_invariant({"layer_norm", {x, weight, weight}}, false));
}

TEST_CASE("on request, a long row's sum does not depend on the batch") {
  const Trial trial{"sum", {normal(f32, {70, 66000})}};
  CHECK_FALSE(is_invariant(trial, false));
  CHECK(is_invariant(trial, true));
}

TEST_CASE("batch invariance is refused where it is not offered") {
  const Data x = normal(f32, {4, 4});
  const Kernel copy = library_kernel("copy").with({{"batch_invariant", 1}});
  check_refused({.kernel = "copy", .inputs = {x}, .own = &copy}, "batch_invariant");
  const Kernel sum = library_kernel("sum").with({{"batch_invariant", 2}});
  check_refused({.kernel = "sum", .inputs = {x}, .own = &sum}, "is 0 or 1");
}

}  // namespace
}  // namespace kiln::test
