// Tensor memory, where the compiler chooses it and where the author does.
#include <catch2/generators/catch_generators.hpp>
#include <regex>
#include <set>

#include "runtime/plan.h"
#include "tests/runtime/sim/support.h"

namespace kiln::test {
namespace {

Device& blackwell() {
  static const auto device = make_simulator({.target = "sm_100a", .sms = 2});
  return *device;
}

int64_t a_at(int64_t i) { return i * 7 % 11 - 5; }
int64_t b_at(int64_t i) { return i * 5 % 13 - 6; }

/// Checks that a kernel gives `factor` times a b, by the given instruction.
void check_product(const Kernel& kernel, DType type, int m, int n, int k,
                   const std::string& instruction, int factor = 1) {
  const Array a(blackwell(), type, {m, k}, table(m * k, a_at)),
      b(blackwell(), type, {k, n}, table(k * n, b_at));
  const std::vector<int64_t> c = run(kernel, blackwell(), a, b)[0].integers();
  int wrong = 0;
  for (int i = 0; i < m * n; ++i) {
    int64_t sum = 0;
    for (int j = 0; j < k; ++j) sum += a_at(i / n * k + j) * b_at(j * n + i % n);
    wrong += c[i] != factor * sum;
  }
  CHECK(wrong == 0);
  CHECK(kernel.variant("sm_100a", call_with(a, b))->ptx.find(instruction) != std::string::npos);
}

void tiled_product(Tensor a, Tensor b, Shape tile, int warps, int stages) {
  const DType type = is_float(a.dtype()) ? f32 : i32;
  const Tensor c = output({a.dim(0), b.dim(1)}, type);
  launch({.grid = {cdiv(c.dim(0), tile[0]), cdiv(c.dim(1), tile[1])},
          .warps = warps,
          .stages = stages},
         [&] {
           Var sum = zeros(tile, type);
           for (Value k : range(cdiv(a.dim(1), 32)))
             sum = mma(a.tile({tile[0], 32}, {block(0), k}), b.tile({32, tile[1]}, {k, block(1)}),
                       sum);
           store(c.tile(tile, {block(0), block(1)}), sum);
         });
}

TEST_CASE("a tile-level product accumulates in tensor memory, whatever its tile and warps") {
  const auto [m, n, warps] = GENERATE(Catch::Generators::table<int, int, int>(
      {{64, 64, 4}, {64, 96, 8}, {128, 256, 8}, {192, 48, 12}, {256, 64, 4}, {128, 128, 16}}));
  INFO(m << "x" << n << " on " << warps << " warps");
  check_product(jit(tiled_product, Shape{m, n}, warps, 0), f16, 200, 136, 328, "tcgen05.mma");
}

TEST_CASE("each type has its kind of product, pipelined or not") {
  const Kernel piped = jit(tiled_product, Shape{128, 64}, 4, 0),
               plain = jit(tiled_product, Shape{128, 64}, 4, 1);
  check_product(plain, bf16, 130, 70, 90, "kind::f16");
  check_product(piped, bf16, 130, 72, 0, "kind::f16");
  check_product(piped, tf32, 130, 72, 96, "kind::tf32");
  check_product(piped, e4m3, 130, 80, 96, "kind::f8f6f4");
  check_product(plain, i8, 130, 80, 96, "kind::i8");
}

TEST_CASE("a computed operand goes to tensor memory, and an accumulator may be needed twice") {
  const int warps = GENERATE(4, 8, 16);
  const Kernel kernel = jit([&](Tensor a, Tensor b) {
    const Tensor c = output({128, 64}, f32);
    launch({.warps = warps}, [&] {
      const Tensor right = shared({64, 64}, f16);
      store(right, load(b.tile({64, 64}, {0, 0})));
      const Value left = -load(a.tile({128, 64}, {0, 0}));
      const Value once = mma_async(left, right, zeros({128, 64}, f32));
      const Value twice = mma_async(left, right, once);
      store(c.tile({128, 64}, {0, 0}), wait(once) + wait(twice));
    });
  });
  check_product(kernel, f16, 128, 64, 64, "tcgen05.st", -3);
}

// One thread runs the tensor cores, into two accumulators in turn, while four warps store.
void three_roles(Tensor a, Tensor b, bool waits_for_epilogue) {
  const Tensor c = output({a.dim(0), b.dim(1)}, f32);
  const Value columns = cdiv(c.dim(1), 128), steps = cdiv(a.dim(1), 64);
  launch({.grid = cdiv(c.dim(0), 128) * columns}, [&] {
    const Pipeline ab = pipeline(3, {shared({128, 64}, f16), shared({64, 128}, f16)});
    const TensorMemory both = tensor_memory({128, 256}, f32);
    const Barriers summed(2, 1), stored(2, 4);
    const BlockQueue tiles(6);
    Var turn = 0;
    role({.warps = 4, .name = "epilogue"}, [&] {
      tiles.for_each([&](const Value& tile) {
        summed[turn % 2].wait(turn / 2 % 2);
        const Value acc = load(both.columns(turn % 2 * 128, 128));
        stored[turn % 2].arrive();
        store(c.tile({128, 128}, {tile / columns, tile % columns}), acc);
        turn += 1;
      });
    });
    role({.warps = 1, .name = "products"}, [&] {
      tiles.for_each([&](const Value&) {
        if (waits_for_epilogue) stored[turn % 2].wait(turn / 2 % 2 ^ 1);
        for (Value k : range(steps)) {
          const Stage s = ab.consume();
          start_mma(s[0], s[1], both.columns(turn % 2 * 128, 128), {.keep = k > 0});
          s.release_after_products();
        }
        arrive_after_products(summed[turn % 2]);
        turn += 1;
      });
    });
    role({.warps = 1, .name = "producer"}, [&] {
      tiles.for_each([&](const Value& tile) {
        for (Value k : range(steps)) {
          const Stage s = ab.produce();
          copy(a.tile({128, 64}, {tile / columns, k}), s[0]);
          copy(b.tile({64, 128}, {k, tile % columns}), s[1]);
        }
      });
    });
    tiles.add_role();
  });
}

TEST_CASE("roles hand tensor memory on, and blocks take over each other's tiles") {
  check_product(jit(three_roles, true), f16, 520, 392, 200, "clusterlaunchcontrol.try_cancel");
  CHECK_THAT(error_of(Error::Kind::finding,
                      [] { check_product(jit(three_roles, false), f16, 520, 392, 200, ""); }),
             StartsWith("race"));
}

void paired_product(Tensor a, Tensor b) {
  const Tensor c = output({a.dim(0), 256}, f32);
  launch({.grid = 2 * cdiv(c.dim(0), 256), .cluster = 2}, [&] {
    const Tensor left = shared({128, 64}, bf16), right = shared({64, 128}, bf16);
    const TensorMemory acc = tensor_memory({128, 256}, f32, {.pair = true});
    const Barriers loaded(1, 2), both_loaded(1, 16), summed(1, 1);
    const BlockQueue tiles(8);
    role({.warps = 8}, [&] {
      Var parity = 0;
      tiles.for_each([&](const Value& tile) {
        for (Value k : range(cdiv(a.dim(1), 64))) {
          copy(a.tile({128, 64}, {tile, k}), left, loaded[0]);
          copy(b.tile({64, 128}, {k, cluster_rank()}), right, loaded[0]);
          loaded[0].wait(parity);
          both_loaded[0].arrive_in(0);
          for (auto _ : when(cluster_rank() == 0)) {
            both_loaded[0].wait(parity);
            start_mma(left, right, acc, {.keep = k > 0});
            arrive_after_products(summed[0], 0b11);
          }
          summed[0].wait(parity);
          parity ^= 1;
        }
        store(c.tile({128, 256}, {tile, 0}), load(acc));
      });
    });
    tiles.add_role();
  });
}

TEST_CASE("a pair of blocks shares a product") {
  check_product(jit(paired_product), bf16, 700, 256, 136, "tcgen05.mma.cta_group::2");
}

TEST_CASE("the author can put an operand in tensor memory") {
  const Kernel kernel = jit([](Tensor a, Tensor b) {
    const Tensor c = output({64, 32}, f32);
    launch({.warps = 4}, [&] {
      const TensorMemory left = tensor_memory({64, 64}, f16), acc = tensor_memory({64, 32}, f32);
      const Tensor right = shared({32, 32}, f16);
      const Barriers done(1, 1);
      store(left.columns(32, 32), load(a.tile({64, 32}, {0, 0})));
      store(right, load(b.tile({32, 32}, {0, 0})));
      sync_threads();
      start_mma(left.columns(32, 32), right, acc, {.keep = false});
      arrive_after_products(done[0]);
      done[0].wait(0);
      store(c.tile({64, 32}, {0, 0}), load(acc));
    });
  });
  check_product(kernel, f16, 64, 32, 32, "tcgen05.st");
}

/// The N of each of a kernel's instructions whose A is in tensor memory, or else is not.
std::set<int> widths_of(const Kernel& kernel, bool a_in_tensor_memory) {
  const std::string ptx = kernel.known_variants().at(0)->ptx;
  const std::regex product(R"(tcgen05\.mma\S* \[[^\]]*\], (.)[^,]*, b, 0x(\w+))");
  std::set<int> widths;
  for (std::sregex_iterator at(ptx.begin(), ptx.end(), product), end; at != end; ++at)
    if (((*at)[1] == "[") == a_in_tensor_memory)
      widths.insert(static_cast<int>(8 * (std::stoul((*at)[2], nullptr, 16) >> 17 & 63)));
  return widths;
}

TEST_CASE("the compiler puts 128 rows of A in tensor memory only for multiples of 16 columns") {
  const auto [m, n, from_cells, from_shared] =
      GENERATE(Catch::Generators::table<int, int, std::set<int>, std::set<int>>(
          {{128, 24, {}, {24}}, {128, 32, {32}, {}}, {64, 24, {24}, {}}}));
  const Kernel kernel = jit([m = m, n = n](Tensor a, Tensor b) {
    const Tensor c = output({m, n}, f32);
    launch({.warps = 4}, [&] {
      const Value left = -load(a.tile({m, 32}, {0, 0}));
      store(c.tile({m, n}, {0, 0}), mma(left, b.tile({32, n}, {0, 0}), zeros({m, n}, f32)));
    });
  });
  check_product(kernel, f16, m, n, 32, "tcgen05.mma", -1);
  CHECK(widths_of(kernel, true) == from_cells);
  CHECK(widths_of(kernel, false) == from_shared);
}

std::string refusal(const std::string& target, const std::function<void()>& body) {
  const Kernel kernel = jit([&] {
    output({1}, f32);
    launch({.grid = 2, .warps = 4, .cluster = 2}, body);
  });
  return error_of(Error::Kind::bad_input, [&] { kernel.variant(target, call_with()); });
}

TEST_CASE("mistakes with tensor memory are errors at the author's line") {
  const auto at_a_line = ContainsSubstring("tensor_memory_test.cpp:");
  CHECK_THAT(refusal("sm_90a", [] { tensor_memory({128, 64}, f32); }),
             at_a_line && ContainsSubstring("these do: sm_100a, sm_103a"));
  CHECK_THAT(refusal("sm_100a", [] { tensor_memory({100, 64}, f32); }),
             at_a_line && ContainsSubstring("multiple of 64 rows"));
  CHECK_THAT(refusal("sm_100a",
                     [] {
                       store(tensor_memory({256, 256}, f32, {.name = "scores"}).columns(0, 8), 1.0);
                       store(tensor_memory({128, 64}, f16, {.name = "weights"}), 1.0);
                     }),
             at_a_line && ContainsSubstring("needs 544 columns") &&
                 ContainsSubstring("512 columns for 'scores'") &&
                 ContainsSubstring("32 columns for 'weights'"));
  CHECK_THAT(refusal("sm_103a",
                     [] {
                       start_mma(shared({128, 32}, i8), shared({32, 32}, i8),
                                 tensor_memory({128, 32}, i32));
                     }),
             at_a_line && ContainsSubstring("these do: sm_100a"));
  const auto paired_integers = [](int64_t n, bool paired_sums) {
    return refusal("sm_100a", [=] {
      store(tensor_memory({128, 32}, f32, {.pair = true}), 1.0);
      start_mma(shared({128, 32}, i8), shared({32, paired_sums ? n / 2 : n}, i8),
                tensor_memory({128, n}, i32, {.pair = paired_sums}));
    });
  };
  for (const int64_t n : {16, 48, 80})
    CHECK_THAT(paired_integers(n, true), at_a_line && ContainsSubstring("a multiple of 32"));
  CHECK(paired_integers(96, true) == "no error");
  CHECK_THAT(paired_integers(32, false),
             at_a_line && ContainsSubstring("all accumulators must be paired"));
}

}  // namespace
}  // namespace kiln::test
