#include "dsl/trace/tile_layouts.h"

#include "compiler/analysis/flow.h"
#include "compiler/ir/distribution.h"
#include "compiler/passes/passes.h"
#include "mlir/IR/Verifier.h"

namespace kiln::detail {

namespace {

using Question = mlir::UnrealizedConversionCastOp;

/// From (thread, value) to a column-major index into a tile of `shape`, or where the pattern
/// overhangs the tile, to its coordinates. Each warpgroup may hold a share of it, of type `held`.
Layout thread_value_layout(mlir::RankedTensorType held, llvm::ArrayRef<int64_t> shape) {
  const ir::Distribution tile(held);
  const auto axes = llvm::seq(tile.rank());
  const bool overhangs = llvm::any_of(axes, [&](int axis) { return tile.is_padded(axis); });
  std::vector<Layout::Leaf> threads, values;
  const auto add = [&](std::vector<Layout::Leaf>& leaves, const ir::Digit& digit) {
    if (digit.extent == 1) return;
    if (digit.axis == ir::Digit::nowhere) return leaves.push_back({digit.extent, 0});
    const Int index = digit.step * ir::product(shape.take_front(digit.axis));
    leaves.push_back({digit.extent, overhangs ? Int(digit.step).along(digit.axis) : index});
  };
  for (const ir::Digit& digit : tile.digits()) add(threads, digit);
  for (const int axis : llvm::reverse(axes)) {
    const int64_t share = held.getDimSize(axis);
    add(threads, {shape[axis] / share, axis, share});
    int64_t covered = 1;
    for (const ir::Digit& digit : tile.digits_on(axis)) {
      add(values, {digit.step / covered, axis, covered});
      covered = digit.step * digit.extent;
    }
    add(values, {ir::ceil_div(share, covered), axis, covered});
  }
  return Layout::of({Layout::from_leaves(threads), Layout::from_leaves(values)});
}

/// Passes replace loops and branches, but copy other operations with their attributes. What a loop
/// carries has the layout of what its body hands on.
mlir::OpResult made_by(mlir::Value tile) {
  llvm::SetVector<mlir::Value> sources;
  sources.insert(tile);
  for (size_t next = 0;; ++next) {
    const auto operands = ir::predecessors_of(sources[next]);
    if (operands.empty()) return llvm::cast<mlir::OpResult>(sources[next]);
    for (mlir::OpOperand* operand : llvm::reverse(operands)) sources.insert(operand->get());
  }
}

}  // namespace

TileLayouts::Key TileLayouts::key_of(mlir::Location where, mlir::Type type) {
  return {where.getAsOpaquePointer(), type.getAsOpaquePointer()};
}

std::string TileLayouts::of(mlir::Value tile, mlir::OpBuilder& builder) {
  if (!is_found_) {
    is_asked_ = true;
    Question::create(builder, tile.getLoc(), tile.getType(), tile);
    return "";
  }
  auto& [layouts, next] = answers_[key_of(tile.getLoc(), tile.getType())];
  return layouts.empty() ? "" : layouts[next++ % layouts.size()];
}

void TileLayouts::find(mlir::ModuleOp module) {
  is_found_ = true;
  const mlir::ScopedDiagnosticHandler quiet(module.getContext(), [](mlir::Diagnostic&) {});
  if (failed(mlir::verify(module))) return;
  struct Asked {
    std::string attribute;
    Key key;
    mlir::RankedTensorType type;
    unsigned result;
  };
  std::vector<Asked> asked;
  for (Question question : ir::collect<Question>(module)) {
    const mlir::Value tile = question.getOperand(0);
    const mlir::OpResult source = made_by(tile);
    asked.push_back({fmt::format("kiln.asked{}", asked.size()),
                     key_of(question.getLoc(), tile.getType()),
                     llvm::cast<mlir::RankedTensorType>(tile.getType()), source.getResultNumber()});
    mlir::OpBuilder builder(question);
    source.getOwner()->setAttr(asked.back().attribute, builder.getUnitAttr());
    // The passes would drop a tile that has no other use.
    if (tile.hasOneUse()) ir::PrintOp::create(builder, question.getLoc(), "", tile);
    question.erase();
  }
  for (ir::LaunchOp launch : ir::collect<ir::LaunchOp>(module))
    for (const ir::NamedPass* pass = ir::all_passes().begin(); pass->run != ir::stage_stores;
         ++pass)
      pass->run(launch);
  const auto operations = ir::collect<mlir::Operation*>(module);
  for (const Asked& tile : asked) {
    const auto* found =
        llvm::find_if(operations, [&](mlir::Operation* op) { return op->hasAttr(tile.attribute); });
    std::string& layout = answers_[tile.key].layouts.emplace_back();
    if (found == operations.end()) continue;
    const mlir::Type held = (*found)->getResult(tile.result).getType();
    layout = to_string(
        thread_value_layout(llvm::cast<mlir::RankedTensorType>(held), tile.type.getShape()));
  }
}

}  // namespace kiln::detail
