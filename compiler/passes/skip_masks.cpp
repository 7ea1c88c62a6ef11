// Lets a loop of products skip a mask in the iterations where it hides nothing, as a causal mask
// does in all but the last. The test looks at one corner of the tile, in scalars.
//
//   %s = arith.select (%key <= %row), %scores, -inf   =>   %s = scf.if (<last key> > <first row>) {
//                                                            arith.select ... } else { %scores }

#include "compiler/analysis/liveness.h"
#include "compiler/analysis/ramps.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {
namespace {

constexpr int most_corner_depth = 6;
/// Sides that start and spread within this distance of 0 cannot overflow, nor can their difference.
constexpr int64_t reach = 1 << 28;

/// Builds scalar conditions under which a mask is the same everywhere. Each may be false instead.
class CornerTest {
 public:
  explicit CornerTest(Operation* op) : at_(op), shape_(shape_of(op->getResult(0))) {}

  Value is_all(bool wanted, Value mask, const Axes& axes, int depth) {
    using enum arith::CmpIPredicate;
    if (!is_tile(mask)) return wanted ? mask : at_.negate(mask);
    Operation* op = mask.getDefiningOp();
    if (!op || depth == 0) return at_.flag(false);
    if (const std::optional<Axes> source = source_axes(op, axes))
      return is_all(wanted, op->getOperand(0), *source, depth - 1);
    if (isa<arith::AndIOp, arith::OrIOp>(op))
      return join(isa<arith::AndIOp>(op) == wanted, op,
                  [&](Value x) { return is_all(wanted, x, axes, depth - 1); });
    auto compare = dyn_cast<arith::CmpIOp>(op);
    if (!compare || bytes_of(getElementTypeOrSelf(compare.getLhs())) < 4) return at_.flag(false);
    const auto order =
        wanted ? compare.getPredicate() : arith::invertPredicate(compare.getPredicate());
    if (!llvm::is_contained({slt, sle, sgt, sge}, order)) return at_.flag(false);
    const int lower = order >= sgt ? 1 : 0;
    return is_below({op->getOperand(lower), axes}, {op->getOperand(1 - lower), axes},
                    order == slt || order == sgt ? -1 : 0, most_corner_depth);
  }

 private:
  using Side = std::pair<Value, Axes>;

  /// Whether the test holds for both operands of `op`, or else for either.
  Value join(bool both, Operation* op, function_ref<Value(Value)> test) {
    const Value first = test(op->getOperand(0)), second = test(op->getOperand(1));
    return both ? at_.make<arith::AndIOp>(first, second) : at_.make<arith::OrIOp>(first, second);
  }

  /// Whether `a - b <= most` everywhere.
  Value is_below(const Side& a, const Side& b, int64_t most, int depth) {
    for (const bool is_lower : {true, false}) {
      const auto& [value, axes] = is_lower ? a : b;
      Operation* op = value.getDefiningOp();
      if (!op || !is_tile(value) || depth == 0) continue;
      const auto with = [&](const Side& part) {
        return is_below(is_lower ? part : a, is_lower ? b : part, most, depth - 1);
      };
      if (const std::optional<Axes> source = source_axes(op, axes))
        return with({op->getOperand(0), *source});
      if (isa<arith::MinSIOp, arith::MaxSIOp>(op))
        return join(isa<arith::MaxSIOp>(op) == is_lower, op,
                    [&](Value x) { return with({x, axes}); });
    }
    const Type type = getElementTypeOrSelf(a.first);
    std::optional<Ramp> low = Ramp::of(a.first, a.second, shape_.size(), {}),
                        high = Ramp::of(b.first, b.second, shape_.size(), {});
    if (!low || !high) return at_.flag(false);
    Value holds = at_.flag(true);
    const auto start_of = [&](const Ramp& ramp) {
      Value start = at_.constant(type, ramp.start.constant);
      for (auto [term, factor] : ramp.start.terms)
        start = at_.add(start, at_.mul(at_.resize(term, type), factor));
      const bool is_gentle =
          llvm::all_of(ramp.steps, [](int64_t step) { return std::abs(step) <= 8; });
      holds = at_.both(holds,
                       is_gentle ? at_.below(at_.add(start, reach), 2 * reach) : at_.flag(false));
      return start;
    };
    const Value first = start_of(*low), gap = at_.sub(first, start_of(*high));
    for (auto [step, extent] : llvm::zip(low->add(*high, -1).steps, shape_))
      most -= std::max<int64_t>(step, 0) * (extent - 1);
    return at_.both(holds, at_.compare(arith::CmpIPredicate::sle, gap, at_.constant(type, most)));
  }

  IrBuilder at_;
  ArrayRef<int64_t> shape_;
};

/// With all that only it uses.
void move_before(Operation* op, Operation* place, Block* from) {
  op->moveBefore(place);
  for (const Value operand : op->getOperands())
    if (Operation* source = operand.getDefiningOp();
        source && source->getBlock() == from && is_tile(operand) && source->hasOneUse() &&
        isMemoryEffectFree(source) && source->getNumRegions() == 0)
      move_before(source, op, from);
}

}  // namespace

void skip_masks(LaunchOp launch) {
  constexpr int64_t fewest_elements = 16;
  DenseMap<Value, bool> free_tiles;
  for (arith::SelectOp select : collect<arith::SelectOp>(launch)) {
    // With no product beside it, the mask already has a branch of its own.
    if (!select->getParentOfType<LoopLikeOpInterface>() || !is_tile(select.getCondition()) ||
        product(shape_of(select)) < fewest_elements * Team(select).threads() ||
        !holds<MmaOp>(*select->getParentOp()))
      continue;
    const bool keeps_first = is_free_tile(select.getFalseValue(), free_tiles);
    if (keeps_first == is_free_tile(select.getTrueValue(), free_tiles)) continue;
    const Axes axes = llvm::to_vector(llvm::seq<int>(std::ssize(shape_of(select))));
    const Value hides_nothing =
        CornerTest(select).is_all(keeps_first, select.getCondition(), axes, most_corner_depth);
    if (constant_of(hides_nothing) == 0) continue;

    IrBuilder at(select);
    Block* block = select->getBlock();
    const SmallVector<OpOperand*> uses(llvm::make_pointer_range(select->getUses()));
    const Value kept = select->getOperand(keeps_first ? 1 : 2);
    const Value masked =
        at.when(at.negate(hides_nothing), kept, [&] { return Registers{select}; })[0];
    move_before(select, masked.getDefiningOp<scf::IfOp>().thenYield(), block);
    for (OpOperand* use : uses) use->set(masked);
    explain(select, "the mask is skipped where it hides nothing");
  }
}

}  // namespace kiln::ir
