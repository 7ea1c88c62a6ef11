#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "compiler/targets/rates.h"

// Modulo scheduling of one loop, in two steps: give each operation a stage, which says by how many
// iterations it runs late, and then order one iteration of the loop that results. This file knows
// nothing of the IR.
namespace kiln::modulo {

/// An operation, with the cycles for which one warpgroup keeps each unit busy with it.
struct Node {
  double issue = 0, special = 0, tensor = 0;
  double latency = 0;          ///< Of stalls, which another warpgroup can fill.
  std::vector<int> registers;  ///< Of each of its results, in each thread.
  /// A product that only the next iteration's adds to, so that nothing waits for it.
  bool runs_on = false;

  bool is_product() const { return tensor > 0; }
};

struct Edge {
  enum class Kind { operand, accumulator, order, same_stage };

  int from = 0, to = 0;
  int distance = 0;  ///< In iterations.
  Kind kind = Kind::operand;
  int result = 0;  ///< Which of those of `from` it passes.
};

struct Graph {
  std::vector<Node> nodes;  ///< In program order.
  std::vector<Edge> edges;
};

/// The earliest stage of each node, given those of the products in order; none if a product would
/// run before what it needs.
std::optional<std::vector<int>> stages_for(const Graph& graph, std::span<const int> lags);
/// The graph of the loop whose iteration runs each node that many iterations late.
Graph retimed(Graph graph, std::span<const int> stages);

/// Runs or starts a node, or waits for a product that was started.
struct Step {
  int node = 0;
  bool waits = false;
};

/// Each product is waited for at once.
std::vector<Step> in_program_order(const Graph& graph);
/// Each product starts as early, and is waited for as late, as the graph allows.
std::vector<Step> overlapped(const Graph& graph);
/// Whether this step starts a product. One turn covers all such steps in a row.
inline bool starts_product(const Graph& graph, std::span<const Step> steps, size_t index) {
  return index < steps.size() && !steps[index].waits && graph.nodes[steps[index].node].is_product();
}

/// The most registers that the nodes' results take at once.
int registers_for(const Graph& graph, std::span<const Step> steps);
/// The cycles in which each of so many warpgroups gets through one iteration.
double period_of(const Graph& graph, std::span<const Step> steps, int warpgroups, bool turns,
                 const Rates& rates);
/// A line for each unit, which shows when one warpgroup keeps it busy during `period`.
std::vector<std::string> draw(const Graph& graph, std::span<const Step> steps, double period,
                              const Rates& rates);

}  // namespace kiln::modulo
