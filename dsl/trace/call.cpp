#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/trace/operands.h"
#include "dsl/trace/view.h"

namespace kiln::detail {

namespace {

/// A comparison of a value with a constant, as `value <= bound` or its negation.
struct Threshold {
  mlir::Value value;
  int64_t bound = 0;
  bool negated = true;
};

Threshold threshold_of(mlir::Value condition) {
  using enum arith::CmpIPredicate;
  auto compare = condition.getDefiningOp<arith::CmpIOp>();
  const std::optional<int64_t> bound = compare ? ir::constant_of(compare.getRhs()) : std::nullopt;
  if (!bound || compare.getPredicate() <= ne || *bound == std::numeric_limits<int64_t>::min())
    return {condition};
  const arith::CmpIPredicate kind = compare.getPredicate();
  return {compare.getLhs(), *bound - (kind == slt || kind == sge ? 1 : 0),
          kind == sgt || kind == sge};
}

}  // namespace

TracedCall::TracedCall(Trace& trace)
    : trace_(trace), arguments_(trace.options.arguments.begin(), trace.options.arguments.end()) {
  for (auto [parameter, argument] : llvm::zip(trace.options.parameters, arguments_)) {
    ArgumentType& type = signature.emplace_back(ArgumentType{.kind = argument.kind});
    if (argument.kind == Argument::Kind::tensor) {
      type.dtype = argument.tensor.dtype;
      type.rank = argument.tensor.rank;
      type.layout = classify(argument.tensor, trace.options.fixed_lengths);
    } else if (parameter.kind == Parameter::Kind::scalar) {
      type.kind = is_float(parameter.dtype) ? Argument::Kind::real : Argument::Kind::integer;
      type.dtype = parameter.dtype;
    } else {
      type.constant = argument;
    }
  }
}

Value TracedCall::fact(ir::Field field, int index, int axis, DType type, int64_t multiple) {
  return trace_.wrap(
      trace_.compute<ir::ArgumentOp>(trace_.type_of(type), field, index, axis, multiple), type);
}

Tensor TracedCall::describe_tensor(int index, const Values& shape, int resource) {
  const ArgumentType& type = signature[index];
  const TensorClass& layout = type.layout;
  const DType index_type = trace_.options.index_type;
  if (!layout.small && index_type == i32) throw NeedsWideIndices{};
  const int64_t run = 16 / size_of(type.dtype);
  Values extents, strides;
  for (int axis = 0; axis < type.rank; ++axis) {
    const bool unit = axis == layout.unit_axis;
    const int64_t multiple = unit && layout.aligned_extent ? run : 1;
    // The runtime checks an output's shape, so its extents are the very values that declared it.
    extents.push_back(shape.empty() ? fact(ir::Field::extent, index, axis, index_type, multiple)
                                    : assume_multiple(shape[axis], multiple));
    strides.push_back(
        unit ? Value(1)
             : fact(ir::Field::stride, index, axis, index_type, layout.aligned_strides ? run : 1));
    note_extent(extents.back());
  }
  const Value address =
      fact(ir::Field::address, index, 0, i64, layout.aligned_base ? 16 : size_of(type.dtype));
  return global_tensor(type.dtype, address, extents, strides, resource);
}

std::optional<Tensor> TracedCall::tensor(int index) {
  if (signature[index].kind != Argument::Kind::tensor) return std::nullopt;
  return describe_tensor(index, {}, index);
}

Value TracedCall::scalar(int index, const Argument& otherwise) {
  const DType type = signature[index].dtype;
  const DType held = is_float(type) ? signed_of_size(size_of(type)) : type;
  Value bits = fact(ir::Field::scalar, index, 0, held, 1);
  if (otherwise.kind != Argument::Kind::none) {
    const int64_t others =
        detail::evaluate(std::array{Expr{Expr::Op::scalar}}, 0,
                         trace_.options.parameters.subspan(index), {&otherwise, 1});
    const int spare = is_float(type) ? 64 - 8 * size_of(type) : 0;
    bits = where(fact(ir::Field::given, index, 0, i32, 1) != 0, bits,
                 cast(others << spare >> spare, held));
  }
  return is_float(type) ? bitcast(bits, type) : bits;
}

Tensor TracedCall::add_output(const Values& shape, DType type, bool in_place) {
  const int index = static_cast<int>(signature.size()), rank = static_cast<int>(shape.size());
  if (index == max_arguments || rank > max_rank)
    ir::fail(trace_.location, fmt::format("a kernel has at most {} arguments, of at most {} axes",
                                          max_arguments, max_rank));
  if (index == std::ssize(arguments_)) arguments_.emplace_back();
  Argument& argument = arguments_[index];
  if (argument.kind != Argument::Kind::tensor || argument.tensor.dtype != type ||
      argument.tensor.rank != rank) {
    Shape extents;
    for (const Value& extent : shape) extents.push_back(std::max<int64_t>(0, evaluate(extent)));
    argument = row_major(nullptr, type, extents);
  }
  signature.push_back({.kind = Argument::Kind::tensor,
                       .dtype = type,
                       .rank = rank,
                       .layout = classify(argument.tensor, trace_.options.fixed_lengths),
                       .written = true,
                       .may_alias = in_place});
  trace_.emit_on_host<ir::OutputOp>(name_of(type), trace_.get(shape));
  return outputs.emplace_back(Output{describe_tensor(index, shape, index), trace_.location}).tensor;
}

Tensor TracedCall::add_workspace(const Values& shape, DType type, bool zeroed) {
  if (workspaces_ == max_workspaces)
    ir::fail(trace_.location, fmt::format("a kernel has at most {} workspaces", max_workspaces));
  Values strides(shape.size(), 1);
  Value count = cast(1, i64);
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (axis + 1 < shape.size()) strides[axis] = strides[axis + 1] * shape[axis + 1];
    count = count * shape[axis];
    note_extent(shape[axis]);
  }
  if (trace_.options.index_type == i32) {
    if (can_decide(count) && !holds(count < ir::small_limit)) throw NeedsWideIndices{};
    if (!can_decide(count)) require(count < ir::small_limit, "the workspace has too many elements");
  }
  const mlir::Value address = trace_.emit_on_host<ir::WorkspaceOp>(
      trace_.type_of(i64), trace_.get(count * size_of(type)), zeroed);
  return global_tensor(type, trace_.wrap(address, i64), shape, strides,
                       max_arguments + workspaces_++);
}

void TracedCall::note_written(int argument) {
  if (argument < std::ssize(signature)) signature[argument].written = true;
}

std::string TracedCall::describe_inputs() const {
  std::vector<std::string> inputs;
  for (auto [parameter, argument] : llvm::zip(trace_.options.parameters, arguments_))
    if (argument.kind == Argument::Kind::tensor)
      inputs.push_back(parameter.name + " is " + describe(argument.tensor));
  return inputs.empty() ? "" : fmt::format("\n  {}", fmt::join(inputs, ", "));
}

void TracedCall::note_extent(const Value& extent) {
  if (trace_.options.index_type == i64 && !holds(extent < ir::small_limit))
    trace_.program->removeAttr(ir::short_axes_attribute);
}

bool TracedCall::can_decide(const Value& value) {
  if (Trace::literal(value)) return true;
  const std::function<bool(mlir::Value)> visit = [&](mlir::Value part) {
    if (!trace_.is_host(part)) return false;
    if (const auto found = from_arguments_.find(part); found != from_arguments_.end())
      return found->second;
    mlir::Operation* op = part.getDefiningOp();
    const bool answer =
        !llvm::isa<ir::QueryOp, ir::WorkspaceOp>(op) && llvm::all_of(op->getOperands(), visit);
    return from_arguments_[part] = answer;
  };
  return visit(trace_.peek(value));
}

int64_t TracedCall::evaluate(const Value& value) {
  if (const std::optional<int64_t> known = constant_of(value)) return *known;
  const ExprId id = expressions_.of(trace_.peek(value));
  return detail::evaluate(expression_list_, id, trace_.options.parameters, arguments_);
}

std::optional<bool> TracedCall::implied(mlir::Value condition) const {
  const Threshold test = threshold_of(condition);
  const Interval known = known_.lookup(test.value);
  if (known.high <= test.bound) return !test.negated;
  if (known.low > test.bound) return test.negated;
  return std::nullopt;
}

void TracedCall::learn(mlir::Value condition, bool answer) {
  const Threshold test = threshold_of(condition);
  Interval& known = known_[test.value];
  if (answer == test.negated)
    known.low = test.bound + 1;
  else
    known.high = test.bound;
}

bool TracedCall::decide(const Value& condition, bool choice) {
  if (const std::optional<int64_t> known = constant_of(condition)) return *known != 0;
  if (const std::optional<bool> known = implied(trace_.peek(condition))) return *known;
  const std::vector<bool>& forced = trace_.options.forced;
  const bool answer =
      choice && choices.size() < forced.size() ? forced[choices.size()] : evaluate(condition) != 0;
  if (choice) choices.push_back(answer);
  learn(trace_.peek(condition), answer);
  trace_.emit_on_host<ir::GuardOp>(trace_.get(answer ? condition : !condition));
  return answer;
}

void unite_resources(ir::ProgramOp program, std::span<const ArgumentType> signature) {
  const auto alike = [](const ArgumentType& a, const ArgumentType& b) {
    return a.kind == b.kind && a.dtype == b.dtype && a.rank == b.rank;
  };
  program.walk([&](ir::GlobalOp tensor) {
    if (tensor.getResource() >= signature.size()) return;
    const ArgumentType& own = signature[tensor.getResource()];
    const auto found = llvm::find_if(
        signature, [&](const ArgumentType& type) { return type.may_alias && alike(type, own); });
    if (found != signature.end() && (own.may_alias || !own.written))
      tensor.setResource(found - signature.begin());
  });
  const auto tensors = ir::collect<ir::GlobalOp>(program);
  if (llvm::none_of(tensors,
                    [](ir::GlobalOp op) { return op.getResource() == addressed_resource; }))
    return;
  llvm::DenseSet<uint32_t> escaped;
  program.walk([&](ir::AddressOp address) {
    if (ir::GlobalOp tensor = ir::Access(address.getWindow()).global)
      escaped.insert(tensor.getResource());
  });
  for (ir::GlobalOp tensor : tensors)
    if (escaped.contains(tensor.getResource())) tensor.setResource(addressed_resource);
}

}  // namespace kiln::detail
