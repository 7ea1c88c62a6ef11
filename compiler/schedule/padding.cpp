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
  ImplicitLocOpBuilder at(load.getLoc(), load->getNextNode());
  const auto number = [&](int64_t n, int bits) -> Value {
    return arith::ConstantIntOp::create(at, n, bits);
  };
  const auto wide = [&](Value x) -> Value {
    return x.getType().isInteger(64) ? x : arith::ExtSIOp::create(at, at.getI64Type(), x);
  };
  // Each edge counts from the origin, and is clamped to the tile so that it fits in 32 bits.
  SmallVector<std::tuple<int, arith::CmpIPredicate, Value>> edges;
  Value is_cut = number(access.mask ? 1 : 0, 1);
  for (auto [axis, end] : llvm::enumerate(access.window.getEnd())) {
    const int along = access.axis_along(static_cast<int>(axis));
    const int64_t extent = along < 0 ? 1 : access.shape[along];
    for (auto [inside, edge] : {std::pair(sge, access.window.getBegin()[axis]), {slt, end}}) {
      Value steps = arith::SubIOp::create(at, wide(edge), wide(access.origin[axis]));
      steps = arith::MaxSIOp::create(at, steps, number(0, 64));
      steps = arith::MinSIOp::create(at, steps, number(extent, 64));
      steps = arith::TruncIOp::create(at, at.getI32Type(), steps);
      edges.emplace_back(along, inside, steps);
      const Value cuts =
          arith::CmpIOp::create(at, ne, steps, number(inside == sge ? 0 : extent, 32));
      is_cut = arith::OrIOp::create(at, is_cut, cuts);
    }
  }

  // Most tiles cross no edge, and are spared the work on each element.
  auto branch = scf::IfOp::create(at, load.getType(), is_cut, true);
  load.getResult().replaceAllUsesWith(branch.getResult(0));
  at.setInsertionPointToStart(branch.elseBlock());
  scf::YieldOp::create(at, load.getResult());
  at.setInsertionPointToStart(branch.thenBlock());
  const auto whole = [&](Value value) -> Value {
    const Type type = RankedTensorType::get(access.shape, getElementTypeOrSelf(value));
    if (value.getType() == type) return value;
    if (is_tile(value)) return BroadcastOp::create(at, type, value);
    return SplatOp::create(at, type, value);
  };
  Value kept = whole(access.mask ? access.mask : number(1, 1));
  for (auto [along, inside, steps] : edges) {
    const Value edge = whole(steps);
    const Value place =
        along < 0 ? whole(number(0, 32)) : IotaOp::create(at, edge.getType(), along);
    kept = arith::AndIOp::create(at, kept, arith::CmpIOp::create(at, inside, place, edge));
  }
  const Value padded =
      arith::SelectOp::create(at, kept, load.getResult(), whole(load.getPadding()));
  scf::YieldOp::create(at, padded);
}

}  // namespace kiln::ir
