// Traces a row function, and turns its operations into a `RowGraph`.

#include "compiler/ir/math.h"
#include "dsl/core/host.h"
#include "dsl/core/shape.h"
#include "dsl/trace/row_sums.h"
#include "dsl/trace/row_trace.h"
#include "llvm/ADT/ScopeExit.h"

namespace kiln::detail {

namespace {

using Kind = RowGraph::Kind;
using Inputs = std::vector<RowGraph::Input>;

Values placeholders(RowTrace& row, const Inputs& inputs) {
  Values values;
  for (const RowGraph::Input& input : inputs) {
    const Shape shape = input.is_row ? Shape{row.extent} : Shape();
    values.push_back(input.type ? placeholder(*input.type, shape) : Value());
    row.inputs.push_back(input.type ? tracing().get(values.back()) : mlir::Value());
  }
  return values;
}

/// The gradients of the inputs, and then the function's results.
Values derive(RowTrace& row, const TileFunction& function, const Values& given, const Values& grads,
              const Inputs& inputs, Location where) {
  const Vjp derived = vjp(function, given, {}, where);
  row.last_forward = &tracing().builder.getInsertionBlock()->back();
  Values results;
  for (auto [gradient, input] : llvm::zip(derived.pullback(grads), inputs))
    results.push_back(gradient.defined() && !input.varies ? sum(gradient) : gradient);
  llvm::append_range(results, derived.results);
  return results;
}

mlir::OwningOpRef<ir::LaunchOp> trace_row(RowTrace& row, const TileFunction& function,
                                          const Inputs& inputs, const Inputs& gradients,
                                          Location where) {
  RowTrace* outer = std::exchange(RowTrace::active, &row);
  const llvm::scope_exit restore([&] { RowTrace::active = outer; });
  const auto body = [&] {
    const Values given = placeholders(row, inputs), grads = placeholders(row, gradients);
    for (const Value& result :
         gradients.empty() ? function(given) : derive(row, function, given, grads, inputs, where)) {
      if (!result.defined() && gradients.empty()) refuse_at(where, "a result is undefined");
      row.results.push_back(result.defined() ? tracing().get(result) : mlir::Value());
      row.result_types.push_back(result.defined() ? result.dtype() : f32);
    }
  };
  return rehearse(body, where);
}

/// Two traces on different extents must differ in their types alone.
void check_alike(ir::LaunchOp first, ir::LaunchOp second, Location where) {
  constexpr const char* message =
      "a row function cannot use its row's extent as a C++ number\n"
      "  write row_length(x), or mean(x)";
  const auto outer_operands = [](ir::LaunchOp launch, mlir::Operation& op) {
    return llvm::to_vector(llvm::make_filter_range(op.getOperands(), [&](mlir::Value value) {
      return value.getParentBlock() != launch.getBody();
    }));
  };
  for (auto [a, b] : llvm::zip(*first.getBody(), *second.getBody()))
    if (a.getName() != b.getName() || outer_operands(first, a) != outer_operands(second, b))
      ir::fail(a.getLoc(), message);
  if (llvm::range_size(*first.getBody()) != llvm::range_size(*second.getBody()))
    refuse_at(where, message);
}

/// Repeats an operation on operands of any shapes that broadcast together.
mlir::Operation* repeat(mlir::Operation* op, const Values& operands) {
  Trace& trace = tracing();
  trace.location = op->getLoc();
  const Shape shape = common_shape(operands, "a row function");
  Values stretched;
  for (const Value& operand : operands) stretched.push_back(broadcast_to(operand, shape));
  const auto inputs = trace.get(stretched);
  mlir::Operation* copy = trace.builder.clone(*op);
  copy->setOperands(inputs);
  for (mlir::Value result : copy->getResults()) {
    const mlir::Type element = mlir::getElementTypeOrSelf(result);
    result.setType(shape.empty() ? element : mlir::RankedTensorType::get(shape, element));
  }
  return copy;
}

Combiner combiner_of(ir::ReduceOp op) {
  return [body = op.getBody()](const Values& a, const Values& b) {
    llvm::DenseMap<mlir::Value, Value> known{{body->getArgument(0), a[0]},
                                             {body->getArgument(1), b[0]}};
    const auto operands_of = [&](mlir::Operation& inner) {
      Values operands;
      for (const mlir::Value operand : inner.getOperands())
        operands.push_back(known.contains(operand) ? known.at(operand) : wrapped(operand));
      return operands;
    };
    for (mlir::Operation& inner : body->without_terminator())
      for (auto [own, copy] :
           llvm::zip(inner.getResults(), repeat(&inner, operands_of(inner))->getResults()))
        known.try_emplace(own, wrapped(copy));
    return operands_of(body->back());
  };
}

class Importer {
 public:
  Importer(RowGraph& graph, const RowTrace& row, const Inputs& inputs)
      : graph_(graph), row_(row), sums_(graph, row.length) {
    for (auto [input, value] : llvm::zip(inputs, row.inputs)) {
      if (value) nodes_[value] = static_cast<int>(graph.nodes.size());
      graph.nodes.push_back({.kind = Kind::input, .varies = input.varies});
    }
  }

  void import(mlir::Operation* op) {
    for (const mlir::Value result : op->getResults())
      if (const Shape shape = ir::is_tile(result) ? ir::shape_of(result).vec() : Shape{1};
          shape != Shape{1} && shape != Shape{row_.extent})
        refuse(op);
    if (auto check = llvm::dyn_cast<ir::CheckOp>(op)) return import_check(check);
    if (!mlir::isMemoryEffectFree(op)) refuse(op);
    for (const mlir::OpResult result : op->getResults()) {
      if (nodes_.contains(result)) continue;
      const int node = with_statistic(result, node_for(op, result.getResultNumber()));
      nodes_[result] = node;
    }
    if (op == row_.last_forward) sums_.start_gradient();
  }

  /// A value from outside the function is a node with no operands.
  int node_of(mlir::Value value) {
    const auto [place, is_new] = nodes_.try_emplace(value, graph_.nodes.size());
    if (is_new)
      graph_.nodes.push_back({.apply = [value](const Values&) { return wrapped(value); }});
    return place->second;
  }

 private:
  [[noreturn]] static void refuse(mlir::Operation* op) {
    const bool is_access = llvm::isa<ir::GlobalOp, ir::AllocOp>(op);
    ir::fail(op->getLoc(),
             is_access ? "a row function cannot touch memory\n  make the tensor one of its inputs"
                       : "a row function can only work on each element, and reduce whole rows\n"
                         "  for anything else, use for_rows");
  }

  std::vector<int> operands_of(mlir::Operation* op) {
    std::vector<int> operands;
    for (const mlir::Value operand : op->getOperands()) operands.push_back(node_of(operand));
    return operands;
  }

  int node_for(mlir::Operation* op, unsigned number) {
    const std::vector<int> operands = operands_of(op);
    if (llvm::isa<ir::SplatOp, ir::BroadcastOp, ir::ItemOp, mlir::UnrealizedConversionCastOp>(op))
      return operands[0];
    if (llvm::isa<ir::IotaOp>(op) && ir::shape_of(op->getResult(0))[0] > 1) {
      if (column_ < 0) column_ = sums_.append({.kind = Kind::column, .varies = true});
      return column_;
    }
    if (auto reduction = llvm::dyn_cast<ir::ReduceOp>(op)) return node_for(reduction, operands);
    if (!op->hasTrait<mlir::OpTrait::Elementwise>() && !llvm::isa<ir::WrapOp, ir::AssumeOp>(op))
      refuse(op);
    if (!op->hasAttr(ir::rounding_attribute)) {
      if (llvm::isa<arith::AddFOp>(op)) return sums_.arithmetic(Kind::add, operands);
      if (llvm::isa<arith::SubFOp>(op)) return sums_.arithmetic(Kind::subtract, operands);
      if (llvm::isa<arith::MulFOp>(op)) return sums_.arithmetic(Kind::multiply, operands);
      if (llvm::isa<arith::NegFOp>(op)) return sums_.arithmetic(Kind::negate, operands);
    }
    const auto [place, is_new] = maps_.try_emplace(
        {op->getName().getAsOpaquePointer(), op->getAttrDictionary().getAsOpaquePointer(),
         mlir::getElementTypeOrSelf(op->getResult(number)).getAsOpaquePointer(), number, operands});
    const auto apply = [=](const Values& v) { return wrapped(repeat(op, v)->getResult(number)); };
    const Kind kind = llvm::isa<arith::SelectOp>(op) ? Kind::select : Kind::map;
    if (is_new) place->second = sums_.append({.kind = kind, .operands = operands, .apply = apply});
    return place->second;
  }

  int node_for(ir::ReduceOp op, const std::vector<int>& operands) {
    llvm::SetVector<mlir::Value> captured;
    mlir::getUsedValuesDefinedAbove(op.getRegion(), captured);
    if (op.getNumResults() > 1 ||
        llvm::any_of(captured, [&](mlir::Value v) { return v.getParentBlock() == op->getBlock(); }))
      ir::fail(op.getLoc(),
               "in a row function, `reduce` takes one row, and captures only constants");
    if (llvm::isa_and_present<arith::AddFOp>(plain_combiner(op))) return sums_.sum(operands[0]);
    return sums_.append({.kind = Kind::reduce, .operands = operands, .combine = combiner_of(op)});
  }

  int with_statistic(mlir::Value value, int traced) {
    const auto found = row_.statistics.find(value);
    if (found == row_.statistics.end()) return traced;
    const RowTrace::Statistic& statistic = found->second;
    std::vector<int> operands;
    for (const mlir::Value operand : statistic.operands) operands.push_back(node_of(operand));
    if (statistic.kind == Kind::mean) return sums_.mean(operands[0]);
    if (statistic.kind == Kind::pick) operands.push_back(traced);
    return sums_.statistic(statistic.kind, operands, statistic.math);
  }

  void import_check(ir::CheckOp op) {
    const std::vector<int> operands = operands_of(op);
    if (llvm::any_of(operands, [&](int node) { return graph_.nodes[node].varies; }))
      ir::fail(op.getLoc(),
               "in a row function, `check` takes one condition for each row\n"
               "  `all` gives one");
    graph_.checks.push_back({operands, [op](const Values& v) { repeat(op, v); }});
  }

  RowGraph& graph_;
  const RowTrace& row_;
  RowSums sums_;
  llvm::DenseMap<mlir::Value, int> nodes_;
  /// Equal operations are one node: by name, attributes, type, result and operands.
  std::map<std::tuple<const void*, const void*, const void*, unsigned, std::vector<int>>, int>
      maps_;
  int column_ = -1;
};

}  // namespace

RowGraph::RowGraph(const TileFunction& function, const Inputs& inputs, const Inputs& gradients,
                   const Value& length, Location where) {
  RowTrace row(101, length), other(202, length);
  const auto traced = std::make_shared<mlir::OwningOpRef<ir::LaunchOp>>(
      trace_row(row, function, inputs, gradients, where));
  operations = traced;
  Inputs all = inputs;
  llvm::append_range(all, gradients);
  Importer importer(*this, row, all);
  for (mlir::Operation& op : *(*traced)->getBody()) importer.import(&op);
  check_alike(**traced, *trace_row(other, function, inputs, gradients, where), where);
  for (auto [value, type] : llvm::zip(row.results, row.result_types))
    results.push_back(
        value ? Result{importer.node_of(value), type, ir::product(ir::shape_of(value)) > 1}
              : Result{});
}

}  // namespace kiln::detail
