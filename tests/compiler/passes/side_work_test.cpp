// A loop of products may also sum, store or add up its operands and results. However it is
// scheduled, each such write must happen once. KILN_RANDOM_LOOPS sets how many loops are tried.

#include <catch2/catch_test_macros.hpp>
#include <random>

#include "dsl/kiln.h"
#include "runtime/array.h"
#include "runtime/sim/simulator.h"

namespace kiln {
namespace {

constexpr int64_t depth = 64, widest = 128, rows = 200, columns = 136, inner = 184;
constexpr int64_t most_tiles = 4;

struct SideWork {
  enum Source : uint8_t { left, right, product, fixed, sources } source;
  enum Form : uint8_t { by_rows, by_columns, number, whole, forms } form;
  enum Write : uint8_t { add_each_time, add_at_end, store_at_end, writes } write;

  Value of(const Value& tile) const {
    const Value x = cast(tile, f32);
    return form == whole    ? x
           : form == number ? sum(sum(x, 0, keep_dims), 1, keep_dims)
                            : sum(x, form == by_rows ? 1 : 0, keep_dims);
  }
};

struct Recipe {
  explicit Recipe(std::mt19937 engine) {
    const auto pick = [&](int count) { return static_cast<int>(engine() % count); };
    m = pick(4) > 0 ? 128 : 64, n = pick(2) > 0 ? 128 : 64, warps = std::array{0, 4, 8, 8}[pick(4)];
    for (bool* flag : {&persistent, &uneven, &computes_left, &computes_right, &chained})
      *flag = pick(4) == 0;
    // Rows are likeliest, since the other forms keep the warpgroups together.
    for (SideWork& work : side)
      work = {static_cast<SideWork::Source>(pick(SideWork::sources)),
              static_cast<SideWork::Form>(pick(2) * pick(SideWork::forms)),
              static_cast<SideWork::Write>(pick(SideWork::writes))};
  }

  int64_t m, n;
  int warps, stages = 0;
  bool persistent, uneven, computes_left, computes_right, chained;
  std::array<SideWork, 2> side;
};

void trace_tile(const Recipe& r, const Tensor& a, const Tensor& b, const Tensor& c,
                const std::array<Tensor, 2>& totals, const Value& i, const Value& j) {
  const Value fixed = load(a.tile({r.m, depth}, {i, 0}));
  const auto write = [&](size_t which, const Value& x) {
    const Tensor to = totals[which].tile(x.shape(), {i, j, 0, 0});
    if (r.side[which].write == SideWork::store_at_end) return store(to, x);
    atomic_add(to, x, {.order = Order::relaxed});
  };
  const std::array<Shape, 4> shapes{{{r.m, depth}, {depth, r.n}, {r.m, r.n}, {r.m, depth}}};
  std::vector<Var> sums;
  for (const SideWork& work : r.side) sums.emplace_back(work.of(zeros(shapes[work.source], f32)));
  Var acc = zeros({r.m, r.n}, f32);
  for (const Value& k : range(cdiv(a.dim(1), depth) - (r.uneven ? i + 2 * j : 0))) {
    const Value x = load(a.tile({r.m, depth}, {i, k})), y = load(b.tile({depth, r.n}, {k, j}));
    Value left = r.computes_left ? x + 1 : x;
    if (r.chained)
      left = cast(clamp(mma(fixed, b.tile({depth, depth}, {k, 0})), -1, 1), f16) * left;
    acc = mma(left, r.computes_right ? y - 1 : y, acc);
    for (size_t which = 0; const SideWork& work : r.side) {
      const Value term = work.of(std::array<Value, 4>{x, y, acc, fixed}[work.source]);
      if (work.write == SideWork::add_each_time) write(which, term);
      sums[which++] += term;
    }
  }
  store(c.tile({r.m, r.n}, {i, j}), acc);
  for (size_t which = 0; which < sums.size(); ++which)
    if (r.side[which].write != SideWork::add_each_time) write(which, sums[which]);
}

std::vector<std::vector<double>> results_of(const Recipe& r, Device& device) {
  const Kernel kernel = jit([&](Tensor a, Tensor b, Tensor first, Tensor second) {
    const Tensor c = output({a.dim(0), b.dim(1)}, f32);
    const Value down = cdiv(c.dim(0), r.m), across = cdiv(c.dim(1), r.n);
    const Grid grid = r.persistent ? Grid{2} : Grid{down, across};
    launch({.grid = grid, .warps = r.warps, .stages = r.stages}, [&] {
      if (!r.persistent) return trace_tile(r, a, b, c, {first, second}, block(0), block(1));
      for (auto [i, j] : my_tiles(down, across)) trace_tile(r, a, b, c, {first, second}, i, j);
    });
  });
  // Small integers make every sum exact, in any order.
  std::mt19937 engine(1);
  const auto draw = [&](int64_t height, int64_t width) {
    std::vector<double> numbers(height * width);
    for (double& number : numbers) number = static_cast<int>(engine() % 5) - 2;
    return Array(device, f16, {height, width}, numbers);
  };
  const Array a = draw(rows, inner), b = draw(inner, columns);
  const std::vector<double> nothing(most_tiles * most_tiles * widest * widest);
  const Array first(device, f32, {most_tiles, most_tiles, widest, widest}, nothing),
      second(device, f32, {most_tiles, most_tiles, widest, widest}, nothing);
  return {run(kernel, device, a, b, first, second)[0].doubles(), first.doubles(), second.doubles()};
}

TEST_CASE("random work beside a loop's products gives what it gives with no schedule") {
  const char* wanted = std::getenv("KILN_RANDOM_LOOPS");
  const std::unique_ptr<Device> ampere = make_simulator({.target = "sm_80"}),
                                blackwell = make_simulator({.target = "sm_100a"});
  for (int seed = 0; seed < (wanted ? std::stoi(wanted) : 28); ++seed) {
    INFO("seed " << seed);
    const Recipe recipe{std::mt19937(seed)};
    Recipe plain = recipe;
    plain.warps = 8, plain.stages = 1;
    Device& device = seed % 4 == 3 ? *blackwell : has_gpu() ? gpu() : simulator();
    const auto expected = results_of(plain, *ampere);
    std::vector<std::vector<double>> found;
    CHECK_NOTHROW(found = results_of(recipe, device));
    CHECK((found == expected));
  }
}

}  // namespace
}  // namespace kiln
