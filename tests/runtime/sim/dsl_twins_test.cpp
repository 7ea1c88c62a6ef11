// Kernels in Kiln's own language, each right as written and then with a fault planted. A comment
// "finds: NAME" marks its line, or else the next, as one that the report has to name.
#include <fmt/format.h>

#include <catch2/generators/catch_generators_range.hpp>
#include <fstream>

#include "tests/runtime/sim/support.h"

namespace kiln::test {
namespace {

using Fault = std::string_view;

// Each kernel reads 64 rows of 64 small numbers, and writes as many.

void reverse_rows(Tensor x, Fault fault) {
  const Tensor y = output({64, 64}, f32);
  launch({.grid = 64, .warps = 2}, [&] {
    const Tensor row = shared({64}, f32, "row");
    const Value t = thread();
    store(row[t], load(x[block()][t]));  // finds: no_barrier
    if (fault != "no_barrier") sync_threads();
    const int last = fault == "off_the_end" ? 64 : 63;
    store(y[block()][t], load(row[last - t]));  // finds: no_barrier off_the_end
  });
}

void staged_rows(Tensor x, Fault fault) {
  const Tensor y = output({64, 64}, f32);
  launch({.grid = 8, .warps = 2}, [&] {
    const Tensor row = shared({64}, f32, "row");
    const Value t = thread();
    for (Value i : range(block(), 64, 8)) {
      for (auto _ : when(t < (fault == "half_fetched" ? 8 : 16))) {
        const Value from = 4 * t + (fault == "odd_source" ? 1 : 0);
        cp_async(x[i][from], row[4 * t], 16);  // finds: no_copy_wait odd_source row_reused
      }
      cp_async_commit();
      if (fault != "no_copy_wait") cp_async_wait(0);
      sync_threads();
      store(y[i][t], load(row[63 - t]));  // finds: no_copy_wait half_fetched row_reused
      if (fault != "row_reused") sync_threads();
    }
  });
}

void swap_rows_in_cluster(Tensor x, Fault fault) {
  const Tensor y = output({64, 64}, f32);
  launch({.grid = 64, .warps = 2, .cluster = 2}, [&] {
    const Tensor row = shared({64}, f32, "row");
    const Value t = thread();
    store(row[t], load(x[block() ^ 1][t]));  // finds: no_cluster_barrier
    if (fault != "no_cluster_barrier") sync_cluster();
    // finds: no_cluster_barrier
    store(y[block()][t], load(row.in_block(cluster_rank() ^ 1)[63 - t]));
  });
}

void hand_rows_on(Tensor x, Fault fault) {
  const Tensor y = output({64, 64}, f32), scratch = workspace({4, 64, 16}, f32);
  launch({.grid = 4, .warps = 2, .cooperative = true}, [&] {
    const Value t = thread();
    for (Value i : range(fault == "workspace_unwritten" ? 15 : 16)) {
      const Value value = load(x[16 * (block() ^ 1) + i][t]);
      store(scratch[block() ^ 1][t][i], value);  // finds: no_grid_barrier
    }
    if (fault != "no_grid_barrier") sync_grid();
    for (Value i : range(16)) {
      // finds: no_grid_barrier workspace_unwritten
      const Value value = load(scratch[block()][63 - t][i]);
      store(y[16 * block() + i][t], value);
    }
  });
}

void two_launches(Tensor x, Fault fault) {
  const Tensor y = output({64, 64}, f32), scratch = workspace({64, 64}, f32);
  launch({.grid = 64, .dependent = true}, [&] {
    if (fault != "reads_input_early") wait_for_previous_launch();
    start_next_launch();
    const Value row = load(x.tile({64}, {block(), 0}));  // finds: reads_input_early
    wait_for_previous_launch();
    store(scratch.tile({64}, {block(), 0}), flip(row, 0) + row);
  });
  launch({.grid = 64, .dependent = true}, [&] {
    const Value added = load(x.tile({64}, {block(), 0}));
    if (fault != "starts_early") wait_for_previous_launch();
    const Value row = load(scratch.tile({64}, {block(), 0}));  // finds: starts_early
    store(y.tile({64}, {block(), 0}), row - added);
  });
}

void ring_of_rows(Tensor x, Fault fault) {
  const Tensor y = output({64, 64}, f32);
  launch({}, [&] {
    const Tensor stages = shared({2, 8, 64}, f32, "stages");
    const Barriers full(2, fault == "one_arrival_short" ? 2 : 1, "full"), empty(2, 4, "empty");
    role({.warps = 1, .name = "producer"}, [&] {
      for (Value i : range(8)) {
        if (fault != "stage_not_freed") empty[i % 2].wait(i / 2 % 2 ^ 1);
        copy(x.tile({8, 64}, {i, 0}), stages[i % 2], full[i % 2]);  // finds: stage_not_freed
      }
    });
    role({.warps = 4, .name = "consumer"}, [&] {
      for (Value i : range(8)) {
        const int flipped = fault == "wrong_parity";
        full[i % 2].wait(i / 2 % 2 ^ flipped);   // finds: one_arrival_short
        const Value rows = load(stages[i % 2]);  // finds: wrong_parity
        empty[i % 2].arrive();
        store(y.tile({8, 64}, {i, 0}), flip(rows, 1));
      }
    });
  });
}

// Reverses each row by multiplying with a matrix that has ones on its other diagonal.
void pipelined_product(Tensor x, Fault fault) {
  const Tensor y = output({64, 64}, f32), halves = workspace({2, 64, 64}, f16);
  launch({}, [&] {
    store(halves[0].tile({64, 64}, {0, 0}), cast(load(x.tile({64, 64}, {0, 0})), f16));
    store(halves[1].tile({64, 64}, {0, 0}), cast(iota({64, 64}, 0) + iota({64, 64}, 1) == 63, f16));
  });
  launch({}, [&] {
    const Pipeline ab = pipeline(2, {shared({64, 16}, f16, "a"), shared({16, 64}, f16, "b")});
    role({.warps = 4, .name = "producer"}, [&] {
      for (Value k : range(4)) {
        const Stage s = ab.produce();                  // finds: never_released
        copy(halves[0].tile({64, 16}, {0, k}), s[0]);  // finds: released_early
        copy(halves[1].tile({16, 64}, {k, 0}), s[1]);
      }
    });
    role({.warps = 4, .name = "consumer"}, [&] {
      Var sum = zeros({64, 64}, f32);
      for (Value k : range(4)) {
        const Stage s = ab.consume();
        sum = mma_async(s[0], s[1], sum);  // finds: released_early
        if (fault == "released_early") s.release();
        if (fault == "never_released")
          for (auto _ : when(k > 2)) s.release();
        if (fault.empty()) s.release_after(sum);
      }
      store(y.tile({64, 64}, {0, 0}), wait(sum));
    });
  });
}

void bulk_store_rows(Tensor x, Fault fault) {
  const Tensor y = output({64, 64}, f32);
  launch({.grid = 8, .warps = 2}, [&] {
    const Tensor rows = shared({8, 64}, f32, "rows");
    const Value t = thread();
    for (Value i : range(8)) store(rows[i][63 - t], load(x[8 * block() + i][t]));
    fence_async_proxy();
    sync_threads();
    const Value pending = copy(rows, y.tile({8, 64}, {block(), 0}));  // finds: source_reused
    if (fault != "source_reused") wait(pending);
    sync_threads();
    store(rows[0][t], 0.0);  // finds: source_reused
    wait(pending);
  });
}

struct Twins {
  void (*kernel)(Tensor, Fault);
  std::vector<std::pair<Fault, std::string>> faults;  ///< Each with how its report begins.
};

const std::vector<Twins> all_twins = {
    {reverse_rows,
     {{"no_barrier", "race: nothing orders two accesses to row["},
      {"off_the_end", "out-of-bounds"}}},
    {staged_rows,
     {{"no_copy_wait", "race"},
      {"row_reused", "race"},
      {"odd_source", "misaligned"},
      {"half_fetched", "uninitialized: row["}}},
    {swap_rows_in_cluster, {{"no_cluster_barrier", "race"}}},
    {hand_rows_on, {{"no_grid_barrier", "race"}, {"workspace_unwritten", "uninitialized"}}},
    {two_launches, {{"starts_early", "race"}, {"reads_input_early", "race"}}},
    {ring_of_rows,
     {{"stage_not_freed", "race"}, {"wrong_parity", "race"}, {"one_arrival_short", "deadlock"}}},
    {pipelined_product,
     {{"released_early", "race: nothing orders two accesses to a["},
      {"never_released", "deadlock"}}},
    {bulk_store_rows, {{"source_reused", "race"}}},
};

std::vector<int> lines_marked(Fault fault) {
  std::ifstream source(SOURCE_DIR "/dsl_twins_test.cpp");
  std::vector<int> lines;
  int number = 1;
  for (std::string line; std::getline(source, line); ++number)
    if (const size_t mark = line.find("// finds:");
        mark != std::string::npos && line.find(fault, mark) != std::string::npos)
      lines.push_back(number + (line.find_first_not_of(' ') == mark));
  return lines;
}

TEST_CASE("each right twin reverses the rows") {
  const Twins twins = GENERATE(from_range(all_twins));
  for (Device* device : devices())
    CHECK(run(jit(twins.kernel, Fault()), *device, counting(*device, f32, {64, 64}, 2048))[0]
              .integers() == table(4096, [](int i) { return (i ^ 63) % 2048; }));
}

TEST_CASE("a tensor that the caller says is settled may be read before the first wait") {
  const Array x = counting(simulator(), f32, {64, 64}, 2048);
  TensorView settled = x;
  settled.settled = true;
  CHECK(run(jit(two_launches, Fault("reads_input_early")), simulator(), settled)[0].integers() ==
        table(4096, [](int i) { return (i ^ 63) % 2048; }));
}

TEST_CASE("a deadlock names each role, its barrier and what that is owed") {
  const Kernel kernel = jit(ring_of_rows, Fault("one_arrival_short"));
  const std::string report = error_of(Error::Kind::finding, [&] {
    run(kernel, simulator(), counting(simulator(), f32, {64, 64}));
  });
  CHECK_THAT(report,
             ContainsSubstring("role consumer, warps 1 to 4") &&
                 ContainsSubstring("full[0]: phase 0, 1 of 2 arrivals and 0 bytes still owed"));
}

TEST_CASE("each planted fault is found, with its kind and its lines") {
  for (const Twins& twins : all_twins)
    for (const auto& [fault, start] : twins.faults) {
      INFO(fault);
      const std::string report = error_of(Error::Kind::finding, [&] {
        run(jit(twins.kernel, fault), simulator(), counting(simulator(), f32, {64, 64}, 2048));
      });
      CHECK_THAT(report, StartsWith(start));
      REQUIRE(!lines_marked(fault).empty());
      for (const int line : lines_marked(fault))
        CHECK_THAT(report, ContainsSubstring(fmt::format("dsl_twins_test.cpp:{} ", line)));
    }
}

}  // namespace
}  // namespace kiln::test
