#include <algorithm>

#include "runtime/plan.h"
#include "tests/dsl/support.h"

namespace kiln::test {

namespace {

/// 0, 1, 2, ... in row-major order.
HostTile counting(DType type, const Shape& shape) {
  int64_t next = 0;
  return HostTile::make(type, shape, [&](const Index&) { return next++; });
}

HostTile filled(DType type, const Shape& shape, Number value) {
  return {type, shape, Numbers(count_of(shape), value)};
}

/// What `read` gives from x = [[0 1 2 3] [4 5 6 7] [8 9 10 11]].
void check_read(const std::function<Value(const Tensor&)>& read, const Numbers& expected,
                Location where = Location::current()) {
  INFO("line " << where.line());
  const auto body = [&](const Tensors& t) {
    store(t[1].tile({std::ssize(expected)}, {0}), cast(reshape(read(t[0]), {-1}), i32));
  };
  check_block({counting(i32, {3, 4}), filled(i32, {std::ssize(expected)}, 99)}, body, expected);
}

}  // namespace

TEST_CASE("views show the right elements, and keep their edges") {
  using X = const Tensor&;
  check_read([](X x) { return load(x.tile({2, 3}, {1, 1}), {.padding = -1}); },
             {11, -1, -1, -1, -1, -1});
  check_read([](X x) { return load(x.window({2, 2}, {-1, -1}), {.padding = 7}); }, {7, 7, 7, 0});
  check_read([](X x) { return load(x.slice(1, 1, 2).tile({4}, {2, 0})); }, {9, 10, 0, 0});
  check_read(
      [](X x) { return load(x[1].slice(0, load(x[0][1]), load(x[0][2])).window({4}, {-1})); },
      {0, 5, 6, 0});
  check_read([](X x) { return load(x.select(1, 2).tile({4}, {0})); }, {2, 6, 10, 0});
  check_read([](X x) { return load(x.transpose().flatten().window({4}, {9})); }, {3, 7, 11, 0});
  check_read(
      [](X x) { return load(x.unflatten(1, {2, 2}).permute({2, 0, 1}).tile({2}, {1, 2, 0})); },
      {9, 11});
  check_read(
      [](X x) { return load(x[1].expand_dims(1).broadcast_to({4, 5}).tile({2, 2}, {1, 0})); },
      {6, 6, 7, 7});
  check_read([](X x) { return load(x.tile({1, 2}, {0, 1}).take(0, 3 - arange(3))); },
             {0, 0, 10, 11, 6, 7});
  check_read([](X x) { return load(x.tile({1, 1}, {0, 0}).take(0, {arange(4), 2 - arange(4)})); },
             {2, 5, 8, 0});
  check_read([](X x) { return load(x.view(f32)[0][1]) == 0x1p-149; }, {1});
  check_read([](X x) { return valid(x.window({2, 2}, {2, -1})); }, {0, 1, 0, 0});
  check_read([](X x) { return coords(x.tile({2, 3}, {0, 1}), 1); }, {3, 4, 5});
  check_read([](X x) { return x[1].slice(0, 3, 1).misalignment() + 10 * x.stride(0); }, {43});
  check_read([](X x) { return load(x.window({4}, {0, assume_multiple(load(x[0][0]), 4)})); },
             {0, 1, 2, 3});
  check_read([](X x) { return load(tensor_at(address_of(x) + 4, i32, {3}, {5}).tile({4}, {0})); },
             {1, 6, 11, 0});
}

TEST_CASE("gather checks its bounds, with masks and paddings") {
  using X = const Tensor&;
  check_read([](X x) { return gather(x, {arange(4), arange(4) - 1}, {.padding = -1}); },
             {-1, 4, 9, -1});
  check_read([](X x) { return gather(x, {1, cast(arange(2), i64) << 32}, {.padding = -1}); },
             {4, -1});
  check_read(
      [](X x) {
        return gather(x, {2, arange(3)}, {.padding = -arange(3), .mask = arange(3) != 1});
      },
      {8, -1, 10});
  check_read([](X x) { return gather(x, {0, arange(2) + 4}, {.check_bounds = false}); }, {4, 5});
}

TEST_CASE("scatter and store drop what is masked or past an edge") {
  const auto body = [](const Tensors& t) {
    scatter(t[0], {arange(4) - 1, 1}, arange(4) + 10);
    store(t[0].window({2, 4}, {1, 2}), 7, {.mask = iota({2, 4}, 1) != 0});
    store(t[0].tile({1, 1}, {0, 0}).take(0, arange(2) * 2), 5);
  };
  check_block({filled(i32, {2, 4}, 0)}, body, {5, 11, 0, 0, 0, 12, 0, 7});
}

TEST_CASE("every padding holds on every path of a load") {
  for (const Number padding : {0.0L, -0.0L, 5.0L, -inf, nan}) {
    const auto body = [&](const Tensors& t) {
      const Value fill = static_cast<double>(padding);
      const Tensor tile = t[0].tile({256}, {0});
      const Values loads = {
          load(tile, {.padding = fill}),
          load(tile, {.padding = fill, .cache = Cache::streaming, .allow_tma = false}),
          load(tile, {.padding = fill, .cache = Cache::keep}),
          load(tile, {.padding = fill, .order = Order::relaxed}),
          load(t[1].window({256}, {1}), {.padding = fill, .cache = Cache::bypass_l1}),
          load(t[1].tile({256}, {0}), {.padding = fill, .mask = arange(256) < 16}),
          gather(t[0], {arange(256)}, {.padding = fill})};
      for (int i = 0; i < 7; ++i) store(t[2].tile({256}, {i, 0}), loads[i]);
    };
    const HostTile expected =
        HostTile::make(bf16, {7, 256}, [&](const Index& i) { return i[1] < 16 ? 1 : padding; });
    check_block({filled(bf16, {16}, 1), filled(bf16, {17}, 1), filled(bf16, {7, 256}, 9)}, body,
                expected.values, {.warps = 1});
  }
  const auto total = [](const Tensors& t) { store(t[1][0], sum(load(t[0].tile({256}, {0})))); };
  check_block({filled(f32, {16}, 1), filled(f32, {1}, 0)}, total, {16});
}

TEST_CASE("rows of an odd stride are stored whole, also by loaded row numbers") {
  const HostTile x = counting(f32, {4, 1185});
  for (const bool indexed : {false, true}) {
    const auto body = [&](const Tensors& t) {
      const Value rows = load(t[1].tile({4}, {0}));
      const auto part = [&](const Tensor& tensor) {
        const Tensor tile = tensor.tile({4, 512}, {0, block()});
        return indexed ? tile.take(0, rows) : tile;
      };
      store(part(t[2]), load(part(t[0])));
    };
    check_block({x, list(i32, {2, 0, 3, 1}), filled(f32, x.shape, -1)}, body, x.values,
                {.grid = 3});
  }
}

TEST_CASE("indexed accesses may alias, and have extents of 1") {
  for (const bool product : {false, true}) {
    const auto body = [&](const Tensors& t) {
      const Value row = load(t[0].tile({1}, {0}));
      const Value ones = load(t[1].tile({1, 32}, {0, 0}).take(0, row));
      const Value total = product ? max(mma(full({1, 1}, 32, f32), ones), 1) : sum(ones, 1);
      scatter(t[1], {row, 0}, total);
    };
    Numbers expected(64, 1);
    expected[32] = 32;
    check_block({list(i32, {1}), filled(f32, {2, 32}, 1)}, body, expected);
  }
}

TEST_CASE("a load stays after a store that it may alias, in a loop with stages") {
  const HostTile v = random_tile(f16, {5, 64, 64}, -2, 2);
  const auto body = [](const Tensors& t) {
    const Tensor cell = t[1].tile({64, 64}, {0, 0});
    const Value unit = cast(iota({64, 64}, 0) == iota({64, 64}, 1), f16);
    for (Value k : range(t[0].dim(0))) {
      const Value stored = load(t[0].tile({64, 64}, {k, 0, 0}));
      store(cell, stored);
      store(t[2].tile({64, 64}, {k, 0, 0}), abs(mma(load(cell), unit) - stored));
    }
  };
  check_block({v, filled(f16, {64, 64}, 9), filled(f32, v.shape, 1)}, body,
              Numbers(v.values.size(), 0), {.stages = 2});
}

TEST_CASE("a pipelined loop makes any number of iterations") {
  for (const int stages : {1, 3}) {
    const Kernel kernel = kernel_of(3, [&](const Tensors& t) {
      launch({.stages = stages}, [&] {
        Var total = zeros({64, 64}, f32);
        for (Value k : range(t[2].dim(0) - 64))
          total = mma(load(t[0].tile({64, 64}, {0, k})), load(t[1].tile({64, 64}, {k, 0})), total);
        store(t[2].tile({64, 64}, {0, 0}), total);
      });
    });
    const HostTile a = HostTile::make(bf16, {64, 320}, [](auto& i) { return 1 + i[1] / 64; });
    for (Device* device : devices()) {
      for (int64_t iterations = 0; iterations <= 5; ++iterations) {
        const Array c = upload(*device, filled(f32, {64 + iterations, 64}, -1));
        launch_on(*device, kernel,
                  {upload(*device, a), upload(*device, filled(bf16, {320, 64}, 1)), c});
        CHECK(std::ranges::count(c.floats(), 32 * iterations * (iterations + 1)) == 64 * 64);
      }
    }
  }
}

TEST_CASE("atomics give the old values, and every block's update lands") {
  for (const DType type : {i32, u32, i64, u64}) {
    const auto body = [&](const Tensors& t) {
      const auto cells = [&](int row) { return t[0].tile({3}, {row, 0}); };
      const Value x = cast(arange(3) * 4 + 1, type);
      const Values old = {atomic_add(cells(0), x),      atomic_max(cells(1), x),
                          atomic_min(cells(2), x),      atomic_and(cells(3), x),
                          atomic_or(cells(4), x),       atomic_xor(cells(5), x),
                          atomic_exchange(cells(6), x), atomic_cas(cells(7), x + 1, x)};
      store(t[0].tile({2}, {8, 0}), slice(sum(stack(old, 0), 0), 0, 1, 2));
    };
    check_block({filled(type, {9, 2}, 6)}, body,
                {7, 11, 6, 6, 1, 5, 0, 4, 7, 7, 7, 3, 1, 5, 6, 5, 48, 0});
  }
  for (const DType type : {f16, bf16, f32, f64, i32}) {
    const auto body = [](const Tensors& t) {
      atomic_add(elements(t[0], {arange(40) % 4 - 1}), 1,
                 {.mask = arange(40) < 38, .order = Order::relaxed});
    };
    check_block({filled(type, {3}, 0)}, body, {60, 54, 54}, {.grid = 6});
  }
}

TEST_CASE("a thread adds neighbouring floats at once, up to the edge") {
  for (const DType type : {f16, bf16, f32}) {
    for (const int64_t length : {1008, 1003}) {
      const auto body = [](const Tensors& t) {
        const Value terms = cast(arange(1024) % 7, t[0].dtype());
        atomic_add(t[0].tile({1024}, {0}),
                   arrange(terms, TiledCopy{Layout(128, 1), Layout(8, 1)}.over({1024})),
                   {.order = Order::relaxed});
      };
      Numbers expected;
      for (int64_t i = 0; i < length; ++i) expected.push_back(1 + 3 * (i % 7));
      check_block({filled(type, {length}, 1)}, body, expected, {.grid = 3, .warps = 4});
    }
  }
}

TEST_CASE("atomic max and min order floats by their sign bits") {
  for (const DType type : {f32, f64}) {
    const HostTile offers = list(type, {-0.0, 0, -7, 2, nan}),
                   cells = list(type, {-5, -0.0, -5, -5, 1});
    const auto with_update = [](auto update) {
      return [=](const Tensors& t) { update(t[1].tile({5}, {0}), load(t[0].tile({5}, {0})), {}); };
    };
    check_block({offers, cells}, with_update(atomic_max), {-0.0, 0, -5, 2, nan});
    check_block({offers, cells}, with_update(atomic_min), {-5, -0.0, -7, -5, nan});
  }
}

TEST_CASE("release and acquire hand a tile from one block to another") {
  for (const Scope scope : {Scope::device, Scope::system}) {
    const auto body = [&](const Tensors& t) {
      const Tensor tile = t[1].tile({100}, {0});
      const Value turn = atomic_add(t[0][0], 1, {.order = Order::relaxed});
      for (auto _ : loop())
        leave_if(load(t[0][1], {.order = Order::acquire, .scope = scope}) == turn);
      store(tile, flip(load(tile), 0) * 2 + turn);
      store(t[0][1], turn + 1, {.order = Order::release, .scope = scope});
    };
    check_block({filled(i32, {2}, 0), filled(i32, {100}, 1)}, body, Numbers(100, 12), {.grid = 3});
  }
}

TEST_CASE("the compiler orders a block's accesses to shared memory, and hints change nothing") {
  const auto body = [](const Tensors& t) {
    const Tensor table = shared({32, 32}, i32), tile = t[0].tile({32, 32}, {0, 0});
    prefetch(t[0].window({4, 64}, {30, -3}));
    store(table, load(tile));
    for (auto _ : range(3)) store(table, load(table.transpose()) + 1);
    store(tile, load(table));
  };
  const HostTile turned =
      HostTile::make(i32, {32, 32}, [](auto& i) { return 32 * i[1] + i[0] + 3; });
  check_block({counting(i32, {32, 32})}, body, turned.values, {.occupancy = 4});
}

TEST_CASE("shared memory takes a layout that is nearly that of a transposed matrix") {
  // Lanes step by two rows, as in stmatrix, but the row between is another warp's.
  const ThreadValueLayout layout{{8, 32}, Layout({{4, 32, 2}, 1}, {{2, 8, 1}, 0})};
  const auto body = [&](const Tensors& t) {
    const Tensor table = shared(Layout({8, 32}, {32, 1}), 0, i16),
                 tile = t[0].tile({8, 32}, {0, 0});
    store(table, arrange(load(tile), layout));
    store(t[1].tile({8, 32}, {0, 0}), load(table));
  };
  const HostTile x = counting(i16, {8, 32});
  check_block({x, filled(i16, x.shape, -1)}, body, x.values, {.warps = 8});
}

TEST_CASE("an element past 2^31 is reached") {
  Device& device = *devices().back();
  const Kernel kernel = kernel_of(1, [](const Tensors& t) {
    launch({}, [&] { store(t[0].tile({8}, {t[0].dim(0) - 1, 0}), cast(arange(8) + 1, bf16)); });
  });
  const Array x(device, bf16, {65537, 32768});  // Only the pages that are touched take memory.
  launch_on(device, kernel, {x});
  CHECK(x.strided({2}, {7}, int64_t{1} << 31).floats() == std::vector<float>{1, 8});
}

}  // namespace kiln::test
