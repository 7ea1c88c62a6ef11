#include "compiler/analysis/uniformity.h"

#include "compiler/analysis/access.h"
#include "compiler/analysis/flow.h"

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

}  // namespace

Uniformity::Uniformity(LaunchOp launch) : launch_(launch) {
  while (std::exchange(changed_, false))
    launch.getBody()->walk<WalkOrder::PreOrder>([&](Operation* op) { visit(op); });
}

Varies Uniformity::of(ValueRange values) const {
  Varies most = Varies::by_cluster;
  for (const Value value : values) most = std::max(most, values_.lookup(value));
  return most;
}

void Uniformity::raise(Varies& known, Varies found) {
  changed_ |= found > known;
  known = std::max(known, found);
}

Varies Uniformity::of_results(Operation* op) const {
  const Varies operands = of(op->getOperands());
  if (auto id = dyn_cast<IdOp>(op))
    return id.getId() <= Id::warp && !id.getUniform()               ? Varies::by_thread
           : id.getId() == Id::block_y || id.getId() == Id::block_z ? Varies::by_cluster
                                                                    : Varies::by_block;
  if (isa<AssembleOp>(op)) return Varies::by_block;
  if (isa<FragmentOp>(op) || (isa<PtxOp>(op) && !cast<PtxOp>(op).getUniform()))
    return Varies::by_thread;
  if (names_cluster(op, LaunchOp(launch_).getCluster())) return Varies::by_cluster;
  if (isMemoryEffectFree(op) && op->getNumRegions() == 0) return operands;
  // Under a condition that differs, each thread makes an access of its own.
  if (isa<LoadOp, AtomicOp>(op) && of_reaching(op) == Varies::by_thread) return Varies::by_thread;
  GlobalOp tensor = isa<LoadOp>(op) ? Access::of(op)->global : nullptr;
  return tensor && tensor.getConstant() ? operands : std::max(operands, Varies::by_block);
}

void Uniformity::visit(Operation* op) {
  for (OpOperand& operand : op->getOpOperands())
    for (const Value successor : successors_of(operand)) {
      const Varies passed = of(operand.get());
      raise(values_[successor], passed);
    }
  const Varies control = of(conditions_of(op)), reached = of_reaching(op);
  if (op->getNumRegions() > 0) raise(regions_[op], std::max(control, reached));
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    const Varies counter = of({loop.getLowerBound(), loop.getStep()});
    raise(values_[loop.getInductionVar()], counter);
  }
  if (op->getNumResults() == 0) return;
  const Varies results = isa<RegionBranchOpInterface>(op) ? control : of_results(op);
  for (const Value result : op->getResults()) raise(values_[result], results);
}

}  // namespace kiln::ir
