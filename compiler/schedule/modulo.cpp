#include "compiler/schedule/modulo.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace kiln::modulo {

namespace {

using Kind = Edge::Kind;

bool passes_value(const Edge& edge) { return edge.kind <= Kind::accumulator; }
bool is_within_iteration(const Edge& edge) {
  return edge.distance == 0 && edge.kind != Kind::same_stage;
}

class ListScheduler {
 public:
  explicit ListScheduler(const Graph& graph) : graph_(graph), states_(graph.nodes.size()) {
    for (const Edge& edge : graph.edges) {
      if (is_within_iteration(edge)) {
        states_[edge.from].edges.push_back(edge);
        ++states_[edge.to].missing;
      } else if (edge.kind == Kind::operand && graph.nodes[edge.to].is_product()) {
        states_[edge.from].overwrites_operand = true;
      }
      if (edge.kind != Kind::accumulator) continue;
      for (const Edge& other : graph.edges)
        if (other.kind == Kind::operand && other.from == edge.from &&
            other.distance == edge.distance)
          states_[other.to].reads_accumulator = true;
    }
  }

  std::vector<Step> run() {
    for (size_t oldest = 0;;) {
      while (oldest < steps_.size() && !starts_product(graph_, steps_, oldest)) ++oldest;
      const bool is_running = oldest < steps_.size();
      if (const std::optional<int> node = next(is_running))
        take({*node});
      else if (is_running)
        take({steps_[oldest++].node, true});
      else
        return steps_;
    }
  }

 private:
  struct State {
    std::vector<Edge> edges;
    int missing = 0;
    double height = -1;
    /// Its result goes where a product reads the last iteration's, so that must have ended.
    bool overwrites_operand = false;
    /// It reads what a product adds to, which would need a copy if that product started first.
    bool reads_accumulator = false;
  };

  /// The longest way from a node to the end of the iteration.
  double height_of(int node) {
    State& state = states_[node];
    if (state.height >= 0) return state.height;
    state.height = 0;
    for (const Edge& edge : state.edges) state.height = std::max(state.height, height_of(edge.to));
    const Node& own = graph_.nodes[node];
    return state.height += own.issue + own.special + own.tensor;
  }

  /// The most urgent product that is ready, or else the first other node.
  std::optional<int> next(bool is_running) {
    std::optional<int> product, other;
    for (int node = 0; node < std::ssize(states_); ++node) {
      if (states_[node].missing != 0) continue;
      if (states_[node].reads_accumulator) return node;
      if (graph_.nodes[node].is_product()) {
        if (!product || height_of(node) > height_of(*product)) product = node;
      } else if (!other && !(is_running && states_[node].overwrites_operand)) {
        other = node;
      }
    }
    return product ? product : other;
  }

  void take(Step step) {
    steps_.push_back(step);
    states_[step.node].missing = -1;
    // A product can add to the result of one that is still running.
    for (const Edge& edge : states_[step.node].edges)
      if (step.waits == (graph_.nodes[step.node].is_product() && edge.kind != Kind::accumulator))
        --states_[edge.to].missing;
  }

  const Graph& graph_;
  std::vector<State> states_;
  std::vector<Step> steps_;
};

enum Unit : uint8_t { tensor, arithmetic, special, unit_count };

struct Busy {
  Unit unit;
  int node;
  double from, to;
};

/// One iteration of a warpgroup that shares each unit with `sharers` - 1 others, in step with it.
struct Timeline {
  Timeline(const Graph& graph, std::span<const Step> steps, int sharers, const Rates& rates) {
    std::vector<double> done(graph.nodes.size());
    std::array<double, unit_count> free{};
    double& now = free[arithmetic];
    const auto occupy = [&](Unit unit, int node, double cycles) {
      if (cycles == 0) return;
      const double from = std::max(free[unit], now);
      busy.push_back({unit, node, from, free[unit] = from + cycles * sharers});
    };
    for (const auto [index, waits] : steps) {
      const Node& node = graph.nodes[index];
      if (node.is_product()) now = std::max({now, free[special], waits ? done[index] : 0});
      if (waits) continue;
      occupy(tensor, index, node.tensor);
      occupy(special, index, node.special);
      occupy(arithmetic, index, node.issue);
      now += node.latency;
      done[index] = free[tensor] + rates.product_latency;
    }
    length = std::ranges::max(free);
  }

  std::vector<Busy> busy;
  double length = 0;
};

}  // namespace

std::optional<std::vector<int>> stages_for(const Graph& graph, std::span<const int> lags) {
  std::vector<int> stages(graph.nodes.size());
  for (size_t node = 0, product = 0; node < stages.size(); ++node)
    if (graph.nodes[node].is_product() && product < lags.size()) stages[node] = lags[product++];
  for (bool changed = true; std::exchange(changed, false);) {
    for (const Edge& edge : graph.edges) {
      const int earliest = stages[edge.from] - edge.distance;
      if (earliest <= stages[edge.to]) continue;
      if (graph.nodes[edge.to].is_product()) return std::nullopt;
      stages[edge.to] = earliest;
      changed = true;
    }
  }
  return stages;
}

Graph retimed(Graph graph, std::span<const int> stages) {
  for (Edge& edge : graph.edges) edge.distance += stages[edge.to] - stages[edge.from];
  return graph;
}

std::vector<Step> in_program_order(const Graph& graph) {
  std::vector<Step> steps;
  for (int node = 0; node < std::ssize(graph.nodes); ++node) {
    steps.push_back({node});
    if (graph.nodes[node].is_product() && !graph.nodes[node].runs_on) steps.push_back({node, true});
  }
  return steps;
}

std::vector<Step> overlapped(const Graph& graph) { return ListScheduler(graph).run(); }

int registers_for(const Graph& graph, std::span<const Step> steps) {
  const auto length = static_cast<int>(steps.size());
  std::vector<int> start(graph.nodes.size()), end(graph.nodes.size());
  for (int at = 0; at < length; ++at) {
    if (!steps[at].waits) start[steps[at].node] = at;
    end[steps[at].node] = at;
  }
  std::vector<std::vector<int>> last_uses;
  for (size_t node = 0; node < start.size(); ++node)
    last_uses.emplace_back(graph.nodes[node].registers.size(), end[node]);
  // A product reads its operands until it ends, but takes over its accumulator's registers.
  for (const Edge& edge : graph.edges) {
    if (!passes_value(edge)) continue;
    int& last = last_uses[edge.from][edge.result];
    last = std::max(last,
                    (edge.kind == Kind::operand ? end : start)[edge.to] + edge.distance * length);
  }
  std::vector<int> live(length + 1);
  for (size_t node = 0; node < start.size(); ++node)
    for (size_t result = 0; result < last_uses[node].size(); ++result)
      for (int at = start[node]; at < last_uses[node][result]; ++at)
        live[at % length] += graph.nodes[node].registers[result];
  return std::ranges::max(live);
}

double period_of(const Graph& graph, std::span<const Step> steps, int warpgroups, bool turns,
                 const Rates& rates) {
  const Timeline alone(graph, steps, 1, rates);
  std::array<double, unit_count> load{};
  for (const Busy& busy : alone.busy) load[busy.unit] += (busy.to - busy.from) * warpgroups;
  double length = alone.length;
  for (size_t i = 0; i < steps.size(); ++i)
    if (turns && starts_product(graph, steps, i) && !starts_product(graph, steps, i + 1))
      length += rates.turn_latency;
  // Where nothing waits, the tensor cores always have a product queued.
  if (std::ranges::none_of(steps, &Step::waits)) return std::max(length, std::ranges::max(load));
  // Of limits that are near each other, none is quite reached.
  constexpr double sharpness = 6;
  double sum = std::pow(length, sharpness);
  for (const double cycles : load) sum += warpgroups > 1 ? std::pow(cycles, sharpness) : 0;
  const double staggered = std::pow(sum, 1 / sharpness);
  // The tensor cores serve warpgroups in order, which keeps them out of step for most of the time.
  return 0.75 * staggered + 0.25 * Timeline(graph, steps, warpgroups, rates).length;
}

std::vector<std::string> draw(const Graph& graph, std::span<const Step> steps, double period,
                              const Rates& rates) {
  constexpr int width = 56;
  const Timeline timeline(graph, steps, 1, rates);
  const double scale = width / std::max(period, timeline.length);
  std::vector<std::string> lines(unit_count, std::string(width, '.'));
  for (const Busy& busy : timeline.busy) {
    const auto earlier =
        std::ranges::count_if(std::span(graph.nodes).first(busy.node), &Node::is_product);
    const char mark = busy.unit == tensor ? static_cast<char>('0' + (earlier + 1) % 10) : '#';
    for (auto at = std::lround(busy.from * scale); at < std::lround(busy.to * scale); ++at)
      lines[busy.unit][at] = mark;
  }
  return {"tensor     " + lines[tensor], "arithmetic " + lines[arithmetic],
          "special    " + lines[special]};
}

}  // namespace kiln::modulo
