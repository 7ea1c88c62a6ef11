#pragma once

#include <map>

#include "dsl/row_graph.h"

namespace kiln::detail {

/// Adds nodes to a `RowGraph`, and rewrites sums so that the row is reduced fewer times. With
/// c = x - mean(x), a layer norm's gradient has three sums, each of which waits for the last:
///
///   sum(c * c)    sum(g * c)    sum(g * r + c * k)
///
/// They become a variance, a covariance and r * sum(g), which one pass finds.
class RowSums {
 public:
  RowSums(RowGraph& graph, const Value& length) : graph_(graph), length_(length) {}

  /// Fills in the node's level, and whether it varies.
  int append(RowGraph::Node node);
  // Each of these gives an equal node if there is one.
  int arithmetic(RowGraph::Kind kind, std::vector<int> operands);
  int statistic(RowGraph::Kind kind, const std::vector<int>& operands, MathOptions math = {});
  int sum(int x);
  int mean(int x);

  /// Only a gradient's sums are distributed. The author may have scaled terms to keep them in
  /// range.
  void start_gradient() { first_derived_ = static_cast<int>(graph_.nodes.size()); }

 private:
  /// A product of numbers that are the same along the row, and of factors that are not.
  struct Term {
    bool negative = false;
    std::vector<int> scales, factors;
  };

  const RowGraph::Node& at(int node) const { return graph_.nodes[node]; }
  /// x, if the node is x - mean(x); or else -1.
  int centred(int node) const;
  std::vector<Term> expand(int node, int depth) const;
  int product(const std::vector<int>& factors);
  int times_length(int node);
  /// The mean of the factors' product, as a moment; or else -1.
  int moment(std::vector<int> factors);

  RowGraph& graph_;
  Value length_;
  int first_derived_ = std::numeric_limits<int>::max();
  std::map<std::tuple<RowGraph::Kind, std::vector<int>, Rounding, bool>, int> known_;
};

}  // namespace kiln::detail
