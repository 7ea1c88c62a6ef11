// The layout algebra on run-time values and on tensors.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <catch2/matchers/catch_matchers_string.hpp>
#include <numeric>
#include <random>

#include "tests/dsl/support.h"

namespace kiln::test {
namespace {

using Catch::Matchers::ContainsSubstring;

HostTile counting(DType dtype, const Index& shape, Number first = 1) {
  HostTile tile = random_tile(dtype, shape, 0, 0);
  std::iota(tile.values.begin(), tile.values.end(), first);
  return tile;
}

class Draws {
 public:
  explicit Draws(int seed) : engine_(seed) {}

  int64_t below(int64_t bound) { return static_cast<int64_t>(engine_() % bound); }

  /// Two modes of one or two leaves. If `compact`, it is a bijection.
  Layout layout(bool compact) {
    const auto mode = [&] { return below(2) ? IntTuple(1 + below(4)) : IntTuple{2, 1 + below(3)}; };
    const IntTuple shape{mode(), mode()};
    const Layout dense = below(2) ? Layout::row_major(shape) : Layout::column_major(shape);
    return dense.map([&](const Layout::Leaf& leaf) {
      return Layout(leaf.extent, leaf.stride * (compact ? 1 : 1 + below(2)));
    });
  }

  Tiler tiler() {
    const auto mode = [&] { return Layout(1 + below(4), 1 + below(4) / 3); };
    return below(4) == 0 ? Tiler(mode()) : Tiler{mode(), mode()};
  }

 private:
  std::mt19937_64 engine_;
};

Layout operation(int which, const Layout& a, const Layout& b) {
  switch (which) {
    case 0: return composition(a, b);
    case 1: return zipped_divide(a, product_each(b.shape()));
    case 2: return logical_divide(a, b.mode(0));
    case 3: return blocked_product(a, b);
    case 4: return raked_product(a, b);
    case 5: return complement(a, 96);
    case 6: return right_inverse(a);
    case 7: return left_inverse(a);
    default: return composition(Swizzle(2, 1, 2), coalesce(a));
  }
}

/// What `program` is refused with, for an f32[rows, columns].
std::string refusal(int64_t rows, int64_t columns,
                    const std::function<void(const Tensor&)>& program) {
  try {
    Device& device = simulator_for("sm_90a");
    launch_on(device, kernel_of(1, [&](const Tensors& t) { program(t[0]); }),
              {upload(device, counting(f32, {rows, columns}))});
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST_CASE("layouts with run-time leaves equal their constant twins at every coordinate") {
  Draws draw(15);
  int compared = 0;
  for (int trial = 0; trial < 180; ++trial) {
    const int which = trial % 9;
    const Layout a = draw.layout(trial % 2 == 0);
    Layout b = draw.layout(true);
    if (which == 0) b = append(b, Layout(5, 0));
    Layout twin;
    try {
      twin = operation(which, a, b);
    } catch (const LayoutError&) {
      continue;
    }
    INFO("operation " << which << " on " << a << " and " << b);
    Numbers expected{static_cast<Number>(twin.size())};
    for (int64_t i = 0; i < twin.size(); ++i) expected.push_back(twin(i).value());
    const auto program = [&](const Tensors& t) {
      // Only the call knows that this is 0.
      const Value zero = t[0].dim(0) - twin.size() - 1;
      const auto hidden = [&](const Layout& layout) {
        return layout.map([&](const Layout::Leaf& leaf) {
          return Layout(zero + leaf.extent, zero + leaf.stride);
        });
      };
      const Layout result = operation(which, hidden(a), trial % 4 < 2 ? b : hidden(b));
      launch({.grid = cdiv(twin.size(), 32), .warps = 1}, [&] {
        store(t[0][0], size(result));
        store(t[0][1 + block() * 32 + thread()], result(block() * 32 + thread()));
      });
    };
    check_program({counting(i32, {twin.size() + 1})}, program, expected);
    ++compared;
  }
  CHECK(compared > 120);
}

TEST_CASE(
    "a view made by the algebra has the layout's elements, and zeros past the tensor's edges") {
  Draws draw(16);
  int compared = 0;
  for (int trial = 0; trial < 150; ++trial) {
    const int64_t rows = 1 + draw.below(9), columns = 1 + draw.below(12);
    const Tiler window{2 + 2 * draw.below(3), 4 + 4 * draw.below(2)}, tiler = draw.tiler();
    const IntTuple place{draw.below(2), draw.below(2)};
    const int which = trial % 5;
    const auto cut = [&](const auto& x) {
      return which == 0   ? composition(x, tiler)
             : which == 1 ? zipped_divide(x, tiler)
             : which == 2 ? flat_divide(x, tiler)
             : which == 3 ? coalesce(logical_divide(x, tiler))
                          : group_modes(tiled_divide(x, tiler), 0, 2);
    };
    // With rows 1000 apart, an offset spells its row and column.
    const OffsetLayout tile = local_tile(Layout({100, 100}, {1000, 1}), window, place);
    Layout spelled;
    try {
      spelled = cut(tile.layout);
    } catch (const LayoutError&) {
      continue;
    }
    INFO(rows << "x" << columns << ", " << to_string(tile) << " by " << to_string(tiler) << " #"
              << which);
    Numbers expected;
    for (int copy = 0; copy < 3; ++copy) {
      for (int64_t i = 0; i < spelled.size(); ++i) {
        const int64_t offset = tile.offset + spelled(i), row = offset / 1000,
                      column = offset % 1000;
        expected.push_back(row < rows && column < columns ? row * columns + column + 1 : 0);
      }
    }
    const auto body = [&](const Tensors& t) {
      const Tensor view = cut(local_tile(t[0], window, place)), own = make_tensor_like(view);
      // As in CuTe, run-time strides do not coalesce.
      if (which != 3) CHECK(shape(view) == spelled.shape());
      const Tensor out = make_tensor(t[1].data(), {spelled.size(), 3});
      // As a tile, as one thread's elements, and one element for each thread.
      store(out(_, 0), load(coalesce(group_modes(view, 0, view.rank()), {1})));
      copy(view, own);
      for (auto _ : when(thread() == 0)) copy(own, out(_, 1));
      for (const Value i : range(thread(), spelled.size(), 32)) store(out(i, 2), load(view(i)));
    };
    check_block({counting(trial % 2 ? f32 : i8, {rows, columns}),
                 counting(trial % 2 ? f32 : i8, {3 * spelled.size()}, -100)},
                body, expected, {.warps = 1});
    ++compared;
  }
  CHECK(compared > 100);
}

TEST_CASE("CuTe's everyday expressions give CuTe's layouts") {
  CHECK(
      refusal(100, 64, [](const Tensor& x) {
        CHECK(to_string(x) == "global f32[?,?] o (?,?{div=4}):(?{div=4},1)");
        CHECK(to_string(zipped_divide(x, {16, 8}).layout()) ==
              "((16,8),(?,?)):((?{div=4},1),(?{div=64},8))");
        CHECK(to_string(parse_layout(to_string(x))) == to_string(x.layout()));
        launch({.warps = 1}, [&] {
          const Tensor tile = local_tile(x, make_shape(16, 8), make_coord(block(), _));
          CHECK(to_string(tile.layout()) == "(16,8,?):(?{div=4},1,8)");
          CHECK((size<0>(tile) == 16 && rank(tile) == 3));
          CHECK(to_string(local_partition(tile(_, _, 1), make_layout({4, 8}), thread()).layout()) ==
                "(4,1):(?{div=16},0)");
          CHECK(to_string(x.tile({4, 8}, {1, 1}).transpose().layout()) == "(8,4):(1,?{div=4})");
          CHECK(to_string(recast(tile(_, _, 0), u8).layout()) == "(16,32):(?{div=16},1)");

          const Layout ring = tile_to_shape(swizzle_atom(128, f16), {16, 64, 2});
          const Tensor stages = shared(ring, f16);
          CHECK(stages.layout() == ring);
          CHECK(stages(_, _, 1).layout() == ring(_, _, 1));
          CHECK(rank(flatten(stages)) == 6);
          CHECK(to_string(make_identity_tensor(x.shape()).layout()) == "(?,?{div=4}):(1@0,1@1)");
          CHECK(to_string(stages(_, _, 1)) ==
                "shared f16[16,64] o Sw<3,3,3> o 1024 o ((8,2),(64,1)):((64,512),(1,0))");
          CHECK(to_string(shared({4, 8}, f32)) == "shared f32[4,8] o (4,8):(1@0,1@1)");
          CHECK(to_string(composition(shared(make_layout({6, 4}), f32), 8).layout()) == "8:1");
          CHECK(to_string(make_identity_tensor({4, {2, 3}}).layout()) ==
                "(4,(2,3)):(1@0,(1@1,2@1))");
          CHECK(to_string(make_tensor_like(tile(_, _, 0))) == "register f32[16,8] o (16,8):(8,1)");
          CHECK(to_string(arrange(zeros({32}, f32), {{32}, Layout({32, 1}, {1, 0})})) ==
                "f32[32] o (32,1):(1,0)");
        });
      }).empty());
}

TEST_CASE("to_string shows the layouts that the compiler gives tiles") {
  std::vector<std::string> shown;
  const Kernel kernel = jit([&](Tensor a, Tensor b, Tensor bias) {
    const Tensor c = output({128, 64}, f32);
    launch({.warps = 8}, [&] {
      Var acc = zeros({128, 64}, f32);
      std::string carried;
      for (const Value& k : range(a.dim(1) / 64)) {
        carried = to_string(acc);
        acc = mma(a.tile({128, 64}, {0, k}), b.tile({64, 64}, {k, 0}), acc);
      }
      // Only its later use shows that this is held as the accumulator is.
      const Value term = load(bias.tile({128, 64}, {0, 0}));
      shown = {carried, to_string(term), to_string(load(bias.tile({4, 256}, {0, 0}))),
               to_string(arange(100))};
      store(c, acc + term);
    });
  });
  Device& device = simulator_for("sm_90a");
  const Array a(device, f16, {128, 128}), b(device, f16, {128, 64}), bias(device, f32, {128, 64});
  kernel.variant("sm_90a", call_with(a, b, bias));
  REQUIRE(shown.size() == 4);
  INFO(fmt::format("{}", fmt::join(shown, "\n")));
  CHECK(shown[0] == shown[1]);
  // The PTX ISA's figure for wgmma's accumulator, in each of two warpgroups.
  const auto layout_in = [](const std::string& text) {
    return parse_layout(text.substr(text.find(" o ") + 3));
  };
  const Layout held = layout_in(shown[0]);
  for (const int64_t thread : {0, 5, 37, 200}) {
    const int64_t row = thread / 32 * 16 + thread % 32 / 4, column = thread % 4 * 2;
    CHECK(held({thread, 0}) == row + 128 * column);
    CHECK(held({thread, 1}) == row + 128 * (column + 1));
    CHECK(held({thread, 31}) == row + 8 + 128 * (column + 57));
  }
  CHECK(shown[2] == "f32[4,256] o ((32,4,2),4):((16,1,512),4)");
  CHECK(layout_in(shown[3]).mode(0).size() == 256);
}

TEST_CASE("a divisibility that only the call can settle is checked at each call") {
  const Kernel kernel = kernel_of(1, [](const Tensors& t) {
    const Layout runs = composition(t[0].transpose().layout().map([](const Layout::Leaf& leaf) {
      return Layout(leaf.extent, leaf.stride + 1);
    }),
                                    6);
    launch({}, [&] { store(t[0][0][0], cast(runs(5), f32)); });
  });
  Device& device = simulator_for("sm_90a");
  const Array fits = upload(device, counting(f32, {5, 3}));
  launch_on(device, kernel, {fits});
  CHECK(download(fits).values[0] == 2 * 2 + 4);
  CHECK_THROWS_WITH(launch_on(device, kernel, {upload(device, counting(f32, {5, 5}))}),
                    ContainsSubstring("composition((?,?):(2,?), 6:1): 6 elements do not split"));
}

TEST_CASE("one tile of elements cuts a whole matrix, down its columns") {
  const auto body = [](const Tensors& t) {
    const Tensor fours = zipped_divide(t[0], 4);
    store(local_tile(t[1], {4}, {thread()}), load(fours(_, thread())));
  };
  check_block({counting(i32, {8, 2}), counting(i32, {12})}, body,
              {1, 3, 5, 7, 9, 11, 13, 15, 2, 4, 6, 8}, {.warps = 1});
  CHECK_THAT(
      refusal(6, 2, [](const Tensor& x) { launch({}, [&] { load(zipped_divide(x, 4)(0, 2)); }); }),
      ContainsSubstring("do not divide each other"));
}

TEST_CASE("make_tensor lays out another tensor's memory anew, within it") {
  check_block({counting(i32, {12}), counting(i32, {3, 4})},
              [](const Tensors& t) {
                const Tensor matrix = make_tensor(t[0].data() + 2, {2, 3}, {1, 4});
                store(t[1].tile({3, 4}, {0, 0}), load(matrix.tile({3, 4}, {0, 0})));
              },
              {3, 7, 11, 0, 4, 8, 12, 0, 0, 0, 0, 0});
  CHECK_THAT(refusal(3, 4, [](const Tensor& x) { make_tensor(x.data() + 1, {4, 3}); }),
             ContainsSubstring("(4,3):(1,4) reaches past the memory"));
}

TEST_CASE("a swizzled shared tensor holds each element where its layout says") {
  const Layout plain({{4, 2}, 32}, {{32, 128}, 1});
  for (const Swizzle& swizzle :
       {Swizzle(), Swizzle(3, 2, 3), Swizzle(3, 0, 5), Swizzle(2, 1, -3)}) {
    const Layout layout = composition(swizzle, plain);
    INFO(layout);
    Numbers expected(512);
    for (int i = 0; i < 256; ++i) {
      expected[layout(i / 32, i % 32).value()] = i + 1;
      const int transposed = i % 8 * 32 + i / 8;
      expected[256 + i] = transposed + 1;
    }
    const auto body = [&](const Tensors& t) {
      const Tensor square = shared(layout, i32);
      store(square, load(t[0].tile({8, 32}, {0, 0})));
      sync_threads();
      for (const Value i : range(thread(), 256, 32))
        store(t[1][i],
              inline_ptx("ld.shared.b32 $0, [$1];", {i32}, {address_of(square) + 4 * i})[0]);
      const Tensor turned = make_tensor(square.data(), select<1, 0>(layout));
      store(make_tensor(t[1].data() + 256, {32, 8}, {8, 1}), load(turned));
    };
    check_block({counting(i32, {8, 32}), counting(i32, {512})}, body, expected, {.warps = 1});
  }
}

TEST_CASE("recast takes the same bytes as other elements, in each memory") {
  const auto body = [](const Tensors& t) {
    const Tensor pairs = recast(t[0], u16), staged = shared(make_layout({4, 32}), u8);
    const Tensor own = make_tensor(u16, make_shape(2));
    copy(local_tile(pairs, {1, 2}, {thread(), 0}), own);
    store(recast(own, u8)(3), 1);
    copy(recast(own, u32), recast(staged, u32)(_, thread()));
    store(t[1][thread()],
          load(staged(1, thread())) + cast(load(recast(staged, u16)(1, thread())), i32));
  };
  // Row r has 4r + 1 to 4r + 4, and there is no row 2.
  check_block({counting(u8, {2, 4}), counting(i32, {3})}, body, {2 + 259, 6 + 263, 256},
              {.warps = 1});
  CHECK_THAT(refusal(4, 3, [](const Tensor& x) { recast(x, f64); }),
             ContainsSubstring("is not whole, aligned"));
}

TEST_CASE("an identity tensor, cut like another, tells where each element is") {
  const auto body = [](const Tensors& t) {
    const Tensor where_am_i = local_partition(
        local_tile(make_identity_tensor({5, 40}), {2, 32}, {2, 1}), make_layout({1, 32}), thread());
    for (int i = 0; i < 2; ++i)
      store(t[0](thread(), i), (100 * get<0>(where_am_i(i)) + get<1>(where_am_i(i))) *
                                   where(elem_less(where_am_i(i), {5, 33}), 1, -1));
  };
  check_block({counting(i32, {2, 2})}, body, {432, -532, -433, -533}, {.warps = 1});
}

TEST_CASE("a divide that rounds up stops at the edge of shared memory too") {
  const auto body = [](const Tensors& t) {
    const Tensor small = shared(make_layout({3, 2}), i32), other = make_tensor(i32, {2, 2});
    store(small, 7);
    sync_threads();
    const Tensor last = local_tile(small, {2, 2}, {1, 0});
    copy(last, other);
    store(t[0].tile({2, 2}, {0, 0}), load(last) + 1);
    for (auto _ : when(thread() == 0)) copy(other, local_tile(t[0], {2, 2}, {1, 0}));
  };
  check_block({counting(i32, {4, 2})}, body, {8, 8, 1, 1, 7, 7, 0, 0}, {.warps = 1});
}

TEST_CASE("what CuTe would get wrong in silence is refused at its line, with the layouts") {
  // clang-format off
  check_mistake("composition((6,2):(1,7), (3,2):(2,3))", 1, [](const Tensor&) {
    composition(Layout({6, 2}, {1, 7}), Layout({3, 2}, {2, 3})); });
  check_mistake("composition((6,2):(1,7), (3,2):(2,3))", 1, [](const Tensor&) {
    composition(shared(Layout({6, 2}, {1, 7}), f32), Layout({3, 2}, {2, 3})); });
  check_mistake("covers (4,32), which does not divide the shape (6,32)", 1, [](const Tensor& x) {
    local_partition(x.tile({6, 32}, {0, 0}), make_layout({4, 32}), thread()); });
  check_mistake("among 256 threads, and the role has 128", 1, [](const Tensor& x) {
    local_partition(x.tile({8, 32}, {0, 0}), make_layout({8, 32}), thread()); });
  check_mistake("registers cannot be indexed by a run-time value", 1, [](const Tensor&) {
    load(make_tensor(f32, make_shape(4))(thread())); });
  check_mistake("reaches past the 16 elements", 1, [](const Tensor&) {
    make_tensor(shared({16}, f32).data(), {3, 6}); });
  check_mistake("coordinate 4 is past its mode", 1, [](const Tensor&) {
    make_tensor(f32, {4, 2})(4, 0); });
  check_mistake("does not match shape", 1, [](const Tensor& x) {
    x(1, 2, _); });
  check_mistake("known only at run time", 1, [](const Tensor& x) {
    [[maybe_unused]] const int rows = size<0>(local_tile(x, {4, 4}, {_, _})(0, 0, _, 0)); });
  // clang-format on
}

}  // namespace
}  // namespace kiln::test
