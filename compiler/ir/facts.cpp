#include "kiln/compiler/ir/facts.h"

#include "kiln/runtime/error.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln::ir {

ArrayRef<int64_t> shape_of(Value value) {
  if (auto window = dyn_cast<WindowType>(value.getType())) return window.getTile().getShape();
  if (auto tile = dyn_cast<RankedTensorType>(value.getType())) return tile.getShape();
  return {};
}

ThreadsAttr layout_of(Value tile) {
  return llvm::cast_or_null<ThreadsAttr>(cast<RankedTensorType>(tile.getType()).getEncoding());
}

std::optional<int64_t> constant_of(Value value) {
  APInt number;
  if (!matchPattern(value, m_ConstantInt(&number))) return std::nullopt;
  return number.getBitWidth() == 1 ? number.getZExtValue() : number.getSExtValue();
}

namespace {

// Both analyses give up on deep expressions, whose shared parts they would visit again and again.
constexpr int search_depth = 10;
constexpr int64_t greatest_multiple = 1 << 20;

scf::ForOp loop_counting(Value value) {
  auto loop = dyn_cast_or_null<scf::ForOp>(value.getParentBlock()->getParentOp());
  return loop && loop.getInductionVar() == value ? loop : nullptr;
}

int64_t multiple_within(Value value, int depth) {
  auto power_of_two = [](int64_t n) {
    return n % greatest_multiple == 0 ? greatest_multiple : n & -n;
  };
  if (auto number = constant_of(value)) return power_of_two(*number);
  if (depth == 0) return 1;
  auto of = [&](Value operand) { return multiple_within(operand, depth - 1); };
  if (scf::ForOp loop = loop_counting(value))
    return std::min(of(loop.getLowerBound()), of(loop.getStep()));
  Operation* op = value.getDefiningOp();
  if (!op) return 1;
  auto operand = [&](int index) { return of(op->getOperand(index)); };
  return llvm::TypeSwitch<Operation*, int64_t>(op)
      .Case([&](ArgumentOp argument) { return power_of_two(argument.getMultiple()); })
      .Case(
          [&](AssumeOp assume) { return std::max(operand(0), power_of_two(assume.getMultiple())); })
      .Case([](WorkspaceOp) { return 16; })
      .Case([&](arith::MulIOp) { return power_of_two(operand(0) * operand(1)); })
      .Case<arith::AddIOp, arith::SubIOp, arith::MinSIOp, arith::MaxSIOp, arith::RemSIOp,
            arith::OrIOp, arith::XOrIOp>([&](auto) { return std::min(operand(0), operand(1)); })
      .Case([&](arith::AndIOp) { return std::max(operand(0), operand(1)); })
      .Case([&](arith::SelectOp) { return std::min(operand(1), operand(2)); })
      .Case<arith::ExtSIOp, arith::ExtUIOp, arith::TruncIOp, arith::ShLIOp, WrapOp>(
          [&](auto) { return operand(0); })
      .Default([](Operation*) { return 1; });
}

bool divides_within(int64_t divisor, Value value, int depth) {
  if (auto number = constant_of(value)) return *number % divisor == 0;
  if (multiple_within(value, depth) % divisor == 0) return true;
  Operation* op = value.getDefiningOp();
  if (!op || depth == 0) return false;
  auto divides = [&](Value operand) { return divides_within(divisor, operand, depth - 1); };
  if (isa<arith::MulIOp>(op)) return llvm::any_of(op->getOperands(), divides);
  return isa<arith::AddIOp, arith::SubIOp, arith::ExtSIOp>(op) &&
         llvm::all_of(op->getOperands(), divides);
}

}  // namespace

int64_t known_multiple(Value value) { return multiple_within(value, search_depth); }

bool is_multiple_of(Value value, int64_t divisor) {
  return divides_within(divisor, value, search_depth);
}

bool is_never_negative(Value value) {
  if (const std::optional<int64_t> known = constant_of(value)) return *known >= 0;
  if (auto greater = value.getDefiningOp<arith::MaxSIOp>())
    return constant_of(greater.getLhs()) == 0 || constant_of(greater.getRhs()) == 0;
  auto sum = value.getDefiningOp<arith::AddIOp>();
  return sum && constant_of(sum.getRhs()).value_or(-1) >= 0 && is_never_negative(sum.getLhs());
}

bool is_host_operation(Operation* op) {
  if (op->getNumResults() != 1 || !isa<IntegerType>(op->getResult(0).getType())) return false;
  if (auto compare = dyn_cast<arith::CmpIOp>(op))
    return compare.getPredicate() < arith::CmpIPredicate::ult &&
           (compare.getPredicate() <= arith::CmpIPredicate::ne ||
            !compare.getLhs().getType().isInteger(1));
  if (isa<arith::ExtUIOp>(op)) return op->getOperand(0).getType().isInteger(1);
  return isa<arith::ConstantOp, arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::DivSIOp,
             arith::RemSIOp, arith::MinSIOp, arith::MaxSIOp, arith::AndIOp, arith::OrIOp,
             arith::XOrIOp, arith::ShLIOp, arith::ShRSIOp, arith::SelectOp, arith::ExtSIOp,
             arith::TruncIOp, WrapOp, AssumeOp, ArgumentOp, FormulaOp, QueryOp, WorkspaceOp,
             TensorMapOp>(op);
}

bool is_host_value(Value value) {
  Operation* op = value.getDefiningOp();
  if (!op || !is_host_operation(op) || !isa_and_nonnull<ProgramOp>(op->getParentOp())) return false;
  // The program's other operations run on the device, and so do those that use them.
  llvm::SetVector<Operation*> needed;
  needed.insert(op);
  for (size_t next = 0; next < needed.size(); ++next) {
    if (!is_host_operation(needed[next])) return false;
    for (Value operand : needed[next]->getOperands()) needed.insert(operand.getDefiningOp());
  }
  return true;
}

const Target& target_of(Operation* op) {
  const StringRef name = op->getParentOfType<ProgramOp>().getTarget();
  return target_named({name.data(), name.size()});
}

std::string entry_name(LaunchOp launch) {
  std::string name = "kiln_" + launch->getParentOfType<ProgramOp>().getName().take_front(200).str();
  std::replace_if(name.begin(), name.end(), [](char c) { return !llvm::isAlnum(c); }, '_');
  int earlier = 0;
  for (Operation* op = launch->getPrevNode(); op; op = op->getPrevNode())
    earlier += isa<LaunchOp, DispatchOp>(op) ? 1 : 0;
  return earlier ? fmt::format("{}_{}", name, earlier) : name;
}

Team::Team(Operation* op) : role(op->getParentOfType<RoleOp>()) {
  if (role) {
    first_warp = role.getFirstWarp();
    warps = role.getWarps();
    copies = role.getCopies();
  } else {
    warps = (isa<LaunchOp>(op) ? cast<LaunchOp>(op) : op->getParentOfType<LaunchOp>()).getWarps();
  }
}

std::string describe(Location where) {
  auto line = where->findInstanceOf<FileLineColLoc>();
  return line ? fmt::format("{}:{}", line.getFilename().str(), line.getLine()) : "kernel";
}

void fail(Location where, const std::string& message) {
  throw Error(describe(where) + ": " + message);
}

}  // namespace kiln::ir
