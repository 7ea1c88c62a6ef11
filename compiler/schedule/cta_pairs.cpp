// CTA pairs. Where two blocks need the same right operand, each loads half of its columns, and one
// instruction multiplies for both. That halves what each reads of it, from L2 and from its stages.
//
//   %b = kiln.load <b[%k, %j]> : 64x256     =>     %b = kiln.load <b[%k, %j + 128 rank]> : 64x128
//   kiln.mma %a, %b, %acc                          kiln.mma %a, %b, %acc {pair}

#include "compiler/schedule/cta_pairs.h"

#include "compiler/analysis/access.h"
#include "compiler/analysis/uniformity.h"
#include "compiler/analysis/uses.h"
#include "compiler/passes/passes.h"
#include "compiler/schedule/producer.h"

namespace kiln::ir {
namespace {

/// The load that only this product uses as its right operand, or null; and its axis of columns.
std::pair<LoadOp, int> right_operand_of(MmaOp op) {
  auto permute = op.getB().getDefiningOp<PermuteOp>();
  const Value tile = permute ? permute.getSource() : op.getB();
  if (!op.getB().hasOneUse() || !tile.hasOneUse()) return {};
  return {tile.getDefiningOp<LoadOp>(), permute ? permute.getOrder()[1] : 1};
}

void take_half(MmaOp op) {
  auto [load, axis] = right_operand_of(op);
  IrBuilder at(load);
  const Value half =
      share_of_window(at, load.getWindow(), axis, 2, at.emit<IdOp>(Id::cluster_rank));
  load.getWindowMutable().assign(half);
  const RankedTensorType tile = cast<WindowType>(half.getType()).getTile();
  load.getResult().setType(tile);
  Value(op.getB()).setType(tile.clone({tile.getDimSize(1 - axis), tile.getDimSize(axis)}));
  op.setPair(true);
  explain(op, "a pair of blocks multiplies together, and each loads half of the right operand");
}

}  // namespace

bool only_sums_in_tensor_memory(MmaOp op) {
  return target_of(op).tensor_memory && !op.getAsync() && !op.getAtom() && !op.getPositions() &&
         comes_from_memory(op.getA()) && suits_warpgroups(op, Team(op).warps);
}

bool can_pair_products(LaunchOp launch, function_ref<bool(LoadOp)> is_shared) {
  const auto can_pair = [&](MmaOp op) {
    auto [load, axis] = right_operand_of(op);
    if (!load || op.getPair() || !only_sums_in_tensor_memory(op)) return false;
    const int64_t rows = shape_of(op)[0], columns = shape_of(op)[1];
    return rows % 128 == 0 && columns % 32 == 0 && columns <= 256 && loads_constant(load) &&
           load.getIndices().empty() && !load.getMask() && load->getBlock() == op->getBlock() &&
           is_shared(load);
  };
  return target_of(launch).tensor_memory && holds<MmaOp>(*launch) && !holds<RoleOp>(*launch) &&
         launch.getOccupancy() <= 1 && llvm::all_of(collect<MmaOp>(launch), can_pair) &&
         obstacle_to_producer(launch, launch).empty();
}

void pair_products(LaunchOp launch, ArrayRef<LoadOp> shared) {
  if (launch.getCluster() != 2 || !target_of(launch).tensor_memory) return;
  const Uniformity uniformity(launch);
  const auto is_shared = [&](LoadOp load) {
    return llvm::is_contained(shared, load) || uniformity.is_shared(load);
  };
  if (can_pair_products(launch, is_shared)) llvm::for_each(collect<MmaOp>(launch), take_half);
}

}  // namespace kiln::ir
