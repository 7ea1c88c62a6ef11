#include "compiler/ir/facts.h"

#include "runtime/error.h"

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

bool is_zero(Value tile) {
  auto splat = tile.getDefiningOp<SplatOp>();
  return splat && (matchPattern(splat.getSource(), m_AnyZeroFloat()) ||
                   matchPattern(splat.getSource(), m_Zero()));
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

std::pair<Operation*, Operation*> span_in(Block& block, ArrayRef<Operation*> ops) {
  Operation *first = nullptr, *last = nullptr;
  for (Operation* op : ops) {
    op = block.findAncestorOpInBlock(*op);
    if (op && (!first || op->isBeforeInBlock(first))) first = op;
    if (op && (!last || last->isBeforeInBlock(op))) last = op;
  }
  return {first, last};
}

std::string describe(Location where) {
  auto line = where->findInstanceOf<FileLineColLoc>();
  return line ? fmt::format("{}:{}", line.getFilename().str(), line.getLine()) : "kernel";
}

void fail(Location where, const std::string& message) {
  throw Error(describe(where) + ": " + message);
}

}  // namespace kiln::ir
