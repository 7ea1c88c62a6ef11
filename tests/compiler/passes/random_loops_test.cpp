// Random nests of loops and branches around products must agree with the host exactly, however the
// compiler pipelines them. KILN_RANDOM_LOOPS sets how many are tried.

#include <catch2/catch_test_macros.hpp>
#include <random>

#include "dsl/kiln.h"
#include "runtime/array.h"
#include "runtime/sim/simulator.h"

namespace kiln {
namespace {

constexpr int64_t side = 64, steps = 5, iterations = 5;

/// Each node gets a small number, from which it takes its count of iterations, its branch or its
/// step.
struct Node {
  enum Kind : uint8_t { plain, scaled, gathered, promoted, loop, branch, sequence } kind;
  std::vector<Node> children;
};

Node random_node(std::mt19937& engine, int depth, int& products) {
  if (depth == 0 || products <= 1 || engine() % 6 == 0) {
    --products;
    return {static_cast<Node::Kind>(engine() % 6 % 4 * (engine() % 3 > 0)), {}};
  }
  Node node{engine() % 2 ? Node::loop : engine() % 2 ? Node::branch : Node::sequence, {}};
  if (node.kind != Node::loop) --products;
  node.children.push_back(random_node(engine, depth - 1, products));
  if (node.kind != Node::loop) node.children.push_back(random_node(engine, depth - 1, ++products));
  return node;
}

void trace(const Node& node, const Value& number, const Tensor& a, const Tensor& b, Var& acc) {
  const Value k = number % steps;
  const Tensor left = a.tile({side, side}, {0, k}), right = b.tile({side, side}, {k, 0});
  switch (node.kind) {
    case Node::plain: acc = mma(left, right, acc); break;
    case Node::scaled: acc = mma(load(left) * 2, right, acc); break;
    case Node::gathered: acc = mma(left.take(0, side - 1 - arange(side)), right, acc); break;
    case Node::promoted: acc += mma(left, right) * 2; break;
    case Node::loop:
      for (Value i : range(k)) trace(node.children[0], number + i + 1, a, b, acc);
      break;
    case Node::branch:
      for (auto _ : when(number % 2 == 0)) trace(node.children[0], number + 1, a, b, acc);
      for (auto _ : otherwise()) trace(node.children[1], number + 2, a, b, acc);
      break;
    case Node::sequence:
      for (const Node& child : node.children) trace(child, number + 3, a, b, acc);
  }
}

using Numbers = std::vector<double>;

void evaluate(const Node& node, int64_t number, const Numbers& a, const Numbers& b, double* acc) {
  const int64_t k = number % steps;
  if (node.kind == Node::loop)
    for (int64_t i = 0; i < k; ++i) evaluate(node.children[0], number + i + 1, a, b, acc);
  if (node.kind == Node::branch)
    evaluate(node.children[number % 2], number + 1 + number % 2, a, b, acc);
  if (node.kind == Node::sequence)
    for (const Node& child : node.children) evaluate(child, number + 3, a, b, acc);
  if (node.kind >= Node::loop) return;
  const double factor = node.kind == Node::scaled || node.kind == Node::promoted ? 2 : 1;
  for (int64_t index = 0; index < side * side; ++index) {
    const int64_t row = node.kind == Node::gathered ? side - 1 - index / side : index / side;
    for (int64_t l = k * side; l < (k + 1) * side; ++l)
      acc[index] += factor * a[row * steps * side + l] * b[l * side + index % side];
  }
}

TEST_CASE("random nests of loops and branches give the host's sums") {
  const char* wanted = std::getenv("KILN_RANDOM_LOOPS");
  const std::unique_ptr<Device> ampere = make_simulator({.target = "sm_80"});
  for (int seed = 0; seed < (wanted ? std::stoi(wanted) : 15); ++seed) {
    INFO("seed " << seed);
    std::mt19937 engine(seed);
    int products = 3;
    const Node root = random_node(engine, 3, products);
    const bool independent = engine() % 4 > 0;
    const int cluster = seed % 5 == 3 ? 2 : 1;
    // With a block for each iteration, the compiler makes the outer loop itself.
    const bool by_blocks = seed % 5 == 1 || seed % 5 == 2;
    const LaunchOptions options{.grid = by_blocks ? iterations : cluster,
                                .warps = engine() % 4 > 0 ? 4 : 8,
                                .cluster = cluster,
                                .stages = std::array{0, 2, 3}[engine() % 3]};
    const Kernel kernel = jit([&](Tensor a, Tensor b) {
      const Tensor c = output({cluster, iterations, side, side}, f32);
      launch(options, [&] {
        const auto work = [&](const Value& rank, const Value& iteration) {
          Var acc = zeros({side, side}, f32);
          trace(root, iteration, a, b, acc);
          store(c.tile({side, side}, {rank, iteration, 0, 0}), acc);
        };
        if (by_blocks) return work(0, block());
        for (Value iteration : range(iterations)) {
          if (independent) independent_trips();
          work(block(), iteration);
        }
      });
    });

    Numbers a(steps * side * side), b(a.size()), expected(cluster * iterations * side * side);
    for (Numbers* numbers : {&a, &b})
      for (double& number : *numbers) number = static_cast<int>(engine() % 5) - 2;
    for (int64_t tile = 0; tile < cluster * iterations; ++tile)
      evaluate(root, tile % iterations, a, b, &expected[tile * side * side]);
    std::vector<Device*> devices{seed % 5 == 4 ? ampere.get() : &simulator()};
    if (has_gpu() && (cluster == 1 || target_named(gpu().target()).max_cluster > 1))
      devices.push_back(&gpu());
    for (Device* device : devices) {
      const Array left(*device, f16, {side, steps * side}, a),
          right(*device, f16, {steps * side, side}, b);
      CHECK((run(kernel, *device, left, right)[0].doubles() == expected));
    }
  }
}

}  // namespace
}  // namespace kiln
