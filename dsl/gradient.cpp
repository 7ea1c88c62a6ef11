// `vjp` lets the function trace as usual, and then walks its operations backward.
//
// A value that needs a rule of its own passes through a mark, an operation that changes nothing.
// So do the inputs, which keeps them apart from captures of the same values. `Trace::finish`
// removes the marks.

#include "dsl/gradient.h"

#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/threads.h"
#include "dsl/trace/derivatives.h"
#include "dsl/trace/view.h"
#include "llvm/ADT/ScopeExit.h"

namespace kiln {

using namespace detail;

namespace {

using MarkOp = mlir::UnrealizedConversionCastOp;

bool has_gradient(const Value& x) { return x.defined() && is_float(x.dtype()); }

Value marked(const Value& x, const Trace::Mark& mark) {
  Trace& trace = tracing();
  const mlir::Value source = trace.get(x);
  auto op = trace.emit<MarkOp>(source.getType(), source);
  op->setAttr(Trace::Mark::attribute, trace.builder.getUnitAttr());
  trace.marks.erase(op);
  trace.marks.try_emplace(op, mark);
  return trace.wrap(op.getResult(0), x.dtype());
}

const Trace::Mark* mark_of(mlir::Operation* op) {
  return op->hasAttr(Trace::Mark::attribute) ? &tracing().marks.find(op)->second : nullptr;
}

/// The operations of one call of a function, and those of their values that have a gradient.
class Tape {
 public:
  Tape(const TileFunction& function, const Values& inputs, std::vector<LoadedGradient> loaded,
       Location where)
      : loaded_(std::move(loaded)) {
    Trace& trace = Trace::in_launch(where, "vjp");
    for (const LoadedGradient& pair : loaded_) check_layout(pair);
    const auto same = [](const Value& gradient, const Values&, const Value&) {
      return Values{gradient};
    };
    for (const Value& input : inputs) {
      inputs_.push_back(has_gradient(input) ? marked(input, {{cast(input, input.dtype())}, same})
                                            : input);
      if (has_gradient(input)) active_.insert(trace.get(inputs_.back()));
    }
    mlir::Block* block = trace.builder.getInsertionBlock();
    mlir::Operation* before = block->empty() ? nullptr : &block->back();
    {
      ++trace.open_tapes;
      const llvm::scope_exit close([&] { --trace.open_tapes; });
      for (const Value& result : function(inputs_)) results.push_back(cast(result, result.dtype()));
    }
    if (Trace::at(where).builder.getInsertionBlock() != block)
      reject("vjp: the function cannot leave a loop that is outside it");
    for (mlir::Operation& op :
         llvm::make_range(before ? ++before->getIterator() : block->begin(), block->end()))
      record(&op);
  }

  Values pull(const Values& given, Location where) const {
    Trace& trace = Trace::in_launch(where, "a pullback");
    if (given.size() != results.size())
      reject("the pullback needs a gradient for each of {} results, and got {}", results.size(),
             given.size());
    Gradients gradients;
    for (auto [result, gradient] : llvm::zip(results, given)) {
      if (!gradient.defined() || !is_float(result.dtype())) continue;
      broadcast_to(gradient, result.shape());
      add(gradients, trace.get(result), {cast(gradient, working_type(result.dtype()))});
    }
    for (mlir::Operation* op : llvm::reverse(operations_)) {
      for (const mlir::Value result : op->getResults()) {
        const auto found = gradients.find(result);
        if (found == gradients.end()) continue;
        trace.location = op->getLoc();
        pull_through(op, Cotangent(found->second), gradients);
      }
    }
    Trace::at(where);
    Values found;
    for (const Value& input : inputs_) {
      found.emplace_back();
      if (!has_gradient(input)) continue;
      const Cotangent total = gradients.lookup(trace.get(input));
      found.back() = full(input.shape(), total.value.defined() ? total.masked() : 0,
                          working_type(input.dtype()));
    }
    return found;
  }

  Values results;

 private:
  using Gradients = llvm::DenseMap<mlir::Value, Cotangent>;

  static void check_layout(const LoadedGradient& pair) {
    Trace& trace = tracing();
    const TensorState& input = pair.input.state();
    if (!input.is_global() || input.resource >= std::ssize(trace.options.parameters) ||
        !is_float(input.dtype))
      reject("vjp: a loaded tensor has a gradient only if it is an input that holds floats");
    const Tensor whole = *trace.call.tensor(input.resource), &gradient = pair.gradient;
    if (working_type(gradient.dtype()) != gradient.dtype() || !is_float(gradient.dtype()))
      reject("vjp: a loaded tensor's gradient holds f32 or f64, not {}", name_of(gradient.dtype()));
    Value alike = whole.rank() == gradient.rank();
    for (int axis = 0; axis < whole.rank() && whole.rank() == gradient.rank(); ++axis)
      alike = alike && whole.dim(axis) == gradient.dim(axis) &&
              (whole.dim(axis) <= 1 || whole.stride(axis) == gradient.stride(axis));
    require(alike, "a loaded tensor and its gradient must have the same shape and strides");
  }

  const LoadedGradient* loaded_by(mlir::Value value) const {
    auto global = value.getDefiningOp<ir::GlobalOp>();
    const auto found = llvm::find_if(loaded_, [&](const LoadedGradient& pair) {
      return global && std::cmp_equal(global.getResource(), pair.input.state().resource);
    });
    return found == loaded_.end() ? nullptr : &*found;
  }

  /// Integers are active too if they hold a float's bits, so that `pull` refuses what they become.
  void record(mlir::Operation* op) {
    const auto is_active = [&](mlir::Value value) {
      return active_.contains(value) || loaded_by(value);
    };
    if (const Trace::Mark* mark = mark_of(op)) {
      if (mark->is_custom && is_active(op->getOperand(0)))
        ir::fail(op,
                 "custom_gradient: the function captures a value that has a gradient\n"
                 "  pass it as an input");
      if (llvm::none_of(tracing().get(mark->inputs), is_active)) return;
    } else {
      bool uses_active = false, writes = false;
      op->walk([&](mlir::Operation* inner) {
        uses_active |= llvm::any_of(inner->getOperands(), is_active);
        writes |=
            llvm::isa<ir::StoreOp, ir::AtomicOp, ir::CopyOp, ir::TmemStoreOp, ir::PtxOp>(inner);
      });
      if (!uses_active ||
          llvm::isa<arith::CmpFOp, arith::CmpIOp, arith::FPToSIOp, arith::FPToUIOp>(op))
        return;
      if (writes) refuse_derivative(op);
    }
    active_.insert_range(op->getResults());
    operations_.push_back(op);
  }

  void add(Gradients& gradients, mlir::Value value, const Cotangent& term) const {
    if (!term.value.defined() || !active_.contains(value)) return;
    const Cotangent total = gradients[value] + term;
    gradients[value] = total;
  }

  void pull_through(mlir::Operation* op, const Cotangent& gradient, Gradients& gradients) const {
    if (auto load = llvm::dyn_cast<ir::LoadOp>(op)) return add_to_memory(load, gradient);
    if (mark_of(op)) return pull_through_mark(op, gradient, gradients);
    if (op->getNumOperands() == 0 || op->getNumResults() > 1) refuse_derivative(op);
    for (auto [operand, term] : llvm::zip(op->getOperands(), pull_back(op, gradient)))
      add(gradients, operand, term);
  }

  void pull_through_mark(mlir::Operation* op, const Cotangent& gradient,
                         Gradients& gradients) const {
    const Trace::Mark mark = *mark_of(op);  // A copy, since its rule may add marks.
    const Value result = wrapped(op->getResult(0));
    if (!mark.is_custom) {
      const Value term = mark.rule(gradient.value, mark.inputs, result)[0];
      return add(gradients, tracing().get(mark.inputs[0]),
                 {term, gradient.conditions, gradient.scale});
    }
    // An author's rule may move elements, so no condition can wait.
    const Values terms =
        mark.rule(broadcast_to(gradient.masked(), result.shape()), mark.inputs, result);
    tracing().location = op->getLoc();
    if (terms.size() != mark.inputs.size())
      reject("custom_gradient: the rule must give {} gradients, not {}", mark.inputs.size(),
             terms.size());
    for (auto [input, term] : llvm::zip(mark.inputs, terms)) {
      if (!term.defined() || !has_gradient(input)) continue;
      const Cotangent typed{cast(term, working_type(input.dtype()))};
      add(gradients, tracing().get(input),
          typed.summed(common_shape({input, term}, "custom_gradient"), input.shape()));
    }
  }

  /// Adds to the elements that `load` read, but in the gradient's tensor.
  void add_to_memory(ir::LoadOp load, const Cotangent& gradient) const {
    Trace& trace = tracing();
    auto window = load.getWindow().getDefiningOp<ir::WindowOp>();
    const LoadedGradient* pair = loaded_by(window.getRoot());
    if (!pair || active_.contains(load.getPadding())) refuse_derivative(load);
    const Tensor& to = pair->gradient;
    const mlir::Type element = trace.type_of(to.dtype());
    const auto tile = window.getType().getTile().clone(element);
    auto from = window.getRoot().getDefiningOp<ir::GlobalOp>();
    const Value offset =
        (wrapped(from.getAddress()) - pair->input.state().address) / size_of(pair->input.dtype());
    const mlir::Value root = trace.emit<ir::GlobalOp>(
        trace.builder.getType<ir::MemoryType>(element, from.getType().getRank()),
        trace.get(address_of(to) + offset * size_of(to.dtype())), from.getExtents(),
        from.getStrides(), to.state().resource);
    auto place = llvm::cast<ir::WindowOp>(trace.builder.clone(*window));
    place.getRootMutable().assign(root);
    place.setAligned(false);
    place.getResult().setType(trace.builder.getType<ir::WindowType>(tile));
    const mlir::Value terms = trace.get(full(tile.getShape().vec(), gradient.masked(), to.dtype()));
    trace.call.note_written(to.state().resource);
    trace.emit<ir::AtomicOp>(terms.getType(), place, load.getIndices(), load.getMask(), terms,
                             mlir::Value(), ir::Update::add, ir::Ordering::relaxed, ir::Reach::gpu,
                             load.getIndexAxes());
  }

  std::vector<LoadedGradient> loaded_;
  Values inputs_;
  std::vector<mlir::Operation*> operations_;
  llvm::DenseSet<mlir::Value> active_;
};

}  // namespace

Vjp vjp(const TileFunction& function, const Values& inputs,
        const std::vector<LoadedGradient>& loaded, Location where) {
  const auto tape = std::make_shared<const Tape>(function, inputs, loaded, where);
  return {tape->results, [tape, where](const Values& given) { return tape->pull(given, where); }};
}

Value stop_gradient(const Operand& x) {
  return Trace::at(x.where).open_tapes == 0 || Trace::literal(x) ? Value(x) : marked(x, {});
}

Value custom_gradient(const std::function<Value(const Values&)>& function, const Values& inputs,
                      const GradientRule& rule, Location where) {
  if (Trace::at(where).open_tapes == 0) return function(inputs);
  Values typed, constants;
  for (const Value& input : inputs) {
    typed.push_back(cast(input, input.dtype()));
    constants.push_back(stop_gradient(input));
  }
  const Value result = function(constants);
  Trace::at(where);
  return marked(result, {typed, rule, true});
}

Value detail::with_slope(const std::function<Value(const Value&)>& function, const Operand& x,
                         const Slope& slope) {
  if (Trace::at(x.where).open_tapes == 0 || Trace::literal(x)) return function(x);
  const auto rule = [slope](const Value& gradient, const Values& inputs, const Value& result) {
    const DType type = working_type(inputs[0].dtype());
    return Values{slope(cast(gradient, type), cast(inputs[0], type), cast(result, type))};
  };
  return is_float(x.dtype()) ? marked(function(stop_gradient(x)), {{x}, rule}) : function(x);
}

bool is_nonlinear(const std::function<Value(const Value&)>& function, const Shape& shape,
                  Location where) {
  bool found = false;
  const auto body = [&] {
    Trace& trace = tracing();
    const Value x = placeholder(f32, shape);
    const Vjp derived =
        vjp([&](const Values& v) { return Values{function(v[0])}; }, {x}, {}, where);
    const mlir::Value slope = trace.get(derived.pullback({1})[0]);
    llvm::DenseSet<mlir::Value> varying{trace.get(x)};
    for (mlir::Operation& op : *trace.builder.getInsertionBlock())
      if (llvm::any_of(op.getOperands(), [&](mlir::Value v) { return varying.contains(v); }))
        varying.insert_range(op.getResults());
    found = varying.contains(slope);
  };
  rehearse(body, where);
  return found;
}

}  // namespace kiln
