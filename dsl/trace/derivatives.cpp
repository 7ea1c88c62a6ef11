#include "dsl/trace/derivatives.h"

#include <numbers>

#include "compiler/ir/math.h"
#include "dsl/core/host.h"
#include "dsl/core/reduce.h"
#include "dsl/core/shape.h"
#include "dsl/mma.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln::detail {

namespace {

namespace math = mlir::math;
using Cotangents = std::vector<Cotangent>;

/// Before it was broadcast, so that work on it is not repeated for each copy.
mlir::Value source_of(mlir::Value value) {
  while (llvm::isa_and_present<ir::SplatOp, ir::BroadcastOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

Value unstretched(mlir::Value value) {
  const Value x = wrapped(source_of(value));
  return cast(x, working_type(x.dtype()));
}

/// `so_far` times a constant, if that is moderate, so that putting it off takes no gradient out of
/// range.
std::optional<double> constant_factor(mlir::Value value, double so_far) {
  llvm::APFloat number(0.0);
  if (!matchPattern(source_of(value), mlir::m_ConstantFloat(&number))) return std::nullopt;
  const double product = number.convertToDouble() * so_far;
  return std::abs(product) > 0x1p-10 && std::abs(product) < 0x1p10 ? std::optional(product)
                                                                   : std::nullopt;
}

bool is_identical(const Value& a, const Value& b) {
  const auto bare = [](const Value& x) {
    mlir::Value value = tracing().get(x);
    while (ir::product(x.shape()) == 1 &&
           llvm::isa_and_present<ir::SplatOp, ir::ReshapeOp, ir::ItemOp>(value.getDefiningOp()))
      value = value.getDefiningOp()->getOperand(0);
    return value;
  };
  return bare(a) == bare(b);
}

Value all_of(const Values& conditions) {
  return std::accumulate(conditions.begin() + 1, conditions.end(), conditions[0],
                         [](const Value& a, const Value& b) { return a && b; });
}

Value sign_of(const Value& x) { return cast(x > 0, x.dtype()) - cast(x < 0, x.dtype()); }

/// The derivative of an approximate operation is approximate too.
Value quotient(mlir::Operation* op, const Value& a, const Value& b) {
  const auto rounding = op->getAttrOfType<mlir::StringAttr>(ir::rounding_attribute);
  return rounding && rounding == "approximate" ? divide(a, b, fast) : a / b;
}

/// Of the smooth operations on elements; empty for any other.
Values smooth_rule(mlir::Operation* op, const Value& g, const Values& x, const Value& y) {
  using std::numbers::ln2;
  const Value &a = x.front(), &b = x.size() > 1 ? x[1] : a;
  const auto over = [&](const Value& divisor) { return quotient(op, g, divisor); };
  return llvm::TypeSwitch<mlir::Operation*, Values>(op)
      .Case<arith::ExtFOp, arith::TruncFOp, ir::Tf32Op, ir::ArrangeOp>(
          [&](auto) { return Values{cast(g, a.dtype())}; })
      .Case([&](arith::AddFOp) { return Values{g, g}; })
      .Case([&](arith::SubFOp) { return Values{g, -g}; })
      .Case([&](arith::NegFOp) { return Values{-g}; })
      .Case([&](arith::MulFOp) {
        return op->getOperand(0) == op->getOperand(1) ? Values{2 * g * a, {}}
                                                      : Values{g * b, g * a};
      })
      .Case([&](math::FmaOp) { return Values{g * b, g * a, g}; })
      .Case([&](arith::DivFOp) { return Values{over(b), -(over(b) * y)}; })
      .Case([&](arith::RemFOp) { return Values{g, -g * round((a - y) / b)}; })
      .Case([&](math::AbsFOp) { return Values{g * sign_of(a)}; })
      .Case([&](math::CopySignOp) { return Values{g * sign_of(a) * sign_of(y), {}}; })
      .Case<math::FloorOp, math::CeilOp, math::RoundEvenOp>([](auto) { return Values(1); })
      .Case([&](math::SqrtOp) { return Values{over(2 * y)}; })
      .Case([&](math::RsqrtOp) { return Values{-0.5 * g * y * y * y}; })
      .Case([&](math::ExpOp) { return Values{g * y}; })
      .Case([&](math::Exp2Op) { return Values{g * ln2 * y}; })
      .Case([&](math::ExpM1Op) { return Values{g * (y + 1)}; })
      .Case([&](math::LogOp) { return Values{over(a)}; })
      .Case([&](math::Log2Op) { return Values{over(a * ln2)}; })
      .Case([&](math::Log1pOp) { return Values{over(a + 1)}; })
      .Case([&](math::SinOp) { return Values{g * cos(a)}; })
      .Case([&](math::CosOp) { return Values{-g * sin(a)}; })
      .Case([&](math::TanOp) { return Values{g * (1 + y * y)}; })
      .Case([&](math::SinhOp) { return Values{g * cosh(a)}; })
      .Case([&](math::CoshOp) { return Values{g * sinh(a)}; })
      .Case([&](math::TanhOp) { return Values{g * (1 - y * y)}; })
      .Case([&](math::ErfOp) { return Values{g * (2 * std::numbers::inv_sqrtpi) * exp(-a * a)}; })
      .Case([&](math::PowFOp) {
        return Values{g * where(b == 0, 0, b * pow(a, b - 1)),
                      g * where(a == 0 && b >= 0, 0, y * log(a))};
      })
      .Case([&](math::Atan2Op) {
        const Value squares = a * a + b * b, scaled = where(squares == 0, 0, g / squares);
        return Values{scaled * b, -scaled * a};
      })
      .Default(Values());
}

/// Equal operands share the gradient. Where NaN is skipped, the first takes it, as in `torch.fmax`.
Cotangents extremum_rule(mlir::Operation* op, const Cotangent& g, const Value& a, const Value& b) {
  const bool greatest = llvm::isa<arith::MaximumFOp, arith::MaxNumFOp>(op);
  const auto loses = [&](const Value& x, const Value& y) { return greatest ? x < y : x > y; };
  if (llvm::isa<arith::MaxNumFOp, arith::MinNumFOp>(op)) {
    const Value second = loses(a, b) || (isnan(a) && !isnan(b));
    return {g.only(!second), g.only(second)};
  }
  const Cotangent shared{where(a == b, 0.5 * g.value, g.value), g.conditions, g.scale};
  return {shared.only(!loses(a, b)), shared.only(!loses(b, a))};
}

Cotangent reduce_rule(ir::ReduceOp op, const Cotangent& g) {
  const mlir::Operation* combiner = plain_combiner(op);
  if (llvm::isa_and_present<arith::AddFOp>(combiner)) return g;
  const Value x = wrapped(op.getSources()[0]), y = wrapped(op.getResult(0));
  const int axis = static_cast<int>(op.getAxis());
  const auto count = [&](const Value& flags) {
    return sum(cast(flags, x.dtype()), axis, keep_dims);
  };
  if (llvm::isa_and_present<arith::MulFOp>(combiner)) {
    const Value is_zero = x == 0, factor = where(is_zero, 1, x);
    const Value others = prod(factor, axis, keep_dims) / factor;
    return Cotangent{g.value * others, g.conditions}.only(count(is_zero) ==
                                                          cast(is_zero, x.dtype()));
  }
  if (!llvm::isa_and_present<arith::MaximumFOp, arith::MinimumFOp, arith::MaxNumFOp,
                             arith::MinNumFOp>(combiner))
    refuse_derivative(op);
  // Equal extremes share it, and one that is NaN gives NaN to all.
  const Value is_extreme = x == y;
  return Cotangent{where(isnan(y), y, g.value / count(is_extreme)), g.conditions}.only(is_extreme ||
                                                                                       isnan(y));
}

Cotangents product_rule(ir::MmaOp op, const Cotangent& g) {
  if (op.getAsync() || op.getPositions() || !op.getScales().empty() || op.getKeep())
    refuse_derivative(op);
  Trace& trace = tracing();
  const DType given = *dtype_named(op.getDtype());
  const DType type = is_fp8(given) ? bf16 : given;  // A gradient needs more range than fp8 has.
  const auto transposed = [&](mlir::Value operand) {
    if (auto window = llvm::dyn_cast<ir::WindowType>(operand.getType()))
      operand = trace.emit<ir::LoadOp>(window.getTile(), operand, mlir::ValueRange(), mlir::Value(),
                                       mlir::Value());
    const Value tile = wrapped(operand);
    return transpose(cast(is_float(tile.dtype()) ? tile : bitcast(tile, given), type));
  };
  const Value wide = broadcast_to(g.masked(), ir::shape_of(op.getResult()).vec());
  // A gradient that was loaded in the operands' type can then stay in shared memory.
  auto widening = trace.get(wide).getDefiningOp<arith::ExtFOp>();
  const Value of_product = cast(widening ? wrapped(widening.getIn()) : wide, type);
  const Value a = transposed(op.getA()), b = transposed(op.getB());
  // The gradient of a transposed operand is found transposed, which cancels that, where moving the
  // result would go through shared memory.
  const auto product = [](mlir::Value operand, const Value& left, const Value& right) {
    return operand.getDefiningOp<ir::PermuteOp>()
               ? transpose(mma(transpose(right), transpose(left)))
               : mma(left, right);
  };
  return {{product(op.getA(), of_product, b)}, {product(op.getB(), a, of_product)}, g};
}

/// `total + term`. If the term is a new product of matrices, the total becomes its accumulator,
/// which spares a tile of registers.
Value accumulated(const Value& total, const Value& term) {
  mlir::Value source = tracing().get(term);
  if (term.rank() != 2 || !source.use_empty() || total.shape() != term.shape()) return total + term;
  bool is_transposed = false;
  for (; source.getDefiningOp<ir::PermuteOp>(); is_transposed = !is_transposed)
    source = source.getDefiningOp()->getOperand(0);
  auto product = source.getDefiningOp<ir::MmaOp>();
  const bool is_plain = product && !is_transposed && ir::is_tile(product.getA()) &&
                        ir::is_tile(product.getB()) && !product.getPositions() &&
                        !product.getAtom() &&
                        wrapped(product.getA()).dtype() == dtype_named(product.getDtype()) &&
                        !is_fp8(wrapped(product.getA()).dtype()) &&
                        matchPattern(source_of(product.getAccumulator()), mlir::m_AnyZeroFloat());
  return is_plain ? mma(wrapped(product.getA()), wrapped(product.getB()), total) : total + term;
}

/// For the operations that move elements, or combine them along an axis; empty for any other.
Cotangents tile_rule(mlir::Operation* op, const Cotangent& g) {
  const Shape from = ir::shape_of(op->getOperand(0)).vec(),
              to = ir::shape_of(op->getResult(0)).vec();
  const auto moved = [&](const auto& move) {
    const Cotangent result{move(broadcast_to(g.value, to))};
    return g.conditions.empty() ? result
                                : result.only(move(broadcast_to(all_of(g.conditions), to)));
  };
  return llvm::TypeSwitch<mlir::Operation*, Cotangents>(op)
      .Case<ir::SplatOp, ir::BroadcastOp>([&](auto) { return Cotangents{g.summed(to, from)}; })
      .Case([&](ir::ItemOp) { return Cotangents{g}; })
      .Case([&](ir::ReshapeOp) {
        return Cotangents{moved([&](const Value& x) { return reshape(x, from); })};
      })
      .Case([&](ir::PermuteOp permutation) {
        std::vector<int> inverse(from.size());
        for (auto [place, axis] : llvm::enumerate(permutation.getOrder()))
          inverse[axis] = static_cast<int>(place);
        return Cotangents{moved([&](const Value& x) { return permute(x, inverse); })};
      })
      .Case([&](ir::ExtractOp part) {
        const int axis = static_cast<int>(part.getAxis());
        const auto begin = static_cast<int64_t>(part.getBegin());
        const Value index = iota(from, axis);
        const Cotangent padded =
            moved([&](const Value& x) { return insert(zeros(from, x.dtype()), axis, begin, x); });
        return Cotangents{padded.only(index >= begin && index < begin + to[axis])};
      })
      .Case([&](ir::ConcatOp whole) {
        Cotangents parts;
        const int axis = static_cast<int>(whole.getAxis());
        int64_t begin = 0;
        for (const mlir::Value source : whole.getSources()) {
          const int64_t count = ir::shape_of(source)[axis];
          parts.push_back(moved([&](const Value& x) { return slice(x, axis, begin, count); }));
          begin += count;
        }
        return parts;
      })
      .Case([&](ir::ReduceOp reduction) { return Cotangents{reduce_rule(reduction, g)}; })
      .Case([&](ir::ScanOp running) {
        if (!llvm::isa_and_present<arith::AddFOp>(plain_combiner(op))) refuse_derivative(op);
        const Value totals = cumsum(broadcast_to(g.masked(), to),
                                    static_cast<int>(running.getAxis()), !running.getReverse());
        return Cotangents{{totals, g.conditions.empty() ? Values() : Values{totals != 0}}};
      })
      .Case([&](ir::MmaOp product) { return product_rule(product, g); })
      .Default(Cotangents());
}

}  // namespace

Cotangent Cotangent::scaled() const {
  // As in c * tanh(x * (1 / c)), where the second constant was rounded.
  const bool is_one = scale == 1 || (value.dtype() == f32 && std::abs(scale - 1) < 0x1p-24);
  return {is_one ? value : value * scale, conditions};
}

Value Cotangent::masked() const {
  return conditions.empty() ? scaled().value : where(all_of(conditions), scaled().value, 0);
}

Cotangent Cotangent::only(const Value& condition) const {
  constexpr size_t most = 8;  // Sums compare the lists, which must not grow with the function.
  Cotangent result{value, conditions.size() < most ? conditions : Values{all_of(conditions)},
                   scale};
  result.conditions.push_back(condition);
  return result;
}

Cotangent Cotangent::summed(const Shape& from, const Shape& to) const {
  const auto extent = [&](const Shape& shape, int axis) {
    return -axis <= std::ssize(shape) ? shape.end()[axis] : 1;
  };
  const auto fitted = [&](const Value& x) {
    Shape shape = x.shape();
    shape.erase(shape.begin(), shape.end() - std::min(std::ssize(shape), std::ssize(to)));
    return reshape(x, shape);
  };
  Axes axes;
  for (int axis = -static_cast<int>(from.size()); axis < 0; ++axis)
    if (extent(to, axis) != extent(from, axis)) axes.list.push_back(axis);
  Cotangent terms{value};
  Values kept;
  for (const Value& condition : conditions) {
    if (llvm::any_of(axes.list, [&](int axis) { return extent(condition.shape(), axis) > 1; }))
      terms.conditions.push_back(condition);
    else
      kept.push_back(fitted(condition));
  }
  const Value total =
      fitted(axes.list.empty() ? value : sum(broadcast_to(terms.masked(), from), axes, keep_dims));
  // A total of zero is taken for one to which nothing counted, which spares a second reduction.
  if (!terms.conditions.empty()) kept.push_back(total != 0);
  return {total, kept, scale};
}

Cotangent operator+(const Cotangent& a, const Cotangent& b) {
  if (!a.value.defined() || !b.value.defined()) return a.value.defined() ? a : b;
  const auto has = [](const Cotangent& side, const Value& condition) {
    return llvm::any_of(side.conditions,
                        [&](const Value& c) { return is_identical(c, condition); });
  };
  Values common;
  Cotangent first{a.value, {}, a.scale}, second{b.value, {}, b.scale};
  for (const Value& condition : a.conditions)
    (has(b, condition) ? common : first.conditions).push_back(condition);
  for (const Value& condition : b.conditions)
    if (!has(a, condition)) second.conditions.push_back(condition);
  const Value earlier = first.masked();
  Cotangent total{accumulated(earlier, second.masked()), common};
  if (first.conditions.empty() || second.conditions.empty()) return total;
  return total.only(all_of(first.conditions) || all_of(second.conditions));
}

std::vector<Cotangent> pull_back(mlir::Operation* op, const Cotangent& g) {
  if (!op->hasTrait<mlir::OpTrait::Elementwise>() && !llvm::isa<ir::ArrangeOp>(op)) {
    Cotangents found = tile_rule(op, g.scaled());
    if (found.empty()) refuse_derivative(op);
    return found;
  }
  // A gradient that is still to be broadcast is cheaper to scale now.
  if (llvm::isa<arith::MulFOp>(op) && g.value.shape() == ir::shape_of(op->getResult(0)).vec())
    for (const int side : {0, 1})
      if (const std::optional<double> factor = constant_factor(op->getOperand(side), g.scale))
        return Cotangents(2, {g.value, g.conditions, *factor});
  Values x;
  for (const mlir::Value operand : op->getOperands()) x.push_back(unstretched(operand));
  if (llvm::isa<arith::SelectOp>(op)) return {{}, g.only(x[0]), g.only(!x[0])};
  if (llvm::isa<arith::MaximumFOp, arith::MinimumFOp, arith::MaxNumFOp, arith::MinNumFOp>(op))
    return extremum_rule(op, g, x[0], x[1]);
  Cotangents found;
  for (const Value& value : smooth_rule(op, g.value, x, unstretched(op->getResult(0))))
    found.push_back({value, g.conditions, g.scale});
  if (found.empty()) refuse_derivative(op);
  return found;
}

mlir::Operation* plain_combiner(mlir::Operation* op) {
  mlir::Block& body = op->getRegion(0).front();
  mlir::Operation* first = &body.front();
  const bool is_plain =
      op->getNumResults() == 1 && first->getNumResults() == 1 &&
      body.back().getOperand(0) == first->getResult(0) &&
      std::ranges::is_permutation(llvm::to_vector(first->getOperands()),
                                  llvm::to_vector_of<mlir::Value>(body.getArguments()));
  return is_plain ? first : nullptr;
}

void refuse_derivative(mlir::Operation* op) {
  const llvm::StringRef what =
      llvm::TypeSwitch<mlir::Operation*, llvm::StringRef>(op)
          .Case<ir::MapOp, ir::PtxOp>([](auto) { return "inline PTX"; })
          .Case([](ir::StoreOp) { return "a store, or moving elements through shared memory,"; })
          .Case([](ir::AtomicOp) { return "an atomic"; })
          .Case([](ir::LoadOp) { return "a load's padding"; })
          .Case([](ir::CopyOp) { return "an asynchronous copy"; })
          .Case<ir::MmaOp, ir::WaitOp>([](auto) { return "an asynchronous or sparse product"; })
          .Case<ir::ReduceOp, ir::ScanOp>([](auto) { return "this reduction or scan"; })
          .Case<arith::BitcastOp, arith::SIToFPOp, arith::UIToFPOp>(
              [](auto) { return "a number made of another's bits"; })
          .Case<mlir::scf::ForOp, mlir::scf::WhileOp, mlir::scf::IfOp>(
              [](auto) { return "a `range`, `loop` or `when`"; })
          .Default(llvm::StringRef("this operation"));
  ir::fail(op->getLoc(),
           fmt::format("{} has no derivative\n  give it one with custom_gradient, or pass its "
                       "operands through stop_gradient",
                       what.str()));
}

Value wrapped(mlir::Value value) {
  Trace& trace = tracing();
  const mlir::Type element = mlir::getElementTypeOrSelf(value);
  for (const DType type : {f32, f64, bf16, f16, e4m3, e5m2, boolean, i8, i16, i32, i64})
    if (trace.type_of(type) == element) return trace.wrap(value, type);
  ir::fail(value.getLoc(), "this is not a number");
}

mlir::OwningOpRef<ir::LaunchOp> rehearse(const std::function<void()>& body, Location where) {
  launch({}, body, where);
  Trace& trace = tracing();
  --trace.launch_count;
  auto op = llvm::cast<ir::LaunchOp>(trace.program.getBody()->back());
  op->remove();
  return op;
}

Value placeholder(DType type, const Shape& shape) {
  Trace& trace = tracing();
  return trace.wrap(
      trace.emit<mlir::UnrealizedConversionCastOp>(trace.type_of(type, shape), mlir::ValueRange())
          .getResult(0),
      type);
}

}  // namespace kiln::detail
