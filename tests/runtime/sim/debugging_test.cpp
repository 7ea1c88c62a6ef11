// Seeing inside a kernel: printing, checks, dumps, line information and counts.
#include <fmt/format.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <sstream>

#include "runtime/plan.h"
#include "tests/runtime/sim/support.h"

namespace kiln::test {
namespace {

std::multiset<std::string> printed_by(const std::function<void(Tensor x)>& body) {
  std::multiset<std::string> lines;
  const auto device =
      make_simulator({.print = [&](std::string_view text) { lines.emplace(text); }});
  const Kernel kernel = jit([&](Tensor x) { launch({.warps = 2}, [&] { body(x); }); });
  run(kernel, *device, counting(*device, f32, {2, 3}));
  return lines;
}

TEST_CASE("values and tensors describe themselves while tracing") {
  printed_by([](Tensor x) {
    CHECK(to_string(x).starts_with("global f32[?,?] o "));
    CHECK(to_string(shared({4, 8}, bf16)) == "shared bf16[4,8] o (4,8):(1@0,1@1)");
    CHECK(to_string(load(x.tile({2, 4}, {0, 0}))).starts_with("f32[2,4]"));
    CHECK(to_string(cast(3, i32) + 4) == "i32 7");
    CHECK(to_string(thread()) == "i32");
  });
}

TEST_CASE("a scalar prints once, or once in each thread that has its own") {
  using Lines = std::multiset<std::string>;
  CHECK(printed_by([](Tensor x) { print("100% of {} is %s {}", {x.dim(1), load(x[1][2]) / 2}); }) ==
        Lines{"100% of 3 is %s 2.5\n"});
  CHECK(printed_by([](Tensor) {
          for (auto _ : when(thread() % 40 == 1)) print("{}", {thread()});
        }) == Lines{"1\n", "41\n"});
}

TEST_CASE("a tile prints each element once, after its index") {
  const auto lines = printed_by([](Tensor x) { print("{}", {-load(x.tile({2, 3}, {0, 0})) - 1}); });
  CHECK(lines.size() == 6);
  CHECK(lines.contains("[1,2] -6\n"));
}

TEST_CASE("a check that fails gives its message and its line") {
  const int line = __LINE__ + 2;
  const auto below = [](int limit) {
    return [=](Tensor x) { check(load(x.tile({2, 3}, {0, 0})) < limit, "100% too large"); };
  };
  CHECK(printed_by(below(6)).empty());
  CHECK_THAT(error_of(Error::Kind::failure, [&] { printed_by(below(5)); }),
             ContainsSubstring("100% too large") &&
                 ContainsSubstring(fmt::format("debugging_test.cpp:{}", line)));
}

TEST_CASE("a check names the values of an element that fails") {
  const auto message = [](const std::function<void(Tensor)>& body) {
    return error_of(Error::Kind::failure, [&] { printed_by(body); });
  };
  CHECK_THAT(message([](Tensor x) {
               const Value tile = cast(load(x.tile({2, 3}, {0, 0})), i32);
               check(tile != 5, "x[{}][{}] is {}%s",
                     {iota({2, 3}, 0), iota({2, 3}, 1), -tile * 10});
             }),
             ContainsSubstring("failed: x[1][2] is -50%s\n"));
  CHECK_THAT(message([](Tensor) {
               check(arange(1000) != 777, "{}{} {} {}",
                     {0, arange(1000), lowest(i64), highest(i64)});
             }),
             ContainsSubstring("failed: 0777 -9223372036854775808 9223372036854775807\n"));
  CHECK_THROWS_WITH(printed_by([](Tensor) { check(false, "{} {}", {1}); }),
                    ContainsSubstring("2 places"));
  CHECK_THROWS_WITH(printed_by([](Tensor) { check(false, "{}", {0.5}); }),
                    ContainsSubstring("integers"));
}

TEST_CASE("printing in a kernel that uses wgmma draws a warning") {
  const Kernel kernel = jit([](Tensor a, bool prints) {
    const Tensor c = output({64, 64}, f32);
    launch({.warps = 4}, [&] {
      const Tensor tile = shared({64, 64}, f16);
      store(tile, load(a.tile({64, 64}, {0, 0})));
      if (prints) print("here");
      store(c.tile({64, 64}, {0, 0}), mma(tile, tile));
    });
  });
  const Array a = counting(simulator(), f16, {64, 64}, 4);
  CHECK(kernel.variant("sm_90a", call_with(a, false))->warnings.empty());
  const auto printing = kernel.variant("sm_90a", call_with(a, true));
  REQUIRE(!printing->warnings.empty());
  CHECK_THAT(printing->warnings[0],
             ContainsSubstring("print") && ContainsSubstring("debugging_test.cpp:"));
}

constexpr int load_line = __LINE__ + 5, store_line = load_line + 1;

void strided_copy(Tensor x) {
  const Tensor y = output({32}, f32);
  launch({.warps = 1}, [&] {
    const Value value = load(x[thread()][0]);
    store(y[thread()], value);
  });
}

TEST_CASE("KILN_DUMP gets the IR after each pass, the PTX and the cubin") {
  namespace fs = std::filesystem;
  const fs::path root = fs::temp_directory_path() / fmt::format("kiln-dump-{}", getpid());
  setenv("KILN_DUMP", root.c_str(), 1);
  run(jit(strided_copy), simulator(), counting(simulator(), f32, {32, 8}));
  unsetenv("KILN_DUMP");
  std::map<std::string, std::vector<std::string>> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root))
    if (entry.is_regular_file())
      files[entry.path().extension()].push_back(
          (std::stringstream() << std::ifstream(entry.path()).rdbuf()).str());
  fs::remove_all(root);
  CHECK(files[".mlir"].size() > 5);
  CHECK_THAT(files[".ptx"].at(0), ContainsSubstring(".entry"));
  // What ncu and cuda-gdb read.
  CHECK_THAT(files[".cubin"].at(0), StartsWith("\177ELF") && ContainsSubstring(".debug_line") &&
                                        ContainsSubstring("debugging_test.cpp"));
}

TEST_CASE("traffic is counted by the author's line") {
  std::vector<LineTraffic> lines;
  const auto device =
      make_simulator({.count = [&](std::string_view, std::span<const LineTraffic> counted) {
        lines.assign(counted.begin(), counted.end());
      }});
  run(jit(strided_copy), *device, counting(*device, f32, {32, 8}));
  REQUIRE(lines.size() == 2);
  CHECK(lines[0].file.ends_with("debugging_test.cpp"));
  CHECK(std::pair(lines[0].line, lines[0].traffic.sectors) ==
        std::pair<uint32_t, uint64_t>(load_line, 32));
  CHECK(std::pair(lines[1].line, lines[1].traffic.sectors) ==
        std::pair<uint32_t, uint64_t>(store_line, 4));
}

TEST_CASE("a transposition through shared memory has no bank conflicts") {
  const Kernel kernel = jit([](Tensor x) {
    const Tensor y = output({x.dim(1), x.dim(0)}, x.dtype());
    launch({.warps = 8},
           [&] { store(y.tile({64, 64}, {0, 0}), transpose(load(x.tile({64, 64}, {0, 0})))); });
  });
  for (const DType type : {u8, i16, i32}) {
    Traffic total;
    const auto device = make_simulator({.count = [&](auto, std::span<const LineTraffic> lines) {
      for (const LineTraffic& line : lines) total += line.traffic;
    }});
    const Array y = run(kernel, *device, counting(*device, type, {64, 64}, 251))[0];
    CHECK(y.integers() == table(4096, [](int i) { return (i % 64 * 64 + i / 64) % 251; }));
    INFO(size_of(type));
    CHECK(total.shared_requests > 0);
    CHECK(total.bank_conflicts == 0);
  }
}

}  // namespace
}  // namespace kiln::test
