// Products that two blocks run together in tensor memory.
#include <algorithm>

#include "dsl/kiln.h"
#include "kernels/library.h"
#include "runtime/array.h"
#include "runtime/plan.h"
#include "runtime/sim/simulator.h"
#include "tests/kernels/harness.h"

namespace kiln::test {
namespace {

/// Small whole numbers, whose products add up exactly.
Data small(DType type, const std::vector<int64_t>& shape) { return integers(type, shape, -2, 2); }

bool is_paired(const Kernel& kernel) {
  return kernel.known_variants().at(0)->ptx.find("tcgen05.mma.cta_group::2") != std::string::npos;
}

/// The tilings with pairs: two with consumers that take turns, and one with a single consumer.
constexpr int64_t narrow_in_turn = 7, wide_in_turn = 9, widest = 11;

void check_paired(int64_t tiling, Trial trial, const char* target = "sm_100a") {
  INFO("tiling " << tiling);
  const Kernel kernel = library_kernel(trial.kernel).with({{"tiling", tiling}});
  trial.target = target;
  trial.own = &kernel;
  check(trial);
  CHECK(is_paired(kernel));
}

TEST_CASE("pairs of blocks run the library's dense products") {
  // More tiles than the simulated card has consumers, and more steps than stages.
  check_paired(narrow_in_turn, {"matmul", {small(f16, {2, 300, 584}), small(f16, {584, 264})}});
  check_paired(wide_in_turn,
               {"matmul", {small(bf16, {129, 77}).stored(Storage::odd), small(bf16, {77, 3})}},
               "sm_103a");
  check_paired(widest, {"matmul", {small(bf16, {200, 0}), small(bf16, {0, 72})}});
  const TensorView large = row_major(nullptr, bf16, {4096, 4096});
  const Kernel untuned = library_kernel("matmul").with({});
  untuned.variant("sm_100a", call_with(large, large));
  CHECK(is_paired(untuned));
}

TEST_CASE("paired products take either order of each operand, and each type") {
  const auto flipped = [](const Data& data) { return data.stored(Storage::transposed); };
  check_paired(wide_in_turn,
               {"matmul", {flipped(small(bf16, {136, 72})), flipped(small(bf16, {72, 200}))}});
  check_paired(widest,
               {"matmul", {small(f32, {136, 72}), small(f32, {72, 200})}, {{"tf32", true}}});
  check_paired(wide_in_turn, {"matmul", {small(i8, {136, 144}), small(i8, {144, 208})}});
}

TEST_CASE("paired products run linear's epilogues") {
  check_paired(
      wide_in_turn,
      {"linear", {normal(bf16, {2, 90, 72}), normal(bf16, {272, 72})}, {{"swiglu", true}}});
}

/// Each block also counts its result's elements, which a block that is only there for its pair must
/// not.
void plain_product(Tensor a, Tensor weight, Tensor count) {
  const Tensor c = output({a.dim(0), weight.dim(0)}, f32);
  launch({.grid = {cdiv(c.dim(1), 128), cdiv(c.dim(0), 128)}}, [&] {
    Var acc = zeros({128, 128}, f32);
    for (Value k : range(cdiv(a.dim(1), 64)))
      acc = mma(a.tile({128, 64}, {block(1), k}),
                transpose(load(weight.tile({128, 64}, {block(0), k}))), acc);
    store(c.tile({128, 128}, {block(1), block(0)}), acc);
    atomic_add(count[0], 1, {.order = Order::relaxed});
  });
}

TEST_CASE("the compiler pairs the blocks of a plain loop, however many rows of them there are") {
  constexpr int64_t n = 260, k = 136;
  const Kernel kernel = jit(plain_product);
  const std::unique_ptr<Device> card = make_simulator({.target = "sm_100a", .sms = 4});
  for (const int64_t m : {1, 250, 300}) {
    const Data a = small(f16, {m, k}), weight = small(f16, {n, k});
    std::vector<double> expected(m * n);
    for (int64_t i = 0; i < m * n * k; ++i)
      expected[i / k] += a.values[i / k / n * k + i % k] * weight.values[i % (n * k)];
    const Array x(*card, f16, a.shape, a.values), w(*card, f16, weight.shape, weight.values),
        count(*card, i32, {1}, {0});
    CHECK(run(kernel, *card, x, w, count)[0].doubles() == expected);
    CHECK(count.integers()[0] == 3 * ((m + 127) / 128));
  }
  CHECK(is_paired(kernel));
}

TEST_CASE("pairs of blocks multiply groups that are empty or ragged") {
  constexpr int m = 900, k = 136, n = 264;
  const std::vector<double> ends{0, 257, 260, 260, 772, 800};
  const Data a = small(f16, {m, k}), b = small(f16, {6, k, n});
  const Kernel kernel = library_kernel("grouped_matmul").with({{"blocking", 3}});
  const Data c = results({.kernel = "grouped_matmul",
                          .inputs = {a, b, {i32, {6}, ends}},
                          .target = "sm_100a",
                          .own = &kernel})[0];
  int wrong = 0;
  for (int i = 0; i < m * n; ++i) {
    const int row = i / n;
    const int64_t group =
        std::ranges::find_if(ends, [&](double end) { return row < end; }) - ends.begin();
    double sum = 0;
    for (int j = 0; j < k && group < std::ssize(ends); ++j)
      sum += a.values[row * k + j] * b.values[(group * k + j) * n + i % n];
    wrong += c.values[i] != sum;
  }
  CHECK(wrong == 0);
  CHECK(is_paired(kernel));
}

}  // namespace
}  // namespace kiln::test
