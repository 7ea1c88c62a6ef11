// Lines a row function's tensors up with the rows, forward and backward.

#include <algorithm>

#include "kernels/fused.h"
#include "kernels/fused/passes.h"
#include "kernels/reduction.h"

namespace kiln {

using namespace kernels;
using Form = RowTensor::Form;

namespace {

/// Like `choose`, but a bundle holds only its example's answer. Each pattern of broadcasting would
/// otherwise multiply its variants.
bool is_so(const Value& condition) { return specialize(cast(condition, i32)) != 0; }

bool has_shape(const Tensor& tensor, const Values& shape) {
  Value same = tensor.rank() == std::ssize(shape);
  for (int axis = 0; axis < tensor.rank() && tensor.rank() == std::ssize(shape); ++axis)
    same = same && tensor.dim(axis) == shape[axis];
  return is_so(same);
}

Tensor with_rank(Tensor tensor, size_t rank) {
  while (std::cmp_less(tensor.rank(), rank)) tensor = tensor.expand_dims(0);
  return tensor;
}

Tensor stretched(const Tensor& tensor, const Values& shape) {
  return has_shape(tensor, shape) ? tensor : tensor.broadcast_to(shape);
}

/// Sums `terms` over the axes on which `total`, which has as many, has extent 1.
void sum_into(const Tensor& terms, const Tensor& total) {
  std::vector<int> order, summed;
  for (int axis = 0; axis < terms.rank(); ++axis)
    (is_so(total.dim(axis) == terms.dim(axis)) ? order : summed).push_back(axis);
  const int count = static_cast<int>(summed.size()), kept = terms.rank() - count;
  order.insert(order.end(), summed.begin(), summed.end());
  // Neighbouring axes merge where they are, which keeps the strides plain.
  const bool in_place = count > 0 && summed.back() - summed.front() == count - 1;
  const int axis = in_place ? summed.front() : kept;
  sum_axis((in_place ? terms : terms.permute(order)).merge_axes(axis, count), axis, total);
}

/// How many tensors of rows it reads, and then how many reductions it makes.
std::pair<int, int> cost_of(const RowJob& job) {
  const std::vector<bool> needed = job.needed();
  std::pair<int, int> cost;
  for (int node = 0; node < std::ssize(needed); ++node) {
    if (!needed[node]) continue;
    if (const auto input = job.inputs.find(node); input != job.inputs.end())
      cost.first += input->second.form == Form::rows;
    else
      cost.second += RowGraph::reduces(job.graph.nodes[node].kind);
  }
  return cost;
}

/// A launch over the rows, and the reductions that follow it.
struct Launches {
  RowJob job;
  std::vector<std::pair<Tensor, Tensor>> sums, means;  ///< Each has its terms, and its result.
};

/// A function with its tensors, whichever of their axes are broadcast.
struct Mapping {
  Mapping(std::vector<RowInput> given, TileFunction body, RowMapOptions chosen, Location at)
      : inputs(std::move(given)), function(std::move(body)), options(std::move(chosen)), where(at) {
    for (const RowInput& input : inputs)
      if (input.tensor.defined() && !input.is_per_row) rows.push_back(input.tensor);
    require({!rows.empty(), where}, "a row function needs a tensor of rows");
    first_type = rows[0].dtype();
    for (const Tensor& tensor : rows) shape = broadcast_shapes(shape, tensor.shape(), where);
    const int rank = std::max(static_cast<int>(shape.size()), 1);
    require({options.axis >= -rank && options.axis < rank, where}, "the axis is out of range");
    axis = (options.axis + rank) % rank;
    length = shape.empty() ? Value(1) : shape[axis];
    for (const RowInput& input : inputs) {
      described.emplace_back();
      if (!input.tensor.defined()) continue;
      described.back() = {arithmetic_type(input.tensor.dtype()), !input.is_per_row,
                          !input.is_per_row && (input.tensor.rank() > 0 || shape.empty())};
    }
    const RowGraph graph = trace();
    results = graph.results;
    const auto is_along_row = [](const RowGraph::Node& node) {
      return node.kind == RowGraph::Kind::column || RowGraph::reduces(node.kind);
    };
    is_elementwise = graph.checks.empty() && std::ranges::none_of(graph.nodes, is_along_row) &&
                     std::ranges::all_of(results, &RowGraph::Result::is_row) &&
                     std::ranges::all_of(described, &RowGraph::Input::is_row);
  }

  RowGraph trace(const std::vector<RowGraph::Input>& gradients = {}) const {
    const auto averaged = [&](const Values& values) {
      const Values found = function(values);
      require({!options.mean || (found.size() == 1 && is_float(found[0].dtype()) &&
                                 (found[0].rank() == 0 || found[0].shape() == Shape{1})),
               where},
              "a mean is of one result, which is a float for each row");
      return found;
    };
    return {averaged, described, gradients, length, where};
  }

  /// `map_elements` broadcasts at run time, so that one variant serves every pattern.
  void map_each_element(const std::vector<Tensor>& outputs) const {
    RowJob job{trace()};
    for (int i = 0; i < std::ssize(inputs); ++i)
      if (inputs[i].tensor.defined()) job.inputs[i] = {inputs[i].tensor};
    for (size_t k = 0; k < outputs.size(); ++k) {
      require_shape(outputs[k], shape, "an output must have its result's shape", where);
      job.outputs.push_back({job.graph.results[k], {with_rank(outputs[k], 1)}});
    }
    launch_passes(job, outputs.empty() ? Tensor() : outputs[0], axis, where);
  }

  std::vector<RowInput> inputs;
  TileFunction function;
  RowMapOptions options;
  Location where;
  std::vector<Tensor> rows;  ///< The inputs that are not one number for each row.
  std::vector<RowGraph::Input> described;
  std::vector<RowGraph::Result> results;  ///< Their nodes are of a graph that is gone.
  Values shape;
  Value length;
  int axis = 0;
  DType first_type = f32;
  bool is_elementwise = false;
};

/// The same, for the call's pattern of broadcasting.
struct LinedUp : Mapping {
  explicit LinedUp(const Mapping& mapping) : Mapping(mapping) {
    const auto whole =
        std::ranges::find_if(rows, [&](const Tensor& t) { return has_shape(t, shape); });
    lead = whole == rows.end() ? rows[0].broadcast_to(shape) : *whole;
    shape = lead.shape();  // These extents are known to be aligned, if they are.
    lead = with_rank(lead, 1);
    length = lead.dim(axis);
    each_shape = lead.shape();
    each_shape.erase(each_shape.begin() + axis);
    if (options.mean && options.mean->labels)
      require_shape(*options.mean->labels, each_shape, "a mean needs a label for each row", where);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Tensor& tensor = inputs[i].tensor;
      if (!tensor.defined()) continue;
      if (inputs[i].is_per_row)
        require_shape(lead.select(axis, 0), broadcast_shapes(each_shape, tensor.shape(), where),
                      "a tensor with a number for each row must broadcast to the rows", where);
      described[i].varies =
          described[i].varies && is_so(with_rank(tensor, lead.rank()).dim(axis) == length);
    }
  }

  Values shape_of(const RowGraph::Result& result) const {
    return options.mean ? Values() : result.is_row ? shape : each_shape;
  }

  /// `tensor` is input i, or its gradient. If that does not vary along the row, it loses that axis.
  Tensor lined_up(size_t i, const Tensor& tensor) const {
    if (!described[i].is_row) return with_rank(tensor, each_shape.size());
    const Tensor whole = with_rank(tensor, lead.rank());
    return described[i].varies ? whole : whole.select(axis, 0);
  }

  bool is_vector(size_t i) const {
    return described[i].varies && axis > 0 && axis == lead.rank() - 1 &&
           (inputs[i].tensor.rank() == 1 || (!has_shape(inputs[i].tensor, shape) &&
                                             is_so(inputs[i].tensor.numel() == lead.dim(axis))));
  }

  RowJob job_for(RowGraph graph) const {
    RowJob job{std::move(graph)};
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const Tensor& given = inputs[i].tensor;
      if (!given.defined()) continue;
      const Tensor tensor = lined_up(i, given);
      if (is_vector(i))
        job.inputs[i] = {given.flatten(), Form::columns};
      else if (described[i].varies)
        job.inputs[i] = {stretched(tensor, lead.shape()), Form::rows};
      else if (given.rank() == 0 ||
               (given.rank() == 1 && described[i].is_row && axis == lead.rank() - 1))
        job.inputs[i] = {given.flatten()[0], Form::scalar};
      else
        job.inputs[i] = {stretched(tensor, each_shape), Form::each};
    }
    return job;
  }

  /// An output, or its gradient.
  RowTensor of_result(const RowGraph::Result& result, const Tensor& tensor) const {
    if (result.is_row) return {with_rank(tensor, 1), Form::rows};
    return {tensor, tensor.rank() == 0 ? Form::scalar : Form::each};
  }

  /// Stores `finish` of the number of rows that count, and of the sum of any `terms`, in `to`.
  void total(const std::optional<Tensor>& terms, const Tensor& to,
             const std::function<Value(const Values&)>& finish) const {
    const RowMean& mean = options.mean.value();
    const Value all = lead.select(axis, 0).numel();
    std::vector<Tensor> read;
    Values identity{cast(0, index_type())};
    if (mean.labels) read.push_back(mean.labels->flatten());
    if (terms) read.push_back(terms->flatten()), identity.push_back(cast(0, terms->dtype()));
    const auto lift = [&](const Values& v, const Value& index) {
      const Value counts = mean.labels ? mean.counts(v[0], index >= 0 && index < all) : true;
      const Value count = full(index.shape(), counts, index_type());
      return terms ? Values{count, v.back()} : Values{count};
    };
    reduce_axis(read, 0, {lift, identity, add_each, finish}, to);
  }

  /// The graph of the gradients, which are its first results.
  RowGraph derive(const std::vector<Tensor>& grads) const {
    require({grads.size() == results.size(), where}, "each result needs a gradient");
    std::vector<RowGraph::Input> gradients(grads.size());
    for (size_t k = 0; k < grads.size(); ++k) {
      const RowGraph::Result& result = results[k];
      if (!grads[k].defined() || !is_float(result.type)) continue;
      require({is_float(grads[k].dtype()), where}, "a gradient must hold floats");
      require_shape(grads[k], shape_of(result), "a gradient must have the shape of its output",
                    where);
      gradients[k] = {arithmetic_type(grads[k].dtype()), result.is_row, result.is_row};
    }
    return trace(gradients);
  }

  /// Each row's part of the gradient of a mean.
  Tensor share_of(const Tensor& grad) const {
    const DType type = arithmetic_type(grad.dtype());
    const Tensor share = workspace({1}, type);
    if (options.mean->labels) {
      total({}, share, [&](const Values& count) { return widen(load(grad)) / count[0]; });
    } else {
      const Value count = lead.select(axis, 0).numel();
      launch({.warps = 1}, [&] { store(share[0], widen(load(grad)) / count); });
    }
    return share[0];
  }

  /// If input i is one row for each of some equal runs of rows, as a [batch, 1, width] tensor is
  /// beside a [batch, tokens, width] one: how many axes those runs span.
  std::optional<int> run_axes(size_t i) const {
    if (!described[i].varies || axis != lead.rank() - 1) return std::nullopt;
    const Tensor tensor = lined_up(i, inputs[i].tensor);
    int first = axis;
    while (first > 0 && is_so(tensor.dim(first - 1) == 1)) --first;
    for (int outer = 0; outer < first; ++outer)
      if (!is_so(tensor.dim(outer) == lead.dim(outer))) return std::nullopt;
    return axis - first;
  }

  /// Has the job store those `outputs` that are defined, which its graph gives from `first` on.
  void write_outputs(Launches& launches, const std::vector<Tensor>& outputs, size_t first) const {
    RowJob& job = launches.job;
    for (size_t k = 0; k < outputs.size(); ++k) {
      if (!outputs[k].defined()) continue;
      const RowGraph::Result& result = job.graph.results[first + k];
      require_shape(outputs[k], shape_of(result), "an output must have its result's shape", where);
      const Tensor to =
          options.mean ? workspace(each_shape, arithmetic_type(result.type)) : outputs[k];
      job.outputs.push_back({result, result.is_row ? RowTensor{with_rank(to, 1), Form::rows}
                                                   : RowTensor{to, Form::each}});
      if (options.mean) launches.means.emplace_back(to, outputs[k]);
    }
  }

  /// Has a backward job load those `outputs` that spare it work.
  void read_outputs(RowJob& job, const std::vector<Tensor>& outputs) const {
    for (size_t k = 0; k < std::min(outputs.size(), results.size()); ++k) {
      const RowGraph::Result& result = job.graph.results[inputs.size() + k];
      if (!outputs[k].defined() || options.mean || !is_float(result.type) ||
          result.is_row != job.graph.nodes[result.node].varies)
        continue;
      // An output may be rounded as the rows were, but not a statistic.
      const DType type = outputs[k].dtype();
      if (type != result.type && (!result.is_row || type != first_type)) continue;
      require_shape(outputs[k], shape_of(result), "an output must have its result's shape", where);
      RowJob reading = job;
      reading.inputs.try_emplace(result.node, of_result(result, outputs[k]));
      if (cost_of(reading) < cost_of(job)) job.inputs = reading.inputs;
    }
  }

  Launches backward(const std::vector<Tensor>& grads, const std::vector<Tensor>& gradients) const {
    require({gradients.size() == inputs.size(), where},
            "each input needs a place for its gradient");
    Launches launches{job_for(derive(grads))};
    RowJob& job = launches.job;
    const int count = static_cast<int>(inputs.size());
    for (int k = 0; k < std::ssize(grads); ++k)
      if (grads[k].defined() && is_float(results[k].type))
        job.inputs[count + k] = of_result(results[k], options.mean ? share_of(grads[k]) : grads[k]);

    std::optional<int> axes_of_runs;
    for (int i = 0; i < count; ++i) {
      const RowGraph::Result& result = job.graph.results[i];
      if (!gradients[i].defined() || result.node < 0) continue;
      require_shape(gradients[i], inputs[i].tensor.shape(),
                    "a gradient must have its input's shape", where);
      const Tensor to = lined_up(i, gradients[i]);
      const Form form = described[i].varies ? Form::rows : Form::each;
      const Values whole = form == Form::rows ? lead.shape() : each_shape;
      if (is_vector(i)) {
        job.outputs.push_back({result, {gradients[i].flatten(), Form::columns}});
      } else if (has_shape(to, whole)) {
        job.outputs.push_back({result, {to, form}});
      } else if (const std::optional<int> axes = run_axes(i);
                 axes && axes_of_runs.value_or(*axes) == axes) {
        axes_of_runs = axes;
        job.outputs.push_back({result, {to.merge_axes(0, axis), Form::columns}});
      } else {
        // No block can sum this input's copies, so they go through a workspace.
        job.outputs.push_back({result, {workspace(whole, result.type), form}});
        launches.sums.emplace_back(job.outputs.back().to.tensor, to);
      }
    }
    return launches;
  }

  void run(const Launches& launches) const {
    launch_passes(launches.job, lead, axis, where);
    for (const auto& [terms, to] : launches.sums) sum_into(terms, to);
    for (const auto& [terms, to] : launches.means)
      total(terms, to, [&](const Values& totals) {
        return kiln::where(totals[0] == 0, options.mean->of_none, totals[1] / totals[0]);
      });
  }

  Tensor lead;        ///< It has the rows' shape, but at least one axis.
  Values each_shape;  ///< Without the rows' axis.
};

}  // namespace

struct RowMap::State : Mapping {
  using Mapping::Mapping;
};

RowMap::RowMap(std::vector<RowInput> inputs, TileFunction function, RowMapOptions options,
               Location where)
    : state_(std::make_shared<const State>(std::move(inputs), std::move(function),
                                           std::move(options), where)) {}

const std::vector<RowInput>& RowMap::inputs() const { return state_->inputs; }

bool RowMap::has_all_rows(int input) const {
  const LinedUp s(*state_);
  return s.described.at(input).varies && has_shape(s.inputs[input].tensor, s.shape);
}

std::vector<Tensor> RowMap::declare_outputs(bool in_place) const {
  const State& s = *state_;
  std::vector<Tensor> outputs;
  for (const RowGraph::Result& result : s.results) {
    const bool narrows =
        result.is_row && result.type == f32 && (s.first_type == f16 || s.first_type == bf16);
    const DType type = outputs.size() < s.options.types.size() ? s.options.types[outputs.size()]
                       : narrows                               ? s.first_type
                                                               : result.type;
    outputs.push_back(output(s.is_elementwise ? s.shape : LinedUp(s).shape_of(result), type,
                             {in_place && result.is_row}, s.where));
  }
  return outputs;
}

std::vector<Tensor> RowMap::forward(bool in_place) const {
  std::vector<Tensor> outputs = declare_outputs(in_place);
  forward(outputs);
  return outputs;
}

void RowMap::forward(const std::vector<Tensor>& outputs) const {
  require({outputs.size() == state_->results.size(), state_->where}, "each result needs an output");
  if (state_->is_elementwise) return state_->map_each_element(outputs);
  const LinedUp s(*state_);
  Launches launches{s.job_for(s.trace())};
  s.write_outputs(launches, outputs, 0);
  s.run(launches);
}

void RowMap::backward(const std::vector<Tensor>& grads, const std::vector<Tensor>& gradients,
                      const std::vector<Tensor>& outputs) const {
  const LinedUp s(*state_);
  Launches launches = s.backward(grads, gradients);
  s.read_outputs(launches.job, outputs);
  s.run(launches);
}

void RowMap::forward_and_backward(const std::vector<Tensor>& outputs,
                                  const std::vector<Tensor>& grads,
                                  const std::vector<Tensor>& gradients) const {
  const LinedUp s(*state_);
  require({outputs.size() == s.results.size(), s.where}, "each result needs an output");
  Launches launches = s.backward(grads, gradients);
  s.write_outputs(launches, outputs, s.inputs.size());
  s.run(launches);
}

std::vector<int> RowMap::equal_gradients(const std::vector<Tensor>& grads) const {
  const LinedUp s(*state_);
  const RowGraph graph = s.derive(grads);
  std::vector<int> firsts;
  for (int i = 0; i < std::ssize(s.inputs); ++i) {
    const auto is_equal = [&](int other) {
      const Tensor &a = s.inputs[i].tensor, &b = s.inputs[other].tensor;
      return graph.results[i].node >= 0 && graph.results[i].node == graph.results[other].node &&
             a.dtype() == b.dtype() && s.described[i].is_row == s.described[other].is_row &&
             has_shape(a, b.shape());
    };
    int first = 0;
    while (first < i && !is_equal(first)) ++first;
    firsts.push_back(first);
  }
  return firsts;
}

}  // namespace kiln
