#include "compiler/analysis/uniformity.h"

#include "compiler/analysis/uses.h"

namespace kiln::ir {

namespace {

bool is_id(Value value, Id id) {
  while (isa_and_nonnull<arith::ExtSIOp, AssumeOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  auto op = value.getDefiningOp<IdOp>();
  return op && op.getId() == id;
}

/// Whether `op` drops the part of the block's index that tells a cluster's blocks apart.
bool names_cluster(Operation* op, int64_t cluster) {
  if (op->getNumOperands() != 2 || !is_id(op->getOperand(0), Id::block_x)) return false;
  if (isa<arith::SubIOp>(op)) return is_id(op->getOperand(1), Id::cluster_rank);
  const std::optional<int64_t> by = constant_of(op->getOperand(1));
  if (by && isa<arith::ShRSIOp, arith::ShRUIOp>(op))
    return (int64_t{1} << (*by & 31)) % cluster == 0;
  return by && isa<arith::DivSIOp, arith::DivUIOp>(op) && *by % cluster == 0;
}

using Lookup = DataFlow<Varies>::Lookup;

Varies most_of(ValueRange values, Lookup of) {
  Varies most = Varies::by_cluster;
  for (const Value value : values) most = std::max(most, of(value));
  return most;
}

Varies reaching(Operation* op, Lookup of) {
  Varies most = Varies::by_cluster;
  while ((op = op->getParentOp())) most = std::max(most, most_of(conditions_of(op), of));
  return most;
}

Varies derive_variation(Value value, Lookup of) {
  if (scf::ForOp loop = scf::getForInductionVarOwner(value);
      loop && value == loop.getInductionVar())
    return most_of({loop.getLowerBound(), loop.getStep()}, of);
  Operation* op = value.getDefiningOp();
  auto launch = op ? op->getParentOfType<LaunchOp>() : nullptr;
  if (!launch || names_cluster(op, launch.getCluster())) return Varies::by_cluster;
  if (isa<RegionBranchOpInterface>(op)) return most_of(conditions_of(op), of);
  if (auto id = dyn_cast<IdOp>(op))
    return id.getId() <= Id::warp && !id.getUniform() ? Varies::by_thread
           : grid_axis_of(id) > 0                     ? Varies::by_cluster
                                                      : Varies::by_block;
  if (isa<AssembleOp>(op)) return Varies::by_block;
  if (isa<FragmentOp>(op) || (isa<PtxOp>(op) && !cast<PtxOp>(op).getUniform()))
    return Varies::by_thread;
  const Varies operands = most_of(op->getOperands(), of);
  if (isMemoryEffectFree(op) && op->getNumRegions() == 0) return operands;
  // Under a condition that differs, each thread makes an access of its own.
  if (isa<LoadOp, AtomicOp>(op) && reaching(op, of) == Varies::by_thread) return Varies::by_thread;
  return loads_constant(op) ? operands : std::max(operands, Varies::by_block);
}

}  // namespace

Uniformity::Uniformity(LaunchOp launch)
    : values_(launch->getParentOfType<ProgramOp>(), derive_variation, true) {}

Varies Uniformity::of(ValueRange values) const {
  return most_of(values, [&](Value value) { return values_.of(value); });
}

Varies Uniformity::of_reaching(Operation* op) const {
  return reaching(op, [&](Value value) { return values_.of(value); });
}

}  // namespace kiln::ir
