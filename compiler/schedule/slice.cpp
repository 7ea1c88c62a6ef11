#include "compiler/schedule/slice.h"

#include "compiler/analysis/flow.h"
#include "compiler/analysis/uses.h"

namespace kiln::ir {

namespace {

bool can_repeat(Operation* op) {
  if (isa<RegionBranchOpInterface>(op)) return true;
  if (const std::optional<Access> access = Access::of(op)) {
    GlobalOp tensor = access->global;
    auto atomic = dyn_cast<AtomicOp>(op);
    if (!tensor || !atomic) return tensor && tensor.getConstant();
    // Nothing else in the launch can tell when this one happens.
    return !is_tile(atomic) && atomic.getOrdering() == Ordering::relaxed &&
           touches_on(tensor, op->getParentOfType<LaunchOp>()).size() == 1;
  }
  return isMemoryEffectFree(op) && op->getNumRegions() == 0 && !isa<ArrangeOp, AssembleOp>(op);
}

}  // namespace

Slice::Slice(Operation* scope, ArrayRef<Operation*> roots) : scope_(scope), takes_anything_(true) {
  for (Operation* root : roots) add(root, root->getOperands());
}

std::optional<std::string> Slice::add(Operation* parent, ValueRange wanted) {
  const size_t ops = ops_.size(), values = values_.size();
  need_control(parent);
  for (const Value value : wanted) need(value);
  for (; checked_ < values_.size(); ++checked_) {
    const Value value = values_[checked_];
    Operation* owner = owner_of(value);
    if (!takes_anything_ && !can_repeat(owner)) {
      while (ops_.size() > ops) ops_.pop_back();
      while (values_.size() > values) values_.pop_back();
      checked_ = values;
      return "it depends on what " + describe(owner->getLoc()) + " computes";
    }
    need_control(owner);
    if (!isa<RegionBranchOpInterface>(owner))
      for (const Value input : all_inputs_of(owner)) need(input);
    for (OpOperand* source : predecessors_of(value)) {
      need(source->get());
      for (const Value sibling : successors_of(*source)) need(sibling);
    }
  }
  return std::nullopt;
}

void Slice::need(Value value) {
  if (scope_->isAncestor(owner_of(value))) values_.insert(value);
}

void Slice::need_control(Operation* op) {
  for (; scope_->isAncestor(op) && !isa<LaunchOp, RoleOp>(op) && ops_.insert(op);
       op = op->getParentOp())
    for (const Value condition : conditions_of(op)) need(condition);
}

SmallVector<AtomicOp> Slice::draws() const {
  SmallVector<AtomicOp> atomics;
  for (Operation* op : ops_)
    if (auto atomic = dyn_cast<AtomicOp>(op)) atomics.push_back(atomic);
  return atomics;
}

void Slice::repeat(IrBuilder& builder, Block& block, IRMapping& values, Visitor visit) const {
  for (Operation& op : block) {
    if (contains(&op))
      isa<RegionBranchOpInterface>(op) ? repeat(builder, &op, values, visit)
                                       : builder.clone(op, values);
    visit(builder, &op, values);
  }
}

Operation* Slice::repeat(IrBuilder& builder, Operation* op, IRMapping& values,
                         Visitor visit) const {
  // A counter and a condition are passed by no operand, and every copy has them.
  const auto is_kept = [&](Value value) {
    return values_.contains(value) || predecessors_of(value).empty();
  };
  const auto copy_without_regions = [&](OpBuilder& at, Operation* original) {
    OperationState state(original->getLoc(), original->getName(), {}, {}, original->getAttrs());
    for (OpOperand& operand : original->getOpOperands())
      if (llvm::all_of(successors_of(operand), is_kept))
        state.operands.push_back(values.lookupOrDefault(operand.get()));
    const auto results = llvm::filter_to_vector(original->getResults(), is_kept);
    for (const Value result : results) state.types.push_back(result.getType());
    for (size_t i = 0; i < original->getNumRegions(); ++i) state.addRegion();
    Operation* copy = at.create(state);
    values.map(results, copy->getResults());
    return copy;
  };
  Operation* copy = copy_without_regions(builder, op);
  for (auto [from, to] : llvm::zip(op->getRegions(), copy->getRegions())) {
    if (from.empty()) continue;
    Block& block = to.emplaceBlock();
    for (const Value argument : llvm::make_filter_range(from.getArguments(), is_kept))
      values.map(argument, block.addArgument(argument.getType(), argument.getLoc()));
    IrBuilder inside(OpBuilder::atBlockEnd(&block), builder.where);
    repeat(inside, from.front(), values, visit);
    copy_without_regions(inside, from.front().getTerminator());
  }
  return copy;
}

}  // namespace kiln::ir
