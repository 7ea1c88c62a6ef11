// Drops each part of a mask that only restates an edge. Accesses keep to their edges anyway, and a
// mask rules out TMA and wide accesses.
//
//   load(x.tile({64}, {k}), {.mask = k * 64 + arange(64) < x.dim(0)})
//   =>   load(x.tile({64}, {k}))

#include "compiler/analysis/access.h"
#include "compiler/analysis/linear.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

constexpr int most_depth = 12;
constexpr int64_t most_offset = 1 << 20;

/// For each axis of a tile, the axis of the window that it ends up on.
using Axes = SmallVector<int>;

/// A tile whose element is `start` plus each index times its axis's step.
struct Ramp {
  Linear start;
  SmallVector<int64_t> steps;

  Ramp& add(const Ramp& other, int64_t factor) {
    start.add(other.start, factor);
    for (auto [step, more] : llvm::zip(steps, other.steps)) step += more * factor;
    return *this;
  }
  bool is_constant() const {
    return start.terms.empty() && llvm::all_of(steps, [](int64_t s) { return s == 0; });
  }
};

/// The axes of the source of an operation that only repeats elements, or adds or drops unit axes.
std::optional<Axes> source_axes(Operation* op, const Axes& axes) {
  if (isa<SplatOp, BroadcastOp>(op)) return axes;
  if (!isa<ReshapeOp>(op)) return std::nullopt;
  const ArrayRef<int64_t> from = shape_of(op->getOperand(0)), to = shape_of(op->getResult(0));
  Axes source(from.size(), -1);
  size_t next = 0;
  for (auto [axis, extent] : llvm::zip(source, from)) {
    if (extent == 1) continue;
    while (to[next] == 1) ++next;
    if (to[next] != extent) return std::nullopt;
    axis = axes[next++];
  }
  return source;
}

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

  std::optional<Ramp> ramp_of(Value value, const Axes& axes, int depth) const {
    if (!is_tile(value)) return flat(forms_.of(value));
    Operation* op = value.getDefiningOp();
    if (!op || depth == 0) return std::nullopt;
    if (auto iota = dyn_cast<IotaOp>(op)) {
      Ramp ramp = flat({});
      if (shape_of(iota)[iota.getAxis()] > 1) ramp.steps[axes[iota.getAxis()]] = 1;
      return ramp;
    }
    if (const std::optional<Axes> source = source_axes(op, axes))
      return ramp_of(op->getOperand(0), *source, depth - 1);
    if (!isa<arith::AddIOp, arith::SubIOp, arith::ExtSIOp>(op)) return std::nullopt;
    std::optional<Ramp> first = ramp_of(op->getOperand(0), axes, depth - 1);
    if (!first || isa<arith::ExtSIOp>(op)) return first && is_small(*first) ? first : std::nullopt;
    const std::optional<Ramp> second = ramp_of(op->getOperand(1), axes, depth - 1);
    if (!second) return std::nullopt;
    return first->add(*second, isa<arith::AddIOp>(op) ? 1 : -1);
  }

  static bool is_small(const Ramp& ramp) {
    return ramp.start.terms.empty() && std::abs(ramp.start.constant) <= most_offset &&
           llvm::all_of(ramp.steps, [](int64_t step) { return std::abs(step) <= 1; });
  }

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
          return is_small(side) || is_small(side.add(edge, -1));
        });
        if (exact && gap.is_constant() && is_small(gap) &&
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
    std::optional<Ramp> a = ramp_of(compare.getLhs(), axes, most_depth),
                        b = ramp_of(compare.getRhs(), axes, most_depth);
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
