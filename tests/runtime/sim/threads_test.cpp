// The thread level of the language.
#include "dsl/tile_queue.h"
#include "runtime/plan.h"
#include "tests/runtime/sim/support.h"

namespace kiln::test {
namespace {

/// Checks what each thread of the launch gives, on each device. `x` counts from 0.
void check_threads(const LaunchOptions& options, int threads,
                   const std::function<Value(Tensor x)>& body,
                   const std::function<int64_t(int)>& expected) {
  const Kernel kernel = jit([&](Tensor x) {
    const Tensor y = output({threads}, i64);
    launch(options, [&] { store(y[block() * 32 * options.warps + thread()], cast(body(x), i64)); });
  });
  for (Device* device : devices())
    CHECK(run(kernel, *device, counting(*device, i32, {1024}))[0].integers() ==
          table(threads, expected));
}

void check_block(const std::function<Value(Tensor x)>& body,
                 const std::function<int64_t(int)>& expected) {
  check_threads({.warps = 2}, 64, body, expected);
}

std::string refusal(const std::function<void()>& body) {
  return error_of(Error::Kind::bad_input, [&] {
    const Kernel kernel = jit([&] {
      output({1}, i32);
      launch({.warps = 1}, body);
    });
    run(kernel, simulator());
  });
}

TEST_CASE("a thread knows its lane, its warp and its block's rank") {
  check_threads(
      {.grid = 4, .warps = 3, .cluster = 2}, 384,
      [](Tensor) { return lane() + 100 * warp() + 1000 * cluster_rank(); },
      [](int i) { return i % 32 + 100 * (i / 32 % 3) + 1000 * (i / 96 % 2); });
}

TEST_CASE("each copy of a role counts its threads from 0") {
  const Kernel kernel = jit([] {
    const Tensor y = output({2, 64}, i32);
    launch({}, [&] {
      role({.warps = 1}, [] {});
      role({.warps = 2, .copies = 2},
           [&] { store(y[role_copy()][thread()], thread() + 100 * warp()); });
    });
  });
  for (Device* device : devices())
    CHECK(run(kernel, *device)[0].integers() ==
          table(128, [](int i) { return i % 64 + 100 * (i / 32 % 2); }));
}

TEST_CASE("shuffles move values of every width, and a lane with no source keeps its own") {
  check_block([](Tensor) { return shuffle(cast(thread(), i64) << 33 | 1, 31 - lane()); },
              [](int t) { return int64_t{t ^ 31} << 33 | 1; });
  check_block([](Tensor) { return shuffle_xor(cast(-thread(), f16), 5); },
              [](int t) { return -(t ^ 5); });
  check_block([](Tensor) { return shuffle_up(cast(-thread(), i8), 3); },
              [](int t) { return t % 32 < 3 ? -t : 3 - t; });
  check_block([](Tensor) { return shuffle_down(thread() % 3 == 0, 1); },
              [](int t) { return (t % 32 == 31 ? t : t + 1) % 3 == 0; });
}

TEST_CASE("votes and elect cover one warp") {
  check_block([](Tensor) { return vote_any(thread() == 40); }, [](int t) { return t >= 32; });
  check_block([](Tensor) { return vote_all(thread() != 40); }, [](int t) { return t < 32; });
  check_block([](Tensor) { return ballot(thread() % 32 > 28 - warp()); },
              [](int t) { return t < 32 ? 0xE0000000 : 0xF0000000; });
  check_block(
      [](Tensor) {
        const Value chosen = ballot(elect());
        return chosen != 0 && (chosen & (chosen - 1)) == 0;
      },
      [](int) { return 1; });
}

TEST_CASE("a named barrier hands shared memory from one warp to another") {
  check_block(
      [](Tensor x) {
        const Tensor slots = shared({32}, i32);
        Var got = 0;
        for (auto _ : when(warp() == 0)) {
          store(slots[lane()], load(x[100 + lane()]));
          barrier_arrive(3, 64);
        }
        for (auto _ : otherwise()) {
          barrier_sync(3, 64);
          got = load(slots[31 - lane()]);
        }
        return Value(got);
      },
      [](int t) { return t < 32 ? 0 : 163 - t; });
}

TEST_CASE("ldmatrix and stmatrix deal rows out to lanes, plain or transposed") {
  for (const bool transposed : {false, true})
    check_block(
        [&](Tensor) {
          const Tensor from = shared({64, 8}, u16), to = shared({64, 8}, u16);
          for (int column = 0; column < 8; ++column)
            store(from[thread()][column], cast(8 * thread() + column, u16));
          sync_warp();
          const Values registers = ldmatrix(from[thread()][0], 4, transposed);
          stmatrix(to[thread()][0], registers);
          sync_warp();
          return 1000 * cast(registers[1] >> 16, i32) + cast(load(to[thread()][2]), i32);
        },
        [&](int t) {
          const int row = t % 32 / 4, column = t % 4 * 2 + 1, matrix = t / 32 * 256 + 64;
          return transposed ? 1000 * (matrix + 8 * column + row) + t / 8 * 64 + 16 + t % 8
                            : 1000 * (matrix + 8 * row + column) + 8 * t + 2;
        });
}

TEST_CASE("a release and an acquire order blocks") {
  const Kernel kernel = jit([](Tensor x, bool ordered) {
    const Tensor sums = output({40}, i32), flags = workspace({41}, i32, {.zeroed = true});
    launch({.grid = 40, .warps = 1}, [&] {
      for (auto _ : when(thread() == 0)) {
        const Value turn = atomic_add(flags[40], 1, {.order = Order::relaxed});
        Var before = 0;
        for (auto _ : when(turn > 0)) {
          for (auto _ : loop())
            leave_if(load(flags[turn - 1], {.order = ordered ? Order::acquire : Order::relaxed}) !=
                     0);
          before = load(sums[turn - 1]);
        }
        store(sums[turn], before + load(x[turn]));
        store(flags[turn], 1, {.order = Order::release});
      }
    });
  });
  for (Device* device : devices())
    CHECK(run(kernel, *device, counting(*device, i32, {40}), true)[0].integers() ==
          table(40, [](int i) { return i * (i + 1) / 2; }));
  CHECK_THAT(error_of(Error::Kind::finding,
                      [&] { run(kernel, simulator(), counting(simulator(), i32, {40}), false); }),
             StartsWith("race"));
}

TEST_CASE("a consumer may wait ahead for some of its stages") {
  const Kernel kernel = jit([](Tensor x, bool allowed) {
    const Tensor y = output({64}, i32);
    launch({.grid = 1}, [&] {
      const Pipeline rows = pipeline(2, {shared({64}, i32)}, {.waits_ahead = allowed});
      role({.warps = 1}, [&] {
        for (Value i : range(8)) copy(x.tile({64}, {i}), rows.produce()[0]);
      });
      role({.warps = 1}, [&] {
        Var total = zeros({64}, i32);
        for (Value i : range(7)) {
          const Stage row = rows.consume();
          total += load(row[0]);
          row.release();
          for (auto _ : when(i % 3 == 0)) rows.wait_ahead();
        }
        store(y.tile({64}, {0}), total);
      });
    });
  });
  for (Device* device : devices())
    CHECK(run(kernel, *device, counting(*device, i32, {512}), true)[0].integers() ==
          table(64, [](int i) { return 7 * i + 21 * 64; }));
  const Array x = counting(simulator(), i32, {512});
  CHECK_THAT(error_of(Error::Kind::bad_input, [&] { run(kernel, simulator(), x, false); }),
             ContainsSubstring("threads_test.cpp:") && ContainsSubstring("`waits_ahead`"));
}

TEST_CASE("a queue gives out each tile once, and tells each block that it is done") {
  const Kernel kernel = jit([](Tensor like, bool uneven) {
    const Tensor visits = output(like.shape(), i32), ends = output({1}, i32);
    launch({.grid = like.dim(0)}, [&] { store(visits.tile({16}, {block(), 0}), 0); });
    const TileQueue queue(like.dim(0), like.dim(1), uneven);
    launch({.grid = 1}, [&] { store(ends[0], cast(-3, i32)); });
    launch({.grid = 3, .warps = 2}, [&] {
      queue.for_each([&](const TileIndex& tile, const Value& done) {
        for (auto _ : when(done)) atomic_add(ends[0], 1);
        for (auto _ : otherwise()) atomic_add(visits[tile.row][tile.column], 1);
      });
    });
  });
  for (Device* device : devices()) {
    for (const auto& [rows, columns] : {std::pair(7, 2), {4, 11}, {1, 1}}) {
      for (const bool uneven : {false, true}) {
        const auto results = run(kernel, *device, counting(*device, i32, {rows, columns}), uneven);
        CHECK(results[0].integers() == std::vector<int64_t>(rows * columns, 1));
        CHECK(results[1].integers()[0] == 0);
      }
    }
  }
}

TEST_CASE("bulk copies from many blocks add up") {
  const Kernel kernel = jit([](Tensor x) {
    const Tensor y = output({8, 32}, f32);
    launch({}, [&] { store(y.tile({8, 32}, {0, 0}), 0.0); });
    launch({.grid = 5}, [&] {
      const Tensor part = shared({8, 32}, f32);
      store(part, load(x.tile({8, 32}, {block(), 0})));
      wait(copy(part, y.tile({8, 32}, {0, 0}), {.add = true}));
    });
  });
  for (Device* device : devices()) {
    const Array x = counting(*device, f32, {40, 32});
    CHECK_THAT(kernel.variant("sm_90a", call_with(x))->ptx,
               ContainsSubstring("cp.reduce.async.bulk"));
    CHECK(run(kernel, *device, x)[0].integers() == table(256, [](int i) { return 5 * i + 2560; }));
  }
}

TEST_CASE("inline PTX takes typed operands, and tiles if it is pure") {
  check_block(
      [](Tensor) {
        const Values results =
            inline_ptx("mul.wide.s32 $0, $2, -3; setp.gt.and.f32 $1, $3, 0f41200000, $4;",
                       {i64, boolean}, {thread(), cast(thread(), f32), thread() % 2 == 0});
        return results[0] + 1000 * cast(results[1], i64);
      },
      [](int t) { return -3 * t + 1000 * (t > 10 && t % 2 == 0); });
  check_block(
      [](Tensor x) {
        return sum(
            inline_ptx("popc.b32 $0, $1;", {i32}, {load(x.tile({256}, {0}))}, {.pure = true})[0]);
      },
      [](int) { return 256 * 4; });
}

TEST_CASE("mistakes at the thread level are errors at the author's line") {
  const std::pair<std::string, std::function<void()>> mistakes[] = {
      {"named barriers are 1 to 7", [] { barrier_sync(0, 32); }},
      {"whole warps", [] { barrier_arrive(1, 40); }},
      {"a shuffle moves a scalar", [] { shuffle(arange(8), 0); }},
      {"1, 2 or 4 matrices", [] { ldmatrix(shared({8, 8}, f16), 3); }},
      {"there is no $2", [] { inline_ptx("mov.b32 $0, $2;", {i32}, {thread()}); }},
      {"frobnicate", [] { inline_ptx("frobnicate.b32 $0;", {}, {thread()}); }},
  };
  for (const auto& [cause, mistake] : mistakes)
    CHECK_THAT(refusal(mistake),
               ContainsSubstring(cause) && ContainsSubstring("threads_test.cpp:"));
}

}  // namespace
}  // namespace kiln::test
