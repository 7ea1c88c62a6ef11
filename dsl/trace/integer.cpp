#include "dsl/trace/integer.h"

#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

namespace {

Value computed(IntOp op, const Value& a, const Value& b) {
  switch (op) {
    case IntOp::add: return a + b;
    case IntOp::subtract: return a - b;
    case IntOp::multiply: return a * b;
    case IntOp::divide: return a / b;
    case IntOp::remainder: return a % b;
    case IntOp::minimum: return minimum(a, b);
    case IntOp::maximum: return maximum(a, b);
    case IntOp::bit_and: return a & b;
    case IntOp::bit_xor: return a ^ b;
    case IntOp::less: return where(a < b, 1, 0);
    case IntOp::equal: break;
  }
  return where(a == b, 1, 0);
}

class TracedInt : public RunTimeInt {
 public:
  explicit TracedInt(const Value& given) : value(given) {}

  Int apply(IntOp op, const Int& a, const Int& b) const override {
    const Value result = computed(op, a, b);
    return result.rank() > 0 ? traced_int(result) : as_int(result);
  }

  int64_t divisor() const override {
    return Trace::literal(value) || value.rank() > 0 ? 1
                                                     : ir::known_multiple(tracing().peek(value));
  }

  bool is(const RunTimeInt& other) const override {
    const auto* traced = dynamic_cast<const TracedInt*>(&other);
    return traced && is_same(value, traced->value);
  }

  std::optional<bool> decide() const override {
    TracedCall& call = tracing().call;
    return call.can_decide(value) ? std::optional(call.decide(value != 0, false)) : std::nullopt;
  }

  void require(const std::string& message) const override {
    Trace& trace = tracing();
    if (Trace::literal(value) || trace.is_host(trace.peek(value)))
      kiln::require(value != 0, message);
    else
      check(value != 0, message);
  }

  const Value value;
};

bool depends_on_thread(mlir::Value value, llvm::DenseSet<mlir::Operation*>& seen) {
  mlir::Operation* op = value.getDefiningOp();
  if (!op || !seen.insert(op).second) return false;
  if (auto id = llvm::dyn_cast<ir::IdOp>(op)) return id.getId() <= ir::Id::warp && !id.getUniform();
  if (llvm::isa<ir::FragmentOp, ir::PtxOp>(op)) return true;
  return llvm::any_of(op->getOperands(), [&](mlir::Value operand) {
    return !ir::is_tile(operand) && depends_on_thread(operand, seen);
  });
}

}  // namespace

Int as_int(const Value& value) {
  const Value index = as_index(value, "a layout");
  if (const std::optional<int64_t> known = constant_of(index)) return *known;
  return traced_int(index);
}

Value detail::as_value(const Int& integer) {
  if (integer.is_constant()) return integer.value();
  const auto* traced = dynamic_cast<const TracedInt*>(integer.run_time());
  if (!traced) throw LayoutError(to_string(integer) + " stands for no value of this kernel");
  return traced->value;
}

Int detail::traced_int(const Value& value) { return Int(std::make_shared<TracedInt>(value)); }

void detail::require_leaf(const Int& condition, const std::string& message) {
  if (condition.is(0)) reject("{}", message);
  if (!condition.is_constant()) condition.run_time()->require(message);
}

bool detail::depends_on_thread(const IntTuple& coordinate) {
  if (coordinate.is_tuple())
    return llvm::any_of(coordinate.modes(), [](const IntTuple& c) { return depends_on_thread(c); });
  if (coordinate.is_wildcard() || coordinate.value().is_constant()) return false;
  const Value value = coordinate.value();
  llvm::DenseSet<mlir::Operation*> seen;
  return !Trace::literal(value) && kiln::depends_on_thread(tracing().peek(value), seen);
}

}  // namespace kiln
