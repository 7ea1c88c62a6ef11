#include "compiler/schedule/padding.h"

#include "compiler/analysis/access.h"

namespace kiln::ir {

bool has_padding(LoadOp load) {
  return load.getPadding() && !matchPattern(load.getPadding(), m_PosZeroFloat()) &&
         !matchPattern(load.getPadding(), m_Zero());
}

void restore_padding(LoadOp load) {
  using enum arith::CmpIPredicate;
  if (!has_padding(load)) return;
  Access access = *Access::of(load);
  IrBuilder at = IrBuilder::after(load);
  // Each edge counts from the origin, and is clamped to the tile so that it fits in 32 bits.
  SmallVector<std::tuple<int, arith::CmpIPredicate, Value>> edges;
  Value is_cut = at.flag(static_cast<bool>(access.mask));
  for (auto [axis, end] : llvm::enumerate(access.window.getEnd())) {
    const int64_t extent = access.extent_along(axis);
    for (auto [inside, edge] : {std::pair(sge, access.window.getBegin()[axis]), {slt, end}}) {
      Value steps = at.sub(at.wide(edge), at.wide(access.origin[axis]));
      steps = at.make<arith::MaxSIOp>(steps, at.wide(at.i32(0)));
      steps = at.resize(at.make<arith::MinSIOp>(steps, at.wide(at.i32(extent))), at.getI32Type());
      edges.emplace_back(access.axis_along(axis), inside, steps);
      is_cut =
          at.make<arith::OrIOp>(is_cut, at.compare(ne, steps, at.i32(inside == sge ? 0 : extent)));
    }
  }

  const auto whole = [&](Value value) -> Value {
    const Type type = RankedTensorType::get(access.shape, getElementTypeOrSelf(value));
    if (value.getType() == type) return value;
    if (is_tile(value)) return at.emit<BroadcastOp>(type, value);
    return at.emit<SplatOp>(type, value);
  };
  // Most tiles cross no edge, and are spared the work on each element.
  const SmallVector<OpOperand*> uses(llvm::make_pointer_range(load->getUses()));
  const Registers padded = at.when(is_cut, access.data, [&] {
    Value kept = whole(access.mask ? access.mask : at.flag(true));
    for (auto [along, inside, steps] : edges) {
      const Value edge = whole(steps);
      const Value place = along < 0 ? whole(at.i32(0)) : at.emit<IotaOp>(edge.getType(), along);
      kept = at.make<arith::AndIOp>(kept, at.make<arith::CmpIOp>(inside, place, edge));
    }
    return Registers{at.select(kept, load, whole(load.getPadding()))};
  });
  for (OpOperand* use : uses) use->set(padded.front());
}

}  // namespace kiln::ir
