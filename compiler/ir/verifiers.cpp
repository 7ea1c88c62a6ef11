#include "compiler/ir/facts.h"

namespace kiln::ir {

namespace {

LogicalResult expect(Operation* op, bool condition, const char* message) {
  return condition ? success() : op->emitOpError(message);
}

bool broadcasts(ArrayRef<int64_t> from, ArrayRef<int64_t> to) {
  return from.size() == to.size() && llvm::all_of(llvm::zip(from, to), [](auto extents) {
           return std::get<0>(extents) == 1 || std::get<0>(extents) == std::get<1>(extents);
         });
}

/// Whether `shape` is `base` with `extent` on `axis`.
bool differs_on(ArrayRef<int64_t> shape, ArrayRef<int64_t> base, size_t axis, int64_t extent) {
  if (axis >= base.size()) return false;
  Point expected(base);
  expected[axis] = extent;
  return shape == ArrayRef(expected);
}

template <class Op>
LogicalResult verify_combining(Op op, bool keeps_axis) {
  const size_t count = op.getSources().size();
  if (count == 0 || op.getIdentities().size() != count || op.getOutputs().size() != count ||
      op.getBody()->getNumArguments() != 2 * count)
    return op.emitOpError("needs an identity, a result and two body arguments for each source");
  const ArrayRef<int64_t> shape = shape_of(op.getSources().front());
  if (op.getAxis() >= shape.size()) return op.emitOpError("has no such axis");
  for (auto [source, result] : llvm::zip(op.getSources(), op.getOutputs()))
    if (shape_of(source) != shape ||
        !differs_on(shape_of(result), shape, op.getAxis(), keeps_axis ? shape[op.getAxis()] : 1))
      return op.emitOpError("has sources and results whose shapes disagree");
  return success();
}

template <class Op>
LogicalResult verify_access(Op op, Value data) {
  const auto window = op.getWindow().template getDefiningOp<WindowOp>();
  if (!window) return op.emitOpError("needs a window that is made in place");
  const ArrayRef<int64_t> shape = shape_of(op.getWindow());
  if (shape_of(data) != shape ||
      getElementTypeOrSelf(data) != op.getWindow().getType().getTile().getElementType())
    return op.emitOpError("moves data whose type is not the window's");
  if (op.getIndices().size() != op.getIndexAxes().size())
    return op.emitOpError("needs an axis for each index tile");
  auto fits = [&](Value v) { return !v || !is_tile(v) || broadcasts(shape_of(v), shape); };
  return expect(op, llvm::all_of(op.getIndices(), fits) && fits(op.getMask()),
                "has indices or a mask that do not broadcast to the window");
}

}  // namespace

LogicalResult LaunchOp::verify() {
  if (getGrid().size() != 3) return emitOpError("needs three grid extents");
  return expect(*this, getWarps() <= 32, "has more than 32 warps");
}

LogicalResult BroadcastOp::verify() {
  return expect(*this, broadcasts(shape_of(getSource()), shape_of(getResult())),
                "can only stretch axes of extent 1");
}

LogicalResult PermuteOp::verify() {
  const ArrayRef<int64_t> source = shape_of(getSource());
  const auto axes = llvm::seq<int>(static_cast<int>(source.size()));
  if (!std::is_permutation(getOrder().begin(), getOrder().end(), axes.begin(), axes.end()))
    return emitOpError("needs each axis once");
  const Point expected = llvm::map_to_vector<4>(getOrder(), [&](int a) { return source[a]; });
  return expect(*this, ArrayRef(expected) == shape_of(getResult()), "has the wrong shape");
}

LogicalResult ExtractOp::verify() {
  const ArrayRef<int64_t> source = shape_of(getSource()), result = shape_of(getResult());
  return expect(*this,
                getAxis() < result.size() &&
                    differs_on(result, source, getAxis(), result[getAxis()]) &&
                    static_cast<int64_t>(getBegin()) + result[getAxis()] <= source[getAxis()],
                "reaches outside its source");
}

LogicalResult IotaOp::verify() {
  return expect(*this, getAxis() < shape_of(getResult()).size(), "has no such axis");
}

LogicalResult ConcatOp::verify() {
  const ArrayRef<int64_t> result = shape_of(getResult());
  int64_t total = 0;
  for (Value source : getSources()) {
    const ArrayRef<int64_t> shape = shape_of(source);
    if (getAxis() >= shape.size() || !differs_on(shape, result, getAxis(), shape[getAxis()]))
      return emitOpError("has sources that differ on another axis");
    total += shape[getAxis()];
  }
  return expect(*this, total > 0 && total == result[getAxis()], "has the wrong length");
}

LogicalResult ReduceOp::verify() { return verify_combining(*this, false); }

LogicalResult ScanOp::verify() { return verify_combining(*this, true); }

LogicalResult GlobalOp::verify() {
  const size_t rank = getType().getRank();
  return expect(*this, getExtents().size() == rank && getStrides().size() == rank,
                "needs an extent and a stride for each axis");
}

LogicalResult AllocOp::verify() {
  return expect(*this, std::ssize(getShape()) == getType().getRank(),
                "needs an extent for each axis");
}

LogicalResult WindowOp::verify() {
  const int rank = getRoot().getType().getRank();
  if (!isa_and_nonnull<GlobalOp, AllocOp>(getRoot().getDefiningOp()))
    return emitOpError("needs a tensor that is made in place");
  if (std::ssize(getOrigin()) != rank || getBegin().size() != getEnd().size() ||
      (!getEnd().empty() && std::ssize(getEnd()) != rank))
    return emitOpError("needs a coordinate, and both edges or none, for each axis of the tensor");
  return expect(*this,
                getAxes().size() == shape_of(getResult()).size() &&
                    llvm::all_of(getAxes(), [&](int axis) { return axis >= -1 && axis < rank; }),
                "needs an axis of the tensor, or -1, for each axis of the tile");
}

LogicalResult LoadOp::verify() { return verify_access(*this, getResult()); }

LogicalResult StoreOp::verify() { return verify_access(*this, getValue()); }

LogicalResult AtomicOp::verify() {
  const size_t needed = getUpdate() == Update::load ? 0 : getUpdate() == Update::cas ? 2 : 1;
  if (getValues().size() != needed) return emitOpError("has the wrong number of values");
  return verify_access(*this, getResult());
}

LogicalResult MmaOp::verify() {
  const ArrayRef<int64_t> a = shape_of(getA()), b = shape_of(getB()), c = shape_of(getResult());
  if (a.size() != 2 || b.size() != 2 || c.size() != 2 || a[0] != c[0] ||
      a[1] * (getPositions() ? 2 : 1) != b[0] || b[1] * (getPair() ? 2 : 1) != c[1])
    return emitOpError("needs shapes [M,K], [K,N] and [M,N]");
  if (getScales().size() != (getGroup() > 0 ? 2 : 0))
    return emitOpError("needs two tiles of scales with a group, and none without");
  return expect(*this,
                !getPositions() ||
                    (b[0] % 64 == 0 && Point(shape_of(getPositions())) == Point{a[0], b[0] / 16}),
                "needs positions of [M,K/16], and K a multiple of 64");
}

LogicalResult CopyOp::verify() {
  if (getIndices().size() != getIndexAxes().size())
    return emitOpError("needs an axis for each index");
  return expect(*this, getSource().getType() == getDestination().getType(),
                "needs windows of one type");
}

}  // namespace kiln::ir
