#include "dsl/mma.h"

#include "compiler/schedule/schedule.h"
#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/explicit/tiled_mma.h"
#include "dsl/trace/partition.h"

namespace kiln {

using namespace detail;

namespace {

DType dtype_of(const MmaOperand& operand) {
  return operand.tensor ? operand.tensor->dtype() : operand.tile.dtype();
}
Shape shape_of(const MmaOperand& operand) {
  if (operand.tensor && is_threads_own(*operand.tensor))
    return tile_layout_of(*operand.tensor).shape;
  return operand.tensor ? tile_shape(*operand.tensor, "mma") : operand.tile.shape();
}
Value tile_of(const MmaOperand& operand) {
  return operand.tensor ? load(*operand.tensor) : operand.tile;
}
DType accumulator_for(DType input) {
  return is_float(input) ? working_type(input) : size_of(input) == 8 ? i64 : i32;
}

/// Tensor cores take bytes as they are, so a product can read loaded bytes that a bitcast calls
/// fp8.
mlir::Value as_loaded(mlir::Value tile) {
  if (auto bits = tile.getDefiningOp<arith::BitcastOp>())
    return mlir::getElementTypeOrSelf(bits.getIn()).isInteger(8) ? bits.getIn() : tile;
  auto permute = tile.getDefiningOp<ir::PermuteOp>();
  const mlir::Value source = permute ? as_loaded(permute.getSource()) : nullptr;
  if (!source || source == permute.getSource()) return tile;
  return tracing().emit<ir::PermuteOp>(permute.getType().clone(mlir::getElementTypeOrSelf(source)),
                                       source, permute.getOrder());
}

mlir::Value operand_of(const MmaOperand& operand) {
  const bool in_place = operand.tensor && operand.tensor->state().is_shared() &&
                        operand.tensor->state().is_box() && !operand.tensor->state().peer.defined();
  return in_place ? select(*operand.tensor, "mma").window
                  : as_loaded(tracing().get(tile_of(operand)));
}

MmaOperand batch_of(const MmaOperand& operand, int64_t index) {
  const Shape shape = shape_of(operand);
  if (shape.size() == 2) return operand;
  if (shape[0] == 1) index = 0;
  return operand.tensor ? MmaOperand((*operand.tensor)[index])
                        : MmaOperand(squeeze(slice(operand.tile, 0, index, 1), 0));
}

Shape result_shape(const MmaOperand& a, const MmaOperand& b, const TiledMma* tiled) {
  const Shape left = shape_of(a), right = shape_of(b);
  const auto batch = [](const Shape& shape) { return shape.size() == 3 ? shape[0] : 1; };
  const auto is_matrix = [](const Shape& shape) { return shape.size() == 2 || shape.size() == 3; };
  if (!is_matrix(left) || !is_matrix(right) || left.back() != right.rbegin()[1] ||
      (batch(left) != batch(right) && std::min(batch(left), batch(right)) != 1))
    reject("mma: [{}] by [{}] is not [M,K] by [K,N]", fmt::join(left, ","), fmt::join(right, ","));
  if (tiled) check_operand_types(tiled->atom(), dtype_of(a), dtype_of(b));
  if ((!tiled && dtype_of(a) != dtype_of(b)) || dtype_of(a) == boolean)
    reject("mma: the operands are {} and {}; cast them to one type of number", name_of(dtype_of(a)),
           name_of(dtype_of(b)));
  Shape shape{left.rbegin()[1], right.back()};
  if (left.size() == 3 || right.size() == 3)
    shape.insert(shape.begin(), std::max(batch(left), batch(right)));
  return shape;
}

Value multiply(const MmaOperand& a, const MmaOperand& b, const Value& accumulator,
               const TiledMma* tiled, bool async) {
  Trace& trace = Trace::in_launch(a.where, "mma");
  const Shape shape = result_shape(a, b, tiled);
  const DType input = dtype_of(a),
              type = tiled ? tiled->atom().accumulator : accumulator_for(input);
  if ((!Trace::literal(accumulator) && accumulator.dtype() != type) ||
      (accumulator.rank() > 0 && accumulator.shape() != shape))
    reject("mma: the accumulator must be {}[{}], not {}", name_of(type), fmt::join(shape, ","),
           to_string(accumulator));
  const Value start = full(shape, accumulator, type);
  if (shape.size() == 3) {
    Values products;
    for (int64_t i = 0; i < shape[0]; ++i)
      products.push_back(
          multiply(batch_of(a, i), batch_of(b, i), batch_of(start, i).tile, tiled, false));
    return stack(products, 0);
  }
  if (tiled && !tiled->is_grid()) return multiply_by_threads(*tiled, tile_of(a), tile_of(b), start);
  // Types that no instruction takes as they are fit exactly in one that some instruction does.
  const DType usable = is_fp8(input) && shape_of(a)[1] % 32 != 0 ? f16 : input == u16 ? i32 : input;
  if (usable != input && !tiled)
    return multiply(cast(tile_of(a), usable), cast(tile_of(b), usable), start, tiled, async);
  if (is_fp8(input)) require_feature(&Target::fp8, "fp8");

  const mlir::Value left = operand_of(a), right = operand_of(b);
  auto op = trace.emit<ir::MmaOp>(
      trace.type_of(type, shape), left, right, trace.get(start), mlir::Value(), mlir::ValueRange(),
      mlir::Value(), name_of(input), async,
      tiled ? trace.builder.getStringAttr(instruction_name(tiled->atom())) : nullptr);
  Value result = trace.wrap(op, type);
  if (!tiled) return result;
  trace.layout_of(result) = std::make_shared<const ThreadValueLayout>(tiled->c(shape));
  op.setAlongM(tiled->atom_layout().mode(0).size());
  op.setAlongN(tiled->atom_layout().mode(1).size());
  op.setInterleaved(true);
  return result;
}

mlir::Value pending_of(const Operand& pending, std::string_view what) {
  const mlir::Value value = Trace::in_launch(pending.where, what).get(pending);
  if (value.getType().isIntOrFloat())
    reject("{} needs the result of mma_async or copy, not {}", what, to_string(pending));
  return value;
}

}  // namespace

Value mma(const MmaOperand& a, const MmaOperand& b, const Operand& accumulator) {
  return multiply(a, b, accumulator, nullptr, false);
}
Value mma(const MmaOperand& a, const MmaOperand& b) { return multiply(a, b, 0, nullptr, false); }
Value mma(const MmaOperand& a, const MmaOperand& b, const Operand& accumulator,
          const TiledMma& tiled) {
  return multiply(a, b, accumulator, &tiled, false);
}
Value mma_async(const MmaOperand& a, const MmaOperand& b, const Operand& accumulator) {
  return multiply(a, b, accumulator, nullptr, true);
}
Value mma_async(const MmaOperand& a, const MmaOperand& b, const Operand& accumulator,
                const TiledMma& tiled) {
  return multiply(a, b, accumulator, &tiled, true);
}

Value mma_sparse(const MmaOperand& kept, const Operand& positions, const MmaOperand& b,
                 const Operand& accumulator) {
  Trace& trace = Trace::in_launch(kept.where, "mma_sparse");
  const Shape left = shape_of(kept), right = shape_of(b);
  const DType input = dtype_of(kept);
  if ((input != f16 && input != bf16) || dtype_of(b) != input)
    reject("mma_sparse: the operands must both be f16 or bf16, not {} and {}", name_of(input),
           name_of(dtype_of(b)));
  if (left.size() != 2 || right.size() != 2 || 2 * left[1] != right[0] || right[0] % 64 != 0)
    reject("mma_sparse: [{}] by [{}] is not [M,K/2] by [K,N], with K a multiple of 64",
           fmt::join(left, ","), fmt::join(right, ","));
  const Shape shape{left[0], right[1]};
  if (positions.dtype() != u16 || positions.shape() != Shape{left[0], left[1] / 8})
    reject("mma_sparse: the positions must be u16[{},{}], not {}", left[0], left[1] / 8,
           to_string(positions));
  const Value start = full(shape, converted_safely(accumulator, f32, "the accumulator"), f32);
  const mlir::Value first = operand_of(kept), second = operand_of(b);
  return trace.wrap(
      trace.emit<ir::MmaOp>(trace.type_of(f32, shape), first, second, trace.get(start),
                            trace.get(positions), mlir::ValueRange(), mlir::Value(), name_of(input),
                            false, nullptr),
      f32);
}

Value lag(int iterations, const Operand& product) {
  Trace& trace = Trace::in_launch(product.where, "lag");
  auto op = trace.get(product).getDefiningOp<ir::MmaOp>();
  if (!op || op.getAsync()) reject("lag marks the result of an mma, with no batch axis");
  if (iterations < 0 || iterations > ir::Schedule::most_lag)
    reject("lag: a product runs 0 to {} iterations late, not {}", ir::Schedule::most_lag,
           iterations);
  op->setAttr(ir::lag_attribute, trace.builder.getI64IntegerAttr(iterations));
  return product;
}

Value in_role(int role, const Operand& result) {
  Trace& trace = Trace::in_launch(result.where, "in_role");
  mlir::Operation* op = result.rank() > 0 ? trace.get(result).getDefiningOp() : nullptr;
  if (!op || llvm::isa<mlir::RegionBranchOpInterface>(op))
    reject("in_role marks a tile where it is computed, and not one that a Var has carried");
  if (role < 0 || role >= ir::Schedule::most_roles)
    reject("in_role: roles are numbered from 0 to {}, not {}", ir::Schedule::most_roles - 1, role);
  op->setAttr(ir::role_attribute, trace.builder.getI64IntegerAttr(role));
  return result;
}

Value wait(const Operand& pending) {
  const mlir::Value value = pending_of(pending, "wait");
  Trace& trace = tracing();
  Value done = trace.wrap(trace.emit<ir::WaitOp>(value.getType(), value), pending.dtype());
  trace.layout_of(done) = trace.layout_of(pending);
  return done;
}

void after(const Operand& pending, const std::function<void()>& body) {
  const mlir::Value value = pending_of(pending, "after");
  Trace& trace = tracing();
  auto op = trace.emit<ir::AfterOp>(value);
  const int scope = trace.scopes.open_plain(ScopeKind::function, op.getRegion().emplaceBlock());
  body();
  Trace::at(pending.where).scopes.close(scope);
  op.getBody()->walk([](mlir::Operation* inner) {
    if (llvm::any_of(inner->getResults(), ir::is_tile) ||
        llvm::any_of(inner->getOperands(), ir::is_tile))
      ir::fail(inner, "after: the body may only work on scalars");
  });
}

}  // namespace kiln
