#include "kiln/compiler/ir/cells.h"
#include "kiln/compiler/ir/facts.h"
#include "kiln/compiler/passes/passes.h"

namespace kiln::ir {

namespace {

constexpr int64_t column_alignment = 8, least_allocation = 32;
/// An SM has this much more shared memory than a block may, and keeps as much for each block.
constexpr int64_t reserved_shared_bytes = 1024;

struct Matrix {
  CellsOp op;
  int64_t columns = 0, offset = 0;
  int first = 0, last = 0;  // Its lifetime, in program order.

  bool may_overlay(Matrix other) const {
    return CellsOp(op).getTransient() && other.op.getTransient() &&
           Team(op).role == Team(other.op).role && Team(op).copies == 1 &&
           (last < other.first || other.last < first);
  }
};

SmallVector<Matrix> find_matrices(LaunchOp launch) {
  DenseMap<Operation*, int> starts;
  launch.walk<WalkOrder::PreOrder>([&](Operation* op) { starts.try_emplace(op, starts.size()); });
  SmallVector<Matrix> matrices;
  for (CellsOp cells : collect<CellsOp>(launch)) {
    Matrix matrix{cells, round_up(columns_taken(cells), column_alignment) * Team(cells).copies, 0,
                  starts.at(cells)};
    for (Operation* user : cells->getUsers())
      cells->getBlock()->findAncestorOpInBlock(*user)->walk(
          [&](Operation* inner) { matrix.last = std::max(matrix.last, starts.at(inner)); });
    matrices.push_back(matrix);
  }
  llvm::stable_sort(matrices,
                    [](const Matrix& a, const Matrix& b) { return a.columns > b.columns; });
  return matrices;
}

int64_t place(MutableArrayRef<Matrix> matrices) {
  int64_t total = 0;
  for (auto [index, matrix] : llvm::enumerate(matrices)) {
    for (bool moved = true; std::exchange(moved, false);) {
      for (const Matrix& other : matrices.take_front(index)) {
        if (matrix.may_overlay(other) || other.offset + other.columns <= matrix.offset ||
            matrix.offset + matrix.columns <= other.offset)
          continue;
        matrix.offset = other.offset + other.columns;
        moved = true;
      }
    }
    total = std::max(total, matrix.offset + matrix.columns);
  }
  return total;
}

}  // namespace

void allocate_cells(LaunchOp launch) {
  SmallVector<Matrix> matrices = find_matrices(launch);
  if (matrices.empty()) return;
  const int64_t total = place(matrices);
  if (total > tensor_memory_columns) {
    std::string parts;
    for (Matrix matrix : ArrayRef(matrices).take_front(6))
      parts += fmt::format("\n  {} columns for '{}' ({})", matrix.columns,
                           matrix.op.getName().str(), describe(matrix.op.getLoc()));
    fail(matrices.front().op, "the block needs {} columns of tensor memory, and has {}{}", total,
         tensor_memory_columns, parts);
  }
  for (Matrix& matrix : matrices) {
    matrix.op.setOffset(matrix.offset);
    if (uses_pairs(launch) && matrix.op.getTransient())
      fail(matrix.op, "mma: a launch with paired tensor memory can have no other kind of product");
  }
  for (CellsMmaOp product : collect<CellsMmaOp>(launch))
    if (uses_pairs(launch) && !product.getCells().getDefiningOp<CellsOp>().getPair())
      fail(product, "start_mma: in a launch with paired tensor memory, all sums must be paired");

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
