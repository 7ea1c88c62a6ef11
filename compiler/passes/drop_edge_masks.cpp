// Drops each part of a mask that only restates an edge. Accesses keep to their edges anyway, and a
// mask rules out TMA and wide accesses.
//
//   load(x.tile({64}, {k}), {.mask = k * 64 + arange(64) < x.dim(0)})
//   =>   load(x.tile({64}, {k}))

#include "compiler/analysis/access.h"
#include "compiler/analysis/ramps.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

constexpr int most_depth = 12;

class Simplifier {
 public:
  Simplifier(const Access& access, const Linearizer& forms) : access_(access), forms_(forms) {}

  /// `mask` without those parts; null if nothing is left.
  Value simplified(Value mask) const {
    auto both = mask.getDefiningOp<arith::AndIOp>();
    const Axes axes = llvm::to_vector(llvm::seq<int>(access_.rank()));
    if (is_implied(mask, axes, most_depth)) return {};
    if (both && is_implied(both.getLhs(), axes, most_depth)) return simplified(both.getRhs());
    if (both && is_implied(both.getRhs(), axes, most_depth)) return simplified(both.getLhs());
    return mask;
  }

 private:
  Ramp flat(Linear start) const { return {std::move(start), SmallVector<int64_t>(access_.rank())}; }

  /// Whether `a - b <= most` wherever the element is inside the edges.
  bool follows_from_edges(const Ramp& a, const Ramp& b, int64_t most, Type type) const {
    WindowOp window = access_.window;
    for (int axis = 0; axis < access_.root_rank(); ++axis) {
      if (access_.index_on(axis)) continue;
      Ramp coordinate = flat(forms_.of(access_.origin[axis]));
      // A wider comparison would notice an origin that has wrapped around.
      if (const auto [low, high] = coordinate.start.bounds();
          bytes_of(type) > bytes_of(access_.origin[axis].getType()) &&
          (low < INT32_MIN || high > INT32_MAX))
        continue;
      if (const int along = access_.axis_along(axis); along >= 0 && access_.shape[along] > 1)
        coordinate.steps[along] = 1;
      for (const int64_t sign : {1, -1}) {
        // Inside, coordinate - end <= -1 and begin - coordinate <= 0.
        const Ramp edge =
            flat(forms_.of(sign > 0 ? window.getEnd()[axis] : window.getBegin()[axis]));
        const Ramp gap = Ramp(a).add(b, -1).add(coordinate, -sign).add(edge, sign);
        // With one side close to 0 or to the edge, neither can have overflowed.
        const bool exact = llvm::any_of(std::array{a, b}, [&](Ramp side) {
          return side.is_small() || side.add(edge, -1).is_small();
        });
        if (exact && gap.is_flat() && gap.is_small() &&
            gap.start.constant - (sign > 0 ? 1 : 0) <= most)
          return true;
      }
    }
    return false;
  }

  bool is_implied(Value condition, const Axes& axes, int depth) const {
    Operation* op = condition.getDefiningOp();
    if (constant_of(condition) == 1) return true;
    if (!op || depth == 0) return false;
    if (const std::optional<Axes> source = source_axes(op, axes))
      return is_implied(op->getOperand(0), *source, depth - 1);
    if (isa<arith::AndIOp>(op))
      return llvm::all_of(op->getOperands(),
                          [&](Value part) { return is_implied(part, axes, depth - 1); });
    using enum arith::CmpIPredicate;
    auto compare = dyn_cast<arith::CmpIOp>(op);
    if (!compare || !llvm::is_contained({slt, sle, sgt, sge}, compare.getPredicate()) ||
        bytes_of(getElementTypeOrSelf(compare.getLhs())) < 4)
      return false;
    std::optional<Ramp> a = Ramp::of(compare.getLhs(), axes, access_.rank(), forms_),
                        b = Ramp::of(compare.getRhs(), axes, access_.rank(), forms_);
    if (compare.getPredicate() >= sgt) std::swap(a, b);
    return a && b &&
           follows_from_edges(*a, *b,
                              llvm::is_contained({slt, sgt}, compare.getPredicate()) ? -1 : 0,
                              getElementTypeOrSelf(compare.getLhs()));
  }

  const Access& access_;
  const Linearizer& forms_;
};

}  // namespace

void drop_edge_masks(LaunchOp launch) {
  const Linearizer forms(launch->getParentOfType<ProgramOp>());
  const auto simplify = [&](auto op) {
    Access access = *Access::of(op);
    if (!access.mask || access.window.getEnd().empty()) return;
    const Value rest = Simplifier(access, forms).simplified(access.mask);
    if (rest == access.mask) return;
    op.getMaskMutable().assign(rest ? ValueRange(rest) : ValueRange());
    explain(op,
            rest ? "part of the mask only restates an edge" : "the mask only restates the edges");
  };
  launch.walk([&](LoadOp op) { simplify(op); });
  launch.walk([&](StoreOp op) { simplify(op); });
}

}  // namespace kiln::ir
