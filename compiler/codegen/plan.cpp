#include "compiler/codegen/plan.h"

#include "compiler/codegen/foreign_ptx.h"
#include "compiler/ir/facts.h"
#include "llvm/ADT/TypeSwitch.h"

namespace kiln::ir {

using kiln::detail::Expr;
using kiln::detail::ExprId;

ExprId Expressions::add(const Expr& expression) {
  list_.push_back(expression);
  return static_cast<ExprId>(list_.size()) - 1;
}

ExprId Expressions::constant(int64_t value) { return add({.value = value}); }

ExprId Expressions::of(Value value) {
  if (const auto found = known_.find(value); found != known_.end()) return found->second;
  Operation* op = value.getDefiningOp();
  ExprId id = translate(op);
  // Every value is held sign-extended to 64 bits, and a bool as 0 or 1.
  auto overflow = dyn_cast<arith::ArithIntegerOverflowFlagsInterface>(op);
  auto argument = dyn_cast<ArgumentOp>(op);
  if ((overflow && !overflow.hasNoSignedWrap()) || isa<WrapOp>(op) ||
      (argument && argument.getField() == Field::scalar))
    id = wrapped(id, value.getType());
  return known_[value] = id;
}

ExprId Expressions::wrapped(ExprId id, Type type) {
  const unsigned bits = type.getIntOrFloatBitWidth();
  if (bits == 64) return id;
  if (bits == 1) return add({Expr::Op::bit_and, id, constant(1)});
  const ExprId spare = constant(64 - bits);
  return add({Expr::Op::shift_right, add({Expr::Op::shift_left, id, spare}), spare});
}

ExprId Expressions::spliced(FormulaOp formula, SmallVector<ExprId> ids) {
  for (ArrayRef<int64_t> words = formula.getSteps(); !words.empty();) {
    const auto op = static_cast<Expr::Op>(words[0]);
    const size_t count = op == Expr::Op::constant ? 1 : op == Expr::Op::select ? 3 : 2;
    const auto operand = [&](size_t i) -> ExprId {
      if (i >= count) return 0;
      if (static_cast<size_t>(words[1 + i]) >= ids.size()) fail(formula, "a step uses a later one");
      return ids[words[1 + i]];
    };
    if (words.size() <= count || (count > 1 && (op < Expr::Op::add || op > Expr::Op::select)))
      fail(formula, "a step of this formula is malformed");
    ids.push_back(count == 1 ? constant(words[1]) : add({op, operand(0), operand(1), operand(2)}));
    words = words.drop_front(1 + count);
  }
  return ids.back();
}

ExprId Expressions::translate(Operation* op) {
  using enum Expr::Op;
  if (const std::optional<int64_t> number = constant_of(op->getResult(0)))
    return this->constant(*number);
  const auto x = isa<WorkspaceOp>(op)
                     ? SmallVector<ExprId>()
                     : llvm::map_to_vector(op->getOperands(), [&](Value v) { return of(v); });
  auto binary = [&](Expr::Op kind) {
    return [&, kind](auto) { return this->add({kind, x[0], x[1]}); };
  };
  return llvm::TypeSwitch<Operation*, ExprId>(op)
      .Case([&](ArgumentOp argument) {
        constexpr std::array kinds{address, extent, stride, scalar, given};
        return this->add({kinds[static_cast<int>(argument.getField())],
                          static_cast<int>(argument.getIndex()),
                          static_cast<int>(argument.getAxis())});
      })
      .Case([&](QueryOp query) {
        return this->add({query.getQuery() == Query::sm_count ? sm_count : resident_blocks,
                          static_cast<int>(query.getIndex())});
      })
      .Case([&](WorkspaceOp) {
        int index = 0;
        for (Operation* earlier = op->getPrevNode(); earlier; earlier = earlier->getPrevNode())
          index += isa<WorkspaceOp>(earlier) ? 1 : 0;
        return this->add({workspace, index});
      })
      .Case([&](FormulaOp formula) { return spliced(formula, x); })
      .Case<arith::AddIOp>(binary(Expr::Op::add))
      .Case<arith::SubIOp>(binary(sub))
      .Case<arith::MulIOp>(binary(mul))
      .Case<arith::DivSIOp>(binary(Expr::Op::div))
      .Case<arith::RemSIOp>(binary(rem))
      .Case<arith::MinSIOp>(binary(min))
      .Case<arith::MaxSIOp>(binary(max))
      .Case<arith::AndIOp>(binary(bit_and))
      .Case<arith::OrIOp>(binary(bit_or))
      .Case<arith::XOrIOp>(binary(bit_xor))
      .Case<arith::ShLIOp>(binary(shift_left))
      .Case<arith::ShRSIOp>(binary(shift_right))
      .Case([&](arith::SelectOp) { return this->add({Expr::Op::select, x[0], x[1], x[2]}); })
      .Case<arith::ExtSIOp, arith::ExtUIOp, arith::TruncIOp, WrapOp, AssumeOp>(
          [&](auto) { return x[0]; })
      .Case([&](arith::CmpIOp compare) {
        using enum arith::CmpIPredicate;
        const arith::CmpIPredicate kind = compare.getPredicate();
        const bool swapped = kind == sgt || kind == sle;
        const ExprId test =
            this->add({kind == eq || kind == ne ? equal : less, x[swapped], x[!swapped]});
        return kind == ne || kind == sle || kind == sge
                   ? this->add({bit_xor, test, this->constant(1)})
                   : test;
      })
      .Default([&](Operation*) -> ExprId { fail(op, "the host cannot compute this value"); });
}

namespace {

kiln::detail::Launch launch_of(DispatchOp op, Expressions& expressions) {
  kiln::detail::Launch launch{.entry = op.getEntry().str(),
                              .cluster = {static_cast<int>(op.getCluster()), 1, 1},
                              .threads = static_cast<int>(op.getThreads()),
                              .shared_bytes = static_cast<int>(op.getSharedBytes()),
                              .cooperative = op.getCooperative(),
                              .dependent = op.getDependent(),
                              .beside_previous = op.getBesidePrevious()};
  if (const auto block = op->getAttrOfType<DenseI32ArrayAttr>(kiln::detail::block_attribute);
      block && block.size() == 2) {
    launch.threads_y = block[0];
    launch.threads_z = block[1];
  }
  for (auto [id, extent] : llvm::zip(launch.grid, op.getGrid())) id = expressions.of(extent);
  for (Value value : op.getOperandsPassed()) {
    auto map = value.getDefiningOp<TensorMapOp>();
    if (!map) {
      launch.arguments.push_back({false, expressions.of(value)});
      continue;
    }
    launch.arguments.push_back({true, static_cast<int>(launch.tensor_maps.size())});
    kiln::detail::TensorMap& result = launch.tensor_maps.emplace_back();
    result.dtype = *dtype_named(map.getDtype());
    result.address = expressions.of(map.getAddress());
    for (Value extent : map.getExtents()) result.extents.push_back(expressions.of(extent));
    for (Value stride : map.getByteStrides()) result.byte_strides.push_back(expressions.of(stride));
    result.box = map.getBox().vec();
    result.sweeps = map.getSweeps().vec();
    result.swizzle_bytes = static_cast<int>(map.getSwizzle());
  }
  return launch;
}

}  // namespace

void build_plan(ProgramOp program, kiln::detail::Plan& plan) {
  Expressions expressions(plan.expressions);
  for (Operation& op : *program.getBody()) {
    if (auto guard = dyn_cast<GuardOp>(op)) {
      plan.guards.push_back(expressions.of(guard.getCondition()));
    } else if (auto require = dyn_cast<RequireOp>(op)) {
      plan.requirements.push_back({expressions.of(require.getCondition()),
                                   describe(op.getLoc()) + ": " + require.getMessage().str()});
    } else if (auto output = dyn_cast<OutputOp>(op)) {
      plan.outputs.push_back({*dtype_named(output.getDtype())});
      for (Value extent : output.getShape())
        plan.outputs.back().shape.push_back(expressions.of(extent));
    } else if (auto workspace = dyn_cast<WorkspaceOp>(op)) {
      plan.workspaces.push_back({fmt::format("workspace {}", plan.workspaces.size()),
                                 expressions.of(workspace.getBytes()), workspace.getZeroed()});
    } else if (auto work = dyn_cast<WorkOp>(op)) {
      plan.flops = expressions.of(work.getFlops());
      plan.bytes = expressions.of(work.getBytes());
    } else if (auto dispatch = dyn_cast<DispatchOp>(op)) {
      plan.launches.push_back(launch_of(dispatch, expressions));
    }
  }
}

}  // namespace kiln::ir
