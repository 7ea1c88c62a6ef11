#include <algorithm>
#include <catch2/generators/catch_generators.hpp>

#include "kernels/library.h"
#include "runtime/array.h"
#include "runtime/error.h"
#include "runtime/plan.h"
#include "runtime/ranges.h"
#include "runtime/sim/simulator.h"
#include "tests/kernels/harness.h"
#include "tools/kiln/bench/dense_reference.h"

namespace kiln::test {
namespace {

using enum Storage;
using Catch::Matchers::ContainsSubstring;

std::vector<Device*> devices() {
  static const std::unique_ptr<Device> simulated = make_simulator({.sms = 6});
  if (!has_gpu()) return {simulated.get()};
  return {simulated.get(), &gpu()};
}

/// For what the harness cannot pass: a tiling, or tensors by name. `names` are those of the inputs
/// after the first two.
void check_call(const Kernel& kernel, const std::vector<Data>& inputs,
                const std::vector<const char*>& names = {},
                const std::vector<Named>& settings = {}) {
  bench::Problem problem;
  for (const Data& input : inputs)
    problem.tensors.push_back({input.shape, [&input](int64_t i) { return input.values[i]; }});
  problem.set_numbers(kernel.parameters(), settings);
  const bench::Reference reference = bench::dense_reference(kernel.name(), problem);
  for (Device* device : devices()) {
    std::vector<Array> arrays;
    arrays.reserve(inputs.size());
    for (const Data& input : inputs)
      arrays.emplace_back(*device, input.dtype, input.shape, input.values);
    const std::vector<Argument> positional{arrays[0], arrays[1]};
    std::vector<Named> named = settings;
    for (size_t i = 0; i < names.size(); ++i) named.push_back({names[i], arrays[2 + i]});
    const auto variant = kernel.variant(device->target(), {positional, named});
    CHECK(variant->warnings == std::vector<std::string>());
    const Array result = run_call(kernel, *device, {positional, named})[0];
    const std::vector<double> values = result.doubles();
    // Neighbours share a thread and an instruction, so a stride that is prime misses no fault.
    int64_t wrong = 0;
    for (int64_t i = 0; i < std::ssize(values); i += std::ssize(values) > 20000 ? 37 : 1)
      wrong += reference(0, i).admits(values[i], result.dtype()) ? 0 : 1;
    CHECK(wrong == 0);
  }
}

TEST_CASE("matmul takes all four operand orders and any strides") {
  for (const Storage left : {dense, transposed})
    for (const Storage right : {dense, transposed})
      check({"matmul",
             {normal(bf16, {136, 200}).stored(left), normal(bf16, {200, 72}).stored(right)}});
  for (const Storage storage : {odd, reversed, transposed})
    check({"matmul",
           {normal(f16, {67, 45}).stored(storage), normal(f16, {45, 131}).stored(storage)},
           {},
           storage});
}

TEST_CASE("matmul takes each type on each kind of target") {
  const std::string target = GENERATE("sm_80", "sm_90a", "sm_120a");
  for (const DType type : {bf16, f32, f64})
    check({.kernel = "matmul",
           .inputs = {normal(type, {70, 104}), normal(type, {104, 90})},
           .target = target});
  check({"matmul",
         {normal(f32, {70, 104}), normal(f32, {104, 88})},
         {{"tf32", true}},
         dense,
         target});
  check({.kernel = "matmul",
         .inputs = {integers(i8, {70, 150}, -128, 127), integers(i8, {150, 90}, -128, 127)},
         .target = target});
}

TEST_CASE("an f32 product keeps all its bits") {
  const double fine = 1 + 0x1p-12;
  const Data identity{f32, {2, 2}, {1, 0, 0, 1}}, filled{f32, {2, 2}, {fine, fine, fine, fine}};
  CHECK(results({"matmul", {filled, identity}})[0].values == filled.values);
  CHECK(results({"matmul", {filled, identity}, {{"tf32", true}}})[0].values ==
        std::vector<double>(4, 1));
}

TEST_CASE("matmul broadcasts batches and takes vectors") {
  check({"matmul", {normal(bf16, {3, 70, 64}), normal(bf16, {3, 64, 40})}});
  check({"matmul", {normal(bf16, {3, 70, 64}), normal(bf16, {64, 40})}});
  check({"matmul", {normal(bf16, {2, 1, 20, 32}), normal(bf16, {3, 32, 24})}});
  check({"matmul", {normal(f32, {33}), normal(f32, {2, 33, 5})}});
  check({"matmul", {normal(bf16, {200, 64}), normal(bf16, {64})}});
  check({"matmul", {normal(f32, {9}), normal(f32, {9})}});
}

TEST_CASE("products take batch axes that do not merge, also where an operand needs a copy") {
  check({"matmul", {normal(bf16, {2, 1, 20, 33}), normal(bf16, {3, 33, 21})}});
  for (const Storage storage : {odd, transposed, reversed})
    check({"matmul",
           {normal(f16, {2, 3, 9, 40}).stored(storage), normal(f16, {2, 1, 40, 7}).stored(storage)},
           {},
           storage});
  check({"matmul", {normal(i8, {2, 1, 40, 48}), normal(i8, {3, 48, 64})}});
  for (const Storage storage : {odd, transposed})
    check({"linear",
           {normal(bf16, {3, 5, 40}).stored(storage), normal(bf16, {24, 40})},
           {},
           storage});
}

TEST_CASE("empty products are empty or zero") {
  for (const char* kernel : {"matmul", "matmul_plain"}) {
    CHECK(results({kernel, {normal(f16, {128, 0}), normal(f16, {0, 128})}})[0].values ==
          std::vector<double>(16384, 0));
    CHECK(results({kernel, {normal(f16, {0, 8}), normal(f16, {8, 16})}})[0].shape ==
          std::vector<int64_t>{0, 16});
  }
}

TEST_CASE("matmul names what is wrong with its operands") {
  check_refused({"matmul", {normal(f16, {4, 5}), normal(f16, {6, 4})}}, "the inner extents differ");
  check_refused({"matmul", {normal(f16, {4, 5}), normal(f32, {5, 4})}}, "one type");
  check_refused({"matmul", {normal(f16, {2, 4, 5}), normal(f16, {3, 5, 4})}}, "do not broadcast");
}

TEST_CASE("every tiling gives the product, with no spill") {
  const Data a = normal(bf16, {280, 712}), b = normal(bf16, {712, 328});
  for (const char* name : {"matmul", "matmul_plain"}) {
    for (int64_t tiling = 0;; ++tiling) {
      INFO(name << " in tiling " << tiling);
      const Kernel kernel = library_kernel(name).with({{"tiling", tiling}});
      try {
        check_call(kernel, {a, b});
      } catch (const Error& error) {
        CHECK_THAT(error.what(), ContainsSubstring("its candidates are"));
        CHECK(tiling > 2);
        break;
      }
    }
  }
}

// With two steps, most blocks of a cluster that splits them have none.
TEST_CASE("every tiling stores a result whose rows TMA cannot") {
  const Data x = normal(bf16, {200, 72}), weight = normal(bf16, {261, 72});
  for (int64_t tiling = 0;; ++tiling) {
    INFO("tiling " << tiling);
    try {
      check_call(library_kernel("linear").with({{"tiling", tiling}}), {x, weight});
    } catch (const Error& error) {
      CHECK_THAT(error.what(), ContainsSubstring("its candidates are"));
      CHECK(tiling > 2);
      break;
    }
  }
}

TEST_CASE("a pipelined loop is right for each count of trips") {
  const std::string target = GENERATE("sm_80", "sm_90a");
  for (const int64_t trips : {1, 2, 3, 7, 8, 9, 17})
    check({.kernel = "matmul_plain",
           .inputs = {normal(bf16, {24, 64 * trips}), normal(bf16, {64 * trips, 40})},
           .target = target});
  check({.kernel = "matmul_plain",
         .inputs = {normal(bf16, {131, 77}), normal(bf16, {77, 53})},
         .target = target});
}

TEST_CASE("a long inner extent is split, and the result repeats exactly") {
  // In a cluster's one launch, and for more parts than a cluster has, in two.
  for (const auto& [columns, depth, launches] : {std::array{520, 2120, 1}, {72, 40000, 2}}) {
    const Trial trial{"linear", {normal(f16, {9, depth}), normal(f16, {columns, depth})}};
    const auto variant = library_kernel("linear").variant(
        "sm_90a",
        call_with(row_major(nullptr, f16, {9, depth}), row_major(nullptr, f16, {columns, depth})));
    CHECK(std::ssize(variant->plan.launches) == launches);
    CHECK((variant->plan.launches[0].cluster[0] > 2) == (launches == 1));
    check(trial);
    CHECK(results(trial)[0].values == results(trial)[0].values);
    check({.kernel = "linear", .inputs = trial.inputs, .max_cluster = 2});
  }
}

TEST_CASE("few variants serve one weight, and once they are prepared no call compiles") {
  const Kernel linear = library_kernel("linear").with({});
  const auto [n, k] = GENERATE(std::pair(4096, 4096), std::pair(2304, 9216), std::pair(896, 896));
  const TensorView weight = row_major(nullptr, bf16, {n, k});
  const auto tokens = [&](int64_t count) { return row_major(nullptr, bf16, {count, k}); };
  prepare(linear, simulator(), call_with(tokens(8192), weight), std::array{SizeRange{"x", 0, 1}});
  const size_t prepared = linear.known_variants().size();
  CHECK(prepared > 4);
  CHECK(prepared <= 16);
  for (int64_t count = 1; count <= 8192; ++count)
    linear.prepare(simulator(), call_with(tokens(count), weight));
  CHECK(linear.known_variants().size() == prepared);
  CHECK_THROWS_WITH(
      prepare(linear, simulator(), call_with(tokens(8), weight), std::array{SizeRange{"x", 2, 1}}),
      ContainsSubstring("no tensor 'x' with an axis 2"));
}

TEST_CASE("with few tokens, a weight's tiles fill one wave") {
  const auto count_even_maps = [](int64_t tokens, int64_t outputs) {
    const TensorView x = row_major(nullptr, bf16, {tokens, 4096}),
                     weight = row_major(nullptr, bf16, {outputs, 4096});
    const auto variant = library_kernel("linear").variant("sm_90a", call_with(x, weight));
    const detail::Launch& launch = variant->plan.launches.at(0);
    const auto divides_evenly = [&](const detail::TensorMap& map) {
      const int64_t tiles = (outputs - 1) / std::abs(map.box.back()) + 1;
      return tiles > 120 && tiles <= 132;
    };
    return std::ranges::count_if(launch.tensor_maps, divides_evenly);
  };
  for (const int64_t outputs : {9216, 10240, 11008, 13824}) CHECK(count_even_maps(50, outputs) > 0);
}

TEST_CASE("every tiling that is fitted to a weight gives the product and its epilogue") {
  // SwiGLU is offered fewer of the tilings before them.
  constexpr int64_t count = 12, first = 56, first_for_swiglu = 40;
  const int64_t outputs = GENERATE(432, 816);
  const Data x = normal(bf16, {77, 200}), weight = normal(bf16, {outputs, 200}, 0, 0.1);
  const auto in = [](int64_t tiling) {
    return library_kernel("linear").with({{"tiling", tiling}});
  };
  for (int64_t i = 0; i < count; ++i) {
    INFO("fitted tiling " << i << " of " << outputs);
    check_call(in(first + i), {x, weight, normal(bf16, {outputs})}, {"bias"});
    check_call(in(first_for_swiglu + i), {x, weight, normal(bf16, {77, outputs / 2})}, {"residual"},
               {{"swiglu", true}});
  }
}

TEST_CASE("a launch that starts early prefetches a weight that it reads once") {
  const auto ptx_for = [](int64_t tokens) {
    const TensorView x = row_major(nullptr, bf16, {tokens, 4096}),
                     weight = row_major(nullptr, bf16, {9216, 4096});
    return library_kernel("linear").variant("sm_90a", call_with(x, weight))->ptx;
  };
  CHECK_THAT(ptx_for(40), ContainsSubstring("cp.async.bulk.prefetch.tensor"));
  CHECK_THAT(ptx_for(4000), !ContainsSubstring("cp.async.bulk.prefetch.tensor"));
}

TEST_CASE("an epilogue that loads does not spill beside the largest accumulator") {
  constexpr int64_t largest = 1;
  const Kernel linear = library_kernel("linear").with({{"tiling", largest}});
  const Data x = normal(bf16, {150, 96}), weight = normal(bf16, {264, 96}, 0, 0.2);
  check_call(linear, {x, weight, normal(bf16, {150, 264})}, {"residual"});
  check_call(linear, {x, weight, normal(bf16, {264})}, {"bias"}, {{"gelu", true}});
}

TEST_CASE("linear fuses its bias, activation and residual") {
  const Kernel& linear = library_kernel("linear");
  // The longest products are split among a cluster.
  for (const auto& [rows, depth] : {std::array{5, 96}, {150, 96}, {21, 3072}, {150, 3072}}) {
    const Data x = normal(bf16, {rows, depth}), weight = normal(bf16, {112, depth}, 0, 0.1),
               bias = normal(bf16, {112});
    check_call(linear, {x, weight, bias}, {"bias"}, {{"gelu", true}});
    check_call(linear, {x, weight, bias, normal(bf16, {rows, 112})}, {"bias", "residual"},
               {{"relu", true}});
    check_call(linear, {x, weight, normal(bf16, {rows, 56})}, {"residual"}, {{"swiglu", true}});
  }
}

}  // namespace
}  // namespace kiln::test
