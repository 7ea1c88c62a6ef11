// How the memory-bound kernels reach memory: their traffic, and tensors of unusual size or stride.

#include <cmath>
#include <cstdlib>
#include <random>

#include "kernels/library.h"
#include "runtime/array.h"
#include "runtime/sim/simulator.h"
#include "tests/kernels/row_shapes.h"

namespace kiln::test {

namespace {

using Extents = std::vector<int64_t>;

Array upload(Device& device, const Data& data) {
  return {device, data.dtype, data.shape, data.values};
}

template <class... Arguments>
Array result_of(const char* kernel, const Array& first, const Arguments&... others) {
  return run(library_kernel(kernel), first.device(), first, others...)[0];
}

Traffic traffic_of(const char* kernel, const Data& x) {
  Traffic total;
  const auto count = [&](std::string_view, std::span<const LineTraffic> lines) {
    for (const LineTraffic& line : lines) total += line.traffic;
  };
  const auto device = make_simulator({.sms = 8, .checks = false, .count = count});
  result_of(kernel, upload(*device, x));
  return total;
}

int64_t setting(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  return text ? std::stoll(text) : fallback;
}

}  // namespace

TEST_CASE("rows move once, in 128-bit accesses and with no bank conflict, aligned or not") {
  const std::pair<const char*, Extents> cases[] = {{"softmax", {16, 1024}},
                                                   {"softmax", {8, 5001}},
                                                   {"cumsum", {8, 5001}},
                                                   {"transpose", {128, 256}}};
  for (const auto& [kernel, shape] : cases) {
    INFO(kernel << " of " << shape[0] << " by " << shape[1]);
    const Traffic traffic = traffic_of(kernel, normal(bf16, shape));
    const uint64_t bytes = shape[0] * shape[1] * 2 * size_of(bf16);
    CHECK(traffic.global_bytes == bytes);
    CHECK(traffic.sectors * 32 <= bytes * 1.07);
    // A full request has 512 bytes, but a row's ragged ends take up to seven small ones each.
    CHECK(traffic.global_requests <= bytes / 512 + (shape[1] % 8 != 0 ? 2 * 16 * shape[0] : 0));
    CHECK(traffic.bank_conflicts == 0);
  }
}

TEST_CASE("a stride of zero gives what its copy gives") {
  const auto device = make_simulator({.sms = 8});
  const Array numbers = upload(*device, integers(f32, {1500}, -4, 4));
  for (const Extents& strides : {Extents{0, 1}, Extents{1, 0}}) {
    const Array x = numbers.strided({5, 1500}, strides);
    const Array dense(*device, f32, x.shape(), x.floats());
    for (const char* kernel : {"sum", "argmax", "cumsum", "transpose"}) {
      INFO(kernel << " with strides " << strides[0] << " and " << strides[1]);
      CHECK(result_of(kernel, x).floats() == result_of(kernel, dense).floats());
    }
  }
}

// KILN_FIRST_SEED and KILN_SHAPES choose other shapes, or more.
TEST_CASE("row kernels are right on random shapes") {
  const int64_t first = setting("KILN_FIRST_SEED", 0);
  for (int64_t seed = first; seed < first + setting("KILN_SHAPES", 12); ++seed) {
    std::mt19937_64 engine(seed);
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(engine() % limit); };
    // Tilings change at powers of two, so many lengths are next to one.
    const int64_t power = int64_t{8} << below(15);
    const int64_t length = below(2) == 0 ? power + below(15) - 7 : 1 + below(power);
    const RowShape shape{below(2) == 0 ? bf16 : f32, 1 + below(2 + 150'000 / (length + 200)),
                         length, static_cast<Storage>(below(2) == 0 ? 0 : below(4))};
    const Data x = shape.matrix(), target = integers(i64, {shape.rows}, 0, length - 1);
    INFO("seed " << seed);
    switch (seed % 12) {
      case 0: shape.check("softmax", {x}); break;
      case 1: shape.check("softmax_backward", {shape.matrix(), x}); break;
      case 2: shape.check("rms_norm", {x, shape.vector()}); break;
      case 3: shape.check("rms_norm_backward", {shape.matrix(), x, shape.vector()}); break;
      case 4: shape.check("layer_norm", {x, shape.vector(), shape.vector()}); break;
      case 5: shape.check("layer_norm_backward", {shape.matrix(), x, shape.vector()}); break;
      case 6: shape.check("cross_entropy", {x, target}); break;
      case 7: shape.check("cross_entropy_backward", {normal(x.dtype, {}), x, target}); break;
      case 8: shape.check("cumsum", {x}); break;
      case 9: shape.check("transpose", {x}); break;
      default: shape.check(seed % 2 == 0 ? "sum" : "argmax", {x}, {{"axis", below(2)}});
    }
  }
}

TEST_CASE("kernels reach past 2^31 elements") {
  if (!has_gpu()) SKIP("there is no GPU");
  constexpr int64_t rows = 65540, columns = 32768, last = (rows - 1) * columns;
  // x is 0, but for a last row of 2 and a last column of 1, which add up where they cross.
  std::vector<float> down(rows), across(columns);
  down.back() = 2;
  across.back() = 1;
  const Array x =
      result_of("add", Array(gpu(), bf16, {rows, 1}, down), Array(gpu(), bf16, {columns}, across));
  const auto last_two = [](const Array& y, int64_t count) {
    return y.strided({2}, {1}, count - 2).floats();
  };
  using Floats = std::vector<float>;
  CHECK(last_two(x, last + columns) == Floats{2, 3});
  CHECK(last_two(result_of("sum", x), rows) == Floats{1, 65536});
  CHECK(last_two(result_of("max", x, Named{"axis", 0}), columns) == Floats{2, 3});
  CHECK(result_of("argmax", x.strided({last + columns}, {1})).integers()[0] == last + columns - 1);
  CHECK(last_two(result_of("transpose", x), last + columns) == Floats{1, 3});
  CHECK(last_two(result_of("cumsum", x), last + 3) == Floats{4, 6});
  CHECK(last_two(result_of("cast", x, Named{"to", i8}), last + columns) == Floats{2, 3});
  const Floats shares = last_two(result_of("softmax", x), last + columns);
  CHECK(shares[0] == 1.0f / columns);
  CHECK(std::abs(shares[1] * columns - 2.718) < 0.02);
}

}  // namespace kiln::test
