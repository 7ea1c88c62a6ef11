// Takes the maximum of a tile before it is scaled by a positive constant, which gives the same
// number. In a softmax, the scaling of each element is then part of the subtraction after it.
//
//   %s = arith.mulf %x, <0.125>              %s = arith.mulf %x, <0.125>
//   %top = kiln.reduce %s {max}      =>      %top = arith.mulf (kiln.reduce %x {max}), <0.125>
//   arith.subf %s, %top                      arith.subf %s, %top

#include "compiler/ir/builder.h"
#include "compiler/ir/math.h"
#include "compiler/passes/passes.h"
#include "mlir/IR/Matchers.h"

namespace kiln::ir {

namespace {

std::optional<APFloat> number_in(Value tile) {
  auto splat = tile.getDefiningOp<SplatOp>();
  APFloat number(0.f);
  if (splat && matchPattern(splat.getSource(), m_ConstantFloat(&number))) return number;
  return std::nullopt;
}

bool may_fuse(Operation* op) {
  auto math = dyn_cast<arith::ArithFastMathInterface>(op);
  return math && !op->hasAttr(rounding_attribute) && !op->hasAttr(flush_attribute) &&
         bitEnumContainsAny(math.getFastMathFlagsAttr().getValue(), arith::FastMathFlags::contract);
}

/// The operand of a multiplication by a positive constant that is not that constant, or null.
OpOperand* unscaled(Value tile) {
  auto scaling = tile.getDefiningOp<arith::MulFOp>();
  if (!scaling || !may_fuse(scaling)) return nullptr;
  for (const int side : {0, 1})
    if (const auto factor = number_in(scaling->getOperand(1 - side));
        factor && factor->isNormal() && !factor->isNegative())
      return &scaling->getOpOperand(side);
  return nullptr;
}

bool is_maximum(ReduceOp op) {
  Block& body = op.getRegion().front();
  APFloat identity(0.f);
  return op.getSources().size() == 1 && llvm::hasNItems(body, 2) &&
         isa<arith::MaximumFOp>(body.front()) &&
         llvm::equal(body.front().getOperands(), body.getArguments()) &&
         body.back().getOperand(0) == body.front().getResult(0) &&
         matchPattern(op.getIdentities().front(), m_ConstantFloat(&identity)) &&
         identity.isNegInfinity();
}

}  // namespace

void defer_scaling(LaunchOp launch) {
  for (ReduceOp op : collect<ReduceOp>(launch)) {
    Value tile = op.getSources().front();
    if (!is_maximum(op) || !llvm::all_of(tile.getUsers(), [&](Operation* user) {
          return user == op || (isa<arith::SubFOp>(user) && may_fuse(user));
        }))
      continue;
    OpOperand* input = unscaled(tile);
    if (!input) continue;
    op.getSourcesMutable().assign(input->get());
    const Value top = op.getOutputs().front();
    IrBuilder at = IrBuilder::after(op);
    const Value factor = input->getOwner()->getOperand(1 - input->getOperandNumber());
    const Value factors = at.emit<SplatOp>(top.getType(), factor.getDefiningOp()->getOperand(0));
    auto scaled = at.emit<arith::MulFOp>(top, factors);
    // Fused with a later addition, it would not be the number that the author asked for.
    scaled->setAttr(rounding_attribute, at.getStringAttr("nearest"));
    Value(top).replaceAllUsesExcept(scaled, scaled);
    explain(op, "the maximum is taken before the scaling");
  }
}

}  // namespace kiln::ir
