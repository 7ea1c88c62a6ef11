// Runs a row function's graph as passes over the row: one for the reductions of each level, and a
// last one that stores. Each pass computes its chunks again from the inputs, which costs nothing
// where the row is held in registers, since the compiler merges equal operations.

#include "kernels/fused/passes.h"

#include <algorithm>
#include <bit>
#include <set>

#include "kernels/map.h"

namespace kiln::kernels {
namespace {

using Kind = RowGraph::Kind;
using Form = RowTensor::Form;
/// A value for each node that has one.
using Known = std::vector<std::optional<Value>>;
using Leaf = std::function<Value(int node)>;

/// The nodes that `roots` are computed from, going no further than those for which `stops` holds.
std::vector<bool> ancestors(const RowGraph& graph, const std::vector<int>& roots,
                            const std::function<bool(int)>& stops) {
  std::vector<bool> found(graph.nodes.size());
  for (const int root : roots) found[root] = true;
  for (int node = static_cast<int>(found.size()); node-- > 0;)
    if (found[node] && !stops(node))
      for (const int operand : graph.nodes[node].operands) found[operand] = true;
  return found;
}

/// `leaf` gives the nodes that are not known, and do not `apply`.
Values evaluate(const RowGraph& graph, const std::vector<int>& roots, Known& known,
                const Leaf& leaf) {
  const auto stops = [&](int node) { return known[node] || !graph.nodes[node].apply; };
  const std::vector<bool> needed = ancestors(graph, roots, stops);
  const auto values_of = [&](const std::vector<int>& nodes) {
    Values values;
    for (const int node : nodes) values.push_back(known[node].value());
    return values;
  };
  for (int node = 0; node < std::ssize(needed); ++node) {
    if (!needed[node] || known[node]) continue;
    const RowGraph::Node& own = graph.nodes[node];
    known[node].emplace(own.apply ? own.apply(values_of(own.operands)) : leaf(node));
  }
  return values_of(roots);
}

/// The graph forgets whether an integer is signed.
Value typed(const Value& value, DType type) {
  return is_integer(type) && is_integer(value.dtype()) ? bitcast(value, type) : value;
}

/// Of the outputs of one form, or of all.
std::vector<int> nodes_of(const RowJob& job, std::optional<Form> form = {}) {
  std::vector<int> nodes;
  for (const RowJob::Output& output : job.outputs)
    if (form.value_or(output.to.form) == output.to.form) nodes.push_back(output.result.node);
  return nodes;
}

/// One block's work on its rows.
class Block {
 public:
  Block(const RowJob& job, const Tensor& lead, int axis, Rows& rows)
      : job_(job),
        graph_(job.graph),
        lead_(lead),
        axis_(axis),
        rows_(rows),
        needed_(job.needed()),
        known_(needed_.size()) {
    for (int node = 0; node < std::ssize(needed_); ++node) {
      if (!needed_[node] || at(node).kind != Kind::total) continue;
      // Widening is the only operation that is sure to keep -infinity.
      if (job.inputs.contains(at(node).operands[0])) padding_[at(node).operands[0]] = -infinity;
    }
    for (int node = 0; node < std::ssize(needed_); ++node) {
      const auto is_zero = [&](int operand) { return is_zero_outside_[operand]; };
      const Kind kind = at(node).kind;
      is_zero_outside_.push_back(kind == Kind::input
                                     ? at(node).varies && !padding_.contains(node)
                                     : kind >= Kind::add && kind <= Kind::multiply &&
                                           std::ranges::all_of(at(node).operands, is_zero));
    }
  }

  void run() {
    std::map<int, std::vector<int>> levels;
    for (int node = 0; node < std::ssize(needed_); ++node) {
      if (!needed_[node]) continue;
      // Labels and the like load beside the row, and shrink to what the later passes need of them.
      const auto is_known = [&](int operand) { return known_[operand].has_value(); };
      if (!at(node).varies && !RowGraph::reduces(at(node).kind) &&
          std::ranges::all_of(at(node).operands, is_known))
        of_rows({node});
      if (RowGraph::reduces(at(node).kind) && at(node).kind != Kind::pick)
        levels[at(node).level].push_back(node);
    }
    for (const auto& [level, nodes] : levels) reduce(nodes);
    for (const RowGraph::Check& check : graph_.checks) {
      Values operands = of_rows(check.operands);
      operands[0] = operands[0] || !valid(rows_.each(lead_.select(axis_, 0)));
      check.apply(operands);
    }
    store();
  }

 private:
  const RowGraph::Node& at(int node) const { return graph_.nodes[node]; }

  /// Of nodes that are the same along the row, which later passes then share.
  Values of_rows(const std::vector<int>& nodes) {
    return evaluate(graph_, nodes, known_, [&](int node) { return row_leaf(node); });
  }

  Value row_leaf(int node) {
    if (at(node).kind == Kind::pick) return picked(node);
    const RowTensor& input = job_.inputs.at(node);
    return widen(input.form == Form::scalar ? load(input.tensor) : rows_.load_each(input.tensor));
  }

  /// The operand at one column, from single elements of the inputs.
  Value picked(int node) {
    const auto leaf = [&](const Value& column, int other) {
      if (!at(other).varies) return row_leaf(other);
      if (at(other).kind == Kind::column) return cast(column, i32);
      return widen(rows_.pick(job_.inputs.at(other).tensor.broadcast_to(lead_.shape()), column));
    };
    Known known = known_;
    const Value column = evaluate(graph_, {at(node).operands[1]}, known,
                                  [&](int other) { return row_leaf(other); })[0];
    const Value element = evaluate(graph_, {at(node).operands[0]}, known,
                                   [&](int other) { return leaf(column, other); })[0];
    return where(column >= 0, element, 0);
  }

  /// What a pass calls for the chunks of `nodes`. Their parts that do not vary are computed now.
  std::function<Values()> chunks_of(const std::vector<int>& nodes) {
    const std::vector<bool> used = ancestors(graph_, nodes, [&](int n) { return !at(n).varies; });
    for (int node = 0; node < std::ssize(used); ++node)
      if (used[node] && !at(node).varies) of_rows({node});
    return [this, nodes, used] {
      // A held row keeps what any pass loads, so all of its loads start in the first. Those that
      // this pass uses come where it needs them, which takes fewer registers.
      for (const auto& [node, input] : job_.inputs)
        if (needed_[node] && !used[node] && input.form == Form::rows && !nodes.empty())
          chunk_leaf(node);
      Known known = known_;
      Values chunks = evaluate(graph_, nodes, known, [&](int node) { return chunk_leaf(node); });
      const Shape shape = chunk_shape();
      for (Value& chunk : chunks) chunk = broadcast_to(chunk, shape);
      return chunks;
    };
  }

  Shape chunk_shape() const {
    const Tensor chunk = rows_.chunk(lead_);
    return {specialize(chunk.dim(0)), specialize(chunk.dim(1))};
  }

  void load_inputs() {
    for (const auto& [node, input] : job_.inputs)
      if (needed_[node] && (input.form == Form::rows || input.form == Form::columns))
        chunk_leaf(node);
  }

  Value chunk_leaf(int node) {
    if (at(node).kind == Kind::column) return cast(rows_.columns(), i32);
    const auto padding = padding_.find(node);
    return widen(
        rows_.load(job_.inputs.at(node).tensor, padding == padding_.end() ? 0 : padding->second));
  }

  /// The chunks of `nodes`, with zero outside the row.
  std::function<Values()> terms_of(const std::vector<int>& nodes) {
    return [this, nodes, chunks = chunks_of(nodes)] {
      Values terms = chunks();
      for (size_t i = 0; i < nodes.size(); ++i)
        if (!is_zero_outside_[nodes[i]]) terms[i] = where(rows_.inside(), terms[i], 0);
      return terms;
    };
  }

  Rows::Chunk term_of(int node) {
    return [terms = terms_of({node})] { return terms()[0]; };
  }

  std::vector<int> operands_of(const std::vector<int>& nodes) const {
    std::vector<int> operands;
    for (const int node : nodes) operands.push_back(at(node).operands[0]);
    return operands;
  }

  std::vector<int> unknown(std::vector<int> nodes, std::initializer_list<Kind> kinds) const {
    std::erase_if(nodes, [&](int node) {
      return known_[node] || std::ranges::count(kinds, at(node).kind) == 0;
    });
    return nodes;
  }

  Value length(const Value& like) const { return cast(lead_.dim(axis_), like.dtype()); }

  void set_sum(int node, const Value& total) {
    known_[node].emplace(at(node).kind == Kind::mean ? total * (1 / length(total)) : total);
  }

  /// Finds the reductions of one level, in as few passes as `Rows` allows.
  void reduce(const std::vector<int>& nodes) {
    for (const Kind kind : {Kind::covariance, Kind::variance})
      for (const int node : unknown(nodes, {kind}))
        if (!known_[node]) find_moments(node, nodes);
    for (const int node : unknown(nodes, {Kind::top, Kind::total}))
      if (!known_[node]) find_normalizer(node, nodes);
    const std::vector<int> sums = unknown(nodes, {Kind::sum, Kind::mean}),
                           others = unknown(nodes, {Kind::reduce});
    if (sums.empty() && others.empty()) return;

    Values identity(sums.size(), 0);
    for (const int node : others) identity.push_back(of_rows({at(node).operands[1]})[0]);
    const auto terms = terms_of(operands_of(sums)), elements = chunks_of(operands_of(others));
    const auto chunks = [&] {
      Values all = terms();
      for (const Value& element : elements())
        all.push_back(where(rows_.inside(), element, identity[all.size()]));
      return all;
    };
    const auto combine = [&](const Values& a, const Values& b) {
      Values merged;
      for (size_t i = 0; i < a.size(); ++i)
        merged.push_back(i < sums.size() ? a[i] + b[i]
                                         : at(others[i - sums.size()]).combine({a[i]}, {b[i]})[0]);
      return merged;
    };
    const Values totals = rows_.reduce(chunks, identity, combine);
    for (size_t i = 0; i < sums.size(); ++i) set_sum(sums[i], totals[i]);
    for (size_t i = 0; i < others.size(); ++i) known_[others[i]].emplace(totals[sums.size() + i]);
  }

  /// Finds `moment`, and the others among `nodes` that come with it.
  void find_moments(int moment, const std::vector<int>& nodes) {
    const std::vector<int>& pair = at(moment).operands;
    const Moments row =
        rows_.moments(term_of(pair[0]), pair.size() > 1 ? term_of(pair[1]) : nullptr);
    known_[moment].emplace(pair.size() > 1 ? row.covariance : row.variance);
    for (const int node : unknown(nodes, {Kind::sum, Kind::mean, Kind::variance})) {
      const int operand = at(node).operands[0];
      if (at(node).kind == Kind::variance) {
        if (operand == pair[0]) known_[node].emplace(row.variance);
      } else if (operand == pair[0] || operand == pair.back()) {
        const Value& average = operand == pair[0] ? row.mean : row.other_mean;
        known_[node].emplace(at(node).kind == Kind::mean ? average : average * length(average));
      }
    }
  }

  /// Finds both parts of the normalizer that `part` is of, and the sums among `nodes`.
  void find_normalizer(int part, const std::vector<int>& nodes) {
    const int x = at(part).operands[0];
    const auto chunks = chunks_of({x});
    const auto padded = [&] {
      return padding_.contains(x) ? chunks()[0] : where(rows_.inside(), chunks()[0], -infinity);
    };
    const std::vector<int> sums = unknown(nodes, {Kind::sum, Kind::mean});
    const auto [row, totals] =
        rows_.normalizer_and_sums(padded, at(part).math, terms_of(operands_of(sums)));
    for (size_t i = 0; i < sums.size(); ++i) set_sum(sums[i], totals[i]);
    for (const int node : unknown(nodes, {Kind::top, Kind::total}))
      if (at(node).operands[0] == x && at(node).math.rounding == at(part).math.rounding)
        known_[node].emplace(at(node).kind == Kind::top ? row.top : row.total);
  }

  /// Whether the node selects a whole row or else one number, as an ignored row's gradient does.
  bool is_by_row(int node) const {
    const RowGraph::Node& own = at(node);
    return own.kind == Kind::select && !at(own.operands[0]).varies && !at(own.operands[2]).varies;
  }

  /// A block that has one row branches, which spares a selection for each element. Only narrow
  /// types are short of time for that.
  void store_by_row(const Tensor& tensor, DType type, const std::vector<int>& operands) {
    const Values fixed = of_rows({operands[0], operands[2]});
    const auto chunks = chunks_of({operands[1]});
    rows_.store(tensor, [&]() -> Value {
      const auto narrowed = [&](const Value& x) { return cast(typed(x, type), tensor.dtype()); };
      const Shape shape = chunk_shape();
      if (shape[0] > 1) return where(fixed[0], narrowed(chunks()[0]), narrowed(fixed[1]));
      load_inputs();
      Var chunk = broadcast_to(narrowed(fixed[1]), shape);
      for (auto _ : when(reshape(fixed[0], {}))) chunk = narrowed(chunks()[0]);
      return chunk;
    });
  }

  void store() {
    std::vector<Tensor> stored;
    std::vector<DType> types;
    for (const auto& [result, to] : job_.outputs) {
      if (to.form == Form::each)
        rows_.store_each(to.tensor, typed(of_rows({result.node})[0], result.type));
      if (to.form != Form::rows) continue;
      stored.push_back(to.tensor);
      types.push_back(result.type);
    }
    const std::vector<int> nodes = nodes_of(job_, Form::rows),
                           terms = nodes_of(job_, Form::columns);
    if (nodes.empty() && terms.empty()) return;
    if (nodes.size() == 1 && terms.empty() && size_of(stored[0].dtype()) < 4 && is_by_row(nodes[0]))
      return store_by_row(stored[0], types[0], at(nodes[0]).operands);
    std::vector<std::function<Values()>> of_sums;
    for (const int node : terms) of_sums.push_back(chunks_of({node}));
    const auto chunks = chunks_of(nodes);
    rows_.store(stored, [&] {
      // One at a time, so that each term's registers are free for the next.
      for (int i = 0; i < std::ssize(of_sums); ++i) rows_.add_to_columns(i, of_sums[i]()[0]);
      Values values = chunks();
      for (size_t i = 0; i < values.size(); ++i) values[i] = typed(values[i], types[i]);
      return values;
    });
  }

  const RowJob& job_;
  const RowGraph& graph_;
  const Tensor& lead_;
  int axis_;
  Rows& rows_;
  std::vector<bool> needed_, is_zero_outside_;
  std::map<int, double> padding_;  // Of the inputs that are not padded with zero.
  Known known_;
};

/// Makes each node what it will be computed as.
void settle(RowJob& job) {
  std::vector<RowGraph::Node>& nodes = job.graph.nodes;
  for (const auto& [node, input] : job.inputs)
    nodes[node] = {.kind = Kind::input, .varies = nodes[node].varies};
  // An output may be an input too, and then another block could change a picked element.
  const bool stores_rows = !nodes_of(job, Form::rows).empty();
  for (RowGraph::Node& node : nodes) {
    if (node.kind != Kind::pick) continue;
    if (!stores_rows && nodes[node.operands[0]].level + nodes[node.operands[1]].level == 0) {
      node.operands.pop_back();
      continue;
    }
    node = {.operands = {node.operands.back()}, .apply = [](const Values& v) { return v[0]; }};
  }
}

void launch_elements(const RowJob& job, Location where) {
  const std::vector<bool> needed = job.needed();
  std::vector<Tensor> inputs, outputs;
  std::map<int, size_t> places;
  for (const auto& [node, input] : job.inputs) {
    if (!needed[node]) continue;
    places[node] = inputs.size();
    inputs.push_back(input.tensor);
  }
  for (const RowJob::Output& output : job.outputs) outputs.push_back(output.to.tensor);
  const auto function = [&](const Values& elements) {
    Known known(needed.size());
    Values results = evaluate(job.graph, nodes_of(job), known,
                              [&](int node) { return widen(elements[places.at(node)]); });
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = typed(results[i], job.outputs[i].result.type);
    return results;
  };
  map_elements(inputs, outputs, function, where);
}

/// 0 leaves it to `for_rows`.
int elements_per_thread(const RowJob& job, const RowsOptions& options, const Tensor& lead,
                        int axis) {
  const std::vector<bool> needed = job.needed();
  int operations = 0;
  for (int node = 0; node < std::ssize(needed); ++node)
    operations += needed[node] && job.graph.nodes[node].varies && job.graph.nodes[node].apply;
  // A thread holds its part of every input at once.
  const auto is_read = [&](const auto& input) {
    return needed[input.first] && input.second.form == Form::rows;
  };
  if (const int64_t inputs = std::ranges::count_if(job.inputs, is_read); inputs > 4) {
    if (size_of(lead.dtype()) == 8) return 4;
    // A long row would take a cluster, which is slower than giving each thread up to 384 bytes.
    const int most = std::bit_floor<unsigned>(384 / (inputs * std::max(2, size_of(lead.dtype()))));
    return most > 8 && choose(lead.dim(axis) > 2048 && lead.dim(axis) % 8 == 0) ? most : 8;
  }
  // A long function keeps many chunks for its last pass, and column sums leave little room.
  const size_t sums = options.column_sums.size();
  if (operations > (sums == 0 ? 48 : 12) || sums > 2) return size_of(lead.dtype()) == 8 ? 4 : 16;
  // Of short rows a thread has several, and each label and pick of theirs takes registers too.
  const auto is_label = [](const auto& input) { return input.second.form == Form::each; };
  if (std::ranges::any_of(job.inputs, is_label) && nodes_of(job, Form::rows).empty() &&
      choose(lead.dim(axis) <= 32))
    return 16;
  // Three f32 chunks take so many registers that wide blocks would be too few on an SM.
  const bool has_three = options.per_column.size() > 1 && options.column_sums.empty();
  return has_three && size_of(lead.dtype()) == 4 &&
                 choose(lead.dim(axis) > 65536 && lead.dim(axis) <= 131072)
             ? 64
             : 0;
}

}  // namespace

std::vector<bool> RowJob::needed() const {
  std::vector<int> roots = nodes_of(*this);
  for (const RowGraph::Check& check : graph.checks)
    roots.insert(roots.end(), check.operands.begin(), check.operands.end());
  return ancestors(graph, roots, [&](int node) { return inputs.contains(node); });
}

void launch_passes(RowJob job, const Tensor& lead, int axis, Location where) {
  if (job.outputs.empty()) return;
  settle(job);
  const std::vector<bool> needed = job.needed();
  bool needs_rows = !job.graph.checks.empty();
  std::set<int> levels;
  for (int node = 0; node < std::ssize(needed); ++node) {
    const RowGraph::Node& own = job.graph.nodes[node];
    if (!needed[node]) continue;
    if (own.kind == Kind::column && index_type() == i64)
      require({lead.dim(axis) <= std::numeric_limits<int32_t>::max(), where},
              "a row whose columns are numbered must be shorter than 2^31");
    // `map_elements` would load a row's number once for each element.
    needs_rows |= own.kind == Kind::input && job.inputs.at(node).form == Form::each;
    needs_rows |= own.kind == Kind::column || RowGraph::reduces(own.kind);
    if (RowGraph::reduces(own.kind) && own.kind != Kind::pick) levels.insert(own.level);
  }
  const auto are_all = [&](Form form) { return nodes_of(job, form).size() == job.outputs.size(); };
  if (!needs_rows && are_all(Form::rows)) return launch_elements(job, where);

  RowsOptions options;
  for (const auto& [node, input] : job.inputs)
    if (needed[node] && input.form == Form::columns) options.per_column.push_back(input.tensor);
  for (const auto& [node, input] : job.inputs)
    if (needed[node] && input.form == Form::rows) options.inputs.push_back(input.tensor);
  for (const RowJob::Output& output : job.outputs)
    if (output.to.form == Form::columns) options.column_sums.push_back(output.to.tensor);
  if (options.column_sums.empty() && levels.size() + !are_all(Form::each) <= 1)
    options.passes = Passes::one_reduction;
  options.elements_per_thread = elements_per_thread(job, options, lead, axis);
  const auto body = [&](Rows& rows) { Block(job, lead, axis, rows).run(); };
  for_rows(lead, axis, body, options, where);
}

}  // namespace kiln::kernels
