// Gives each matrix in tensor memory its columns, and the launch a word of shared memory in which
// the hardware says where they start.
//
//   kiln.tmem_alloc "acc" {columns = 64}   =>   kiln.tmem_alloc "acc" {columns = 64, offset = 0}

#include "compiler/ir/tensor_memory.h"
#include "compiler/passes/first_fit.h"
#include "compiler/passes/passes.h"

namespace kiln::ir {

namespace {

constexpr int64_t column_alignment = 8, least_allocation = 32;
/// An SM has this much more shared memory than a block may, and keeps as much for each block.
constexpr int64_t reserved_shared_bytes = 1024;

SmallVector<Allocation> find_matrices(LaunchOp launch) {
  const ProgramOrder order(launch);
  const Liveness liveness(launch);
  SmallVector<Allocation> matrices;
  for (TmemAllocOp tmem : collect<TmemAllocOp>(launch)) {
    const Team team(tmem);
    Allocation matrix{
        .op = tmem, .size = round_up(columns_taken(tmem), column_alignment), .owner = team.role};
    if (tmem.getTransient() && !tmem.getPair() && uses_pairs(launch))
      fail(tmem, "mma: a launch with paired tensor memory can have no other kind of product");
    // Nothing orders a role's last use of its columns before the block's next.
    if (tmem.getTransient() && (team.role || collect<RoleOp>(launch).empty())) {
      Block* block = tmem->getBlock();
      matrix.first = order.start_of(tmem, block);
      matrix.last = order.end_of(liveness.getLiveness(block)->getEndOperation(tmem, tmem), block);
    }
    matrices.push_back(matrix);
  }
  return matrices;
}

/// Each copy of a role gets a range of columns to itself, so that its matrices can overlap as well.
int64_t place(ArrayRef<Allocation> matrices) {
  llvm::MapVector<Operation*, SmallVector<Allocation>> groups;
  for (const Allocation& matrix : matrices) {
    const Team team(matrix.op);
    groups[team.copies > 1 ? team.role : nullptr].push_back(matrix);
  }
  int64_t total = 0;
  for (auto& [role, own] : groups) {
    const int64_t stride = place_first_fit(own, true);
    for (const Allocation& matrix : own) {
      auto tmem = cast<TmemAllocOp>(matrix.op);
      tmem.setOffset(total + matrix.offset);
      if (role) tmem.setStride(stride);
    }
    total += stride * Team(own.front().op).copies;
  }
  return total;
}

}  // namespace

void allocate_tensor_memory(LaunchOp launch) {
  if (collect<TmemAllocOp>(launch).empty()) return;
  SmallVector<Allocation> matrices = find_matrices(launch);
  const int64_t total = place(matrices);
  for (Allocation& matrix : matrices) matrix.size *= Team(matrix.op).copies;
  llvm::stable_sort(matrices, [](const auto& a, const auto& b) { return a.size > b.size; });
  if (total > tensor_memory_columns)
    fail(matrices.front().op, "the block needs {} columns of tensor memory, and has {}{}", total,
         tensor_memory_columns, describe(matrices, "columns"));
  for (TmemMmaOp product : collect<TmemMmaOp>(launch))
    if (uses_pairs(launch) && !product.getMatrix().getDefiningOp<TmemAllocOp>().getPair())
      fail(product,
           "start_mma: in a launch with paired tensor memory, all accumulators must be paired");

  const int64_t columns =
      static_cast<int64_t>(llvm::PowerOf2Ceil(std::max(total, least_allocation)));
  const int64_t address = round_up(launch.getSharedBytes(), 4),
                most = target_of(launch).shared_bytes;
  if (address + 4 > most)
    fail(launch, "tensor memory needs 4 bytes of shared memory, and none is left");
  // A block that started and then waited for columns could keep its cluster waiting for ever. So
  // ask for so much shared memory that no more blocks share an SM than have columns.
  const int64_t too_many = tensor_memory_columns / columns + 1;
  launch.setSharedBytes(
      std::max(address + 4, (most + reserved_shared_bytes) / too_many - reserved_shared_bytes + 1));
  Builder builder(launch);
  launch->setAttr(tensor_columns_attribute, builder.getI64IntegerAttr(columns));
  launch->setAttr(tensor_address_attribute, builder.getI64IntegerAttr(address));
  explain(launch, fmt::format("{} columns of tensor memory", columns));
}

}  // namespace kiln::ir
