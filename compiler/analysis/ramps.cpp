#include "compiler/analysis/ramps.h"

#include "compiler/ir/facts.h"

namespace kiln::ir {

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

std::optional<Ramp> Ramp::of(Value value, const Axes& axes, size_t rank, const Linearizer& forms,
                             int depth) {
  Ramp ramp{is_tile(value) ? Linear() : forms.of(value), SmallVector<int64_t>(rank)};
  if (!is_tile(value)) return ramp;
  Operation* op = value.getDefiningOp();
  if (!op || depth == 0) return std::nullopt;
  if (auto iota = dyn_cast<IotaOp>(op)) {
    if (shape_of(iota)[iota.getAxis()] > 1) ramp.steps[axes[iota.getAxis()]] = 1;
    return ramp;
  }
  if (const std::optional<Axes> source = source_axes(op, axes))
    return of(op->getOperand(0), *source, rank, forms, depth - 1);
  if (!isa<arith::AddIOp, arith::SubIOp, arith::ExtSIOp>(op)) return std::nullopt;
  std::optional<Ramp> first = of(op->getOperand(0), axes, rank, forms, depth - 1);
  if (!first || isa<arith::ExtSIOp>(op))
    return first && first->is_small() && bytes_of(getElementTypeOrSelf(op->getOperand(0))) >= 4
               ? first
               : std::nullopt;
  const std::optional<Ramp> second = of(op->getOperand(1), axes, rank, forms, depth - 1);
  if (!second) return std::nullopt;
  return first->add(*second, isa<arith::AddIOp>(op) ? 1 : -1);
}

Ramp& Ramp::add(const Ramp& other, int64_t factor) {
  start.add(other.start, factor);
  for (auto [step, more] : llvm::zip(steps, other.steps)) step += more * factor;
  return *this;
}

bool Ramp::is_small() const {
  constexpr int64_t most_offset = 1 << 20;
  return start.terms.empty() && std::abs(start.constant) <= most_offset &&
         llvm::all_of(steps, [](int64_t step) { return std::abs(step) <= 1; });
}

}  // namespace kiln::ir
