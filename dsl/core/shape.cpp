#include "dsl/core/shape.h"

#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/memory.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

namespace {

template <class Op, class... Extra>
Value rearranged(const Value& x, const Shape& shape, const Extra&... extra) {
  Trace& trace = tracing();
  const mlir::Value source = trace.get(cast(x, x.dtype()));
  return trace.wrap(trace.emit<Op>(trace.type_of(x.dtype(), shape), source, extra...), x.dtype());
}

Shape with_extent(Shape shape, int axis, int64_t extent) {
  shape[axis] = extent;
  return shape;
}

}  // namespace

Value full(const Shape& shape, const Operand& value, DType type) {
  return broadcast_to(cast(value, type), shape);
}
Value zeros(const Shape& shape, DType type, Location where) {
  return full(shape, {0, where}, type);
}
Value ones(const Shape& shape, DType type, Location where) { return full(shape, {1, where}, type); }
Value zeros_like(const Operand& x) { return zeros(x.shape(), x.dtype(), x.where); }
Value arange(int64_t count, Location where) { return kiln::iota({count}, 0, where); }

Value iota(const Shape& shape, int axis, Location where) {
  Trace& trace = Trace::at(where);
  axis = checked_axis(axis, static_cast<int>(shape.size()), "iota");
  const Shape line = with_extent(Shape(shape.size(), 1), axis, shape[axis]);
  return trace.wrap(trace.emit<ir::IotaOp>(trace.type_of(i32, line), axis), i32);
}

Value tile_of(const Shape& shape, const Values& elements, DType type, Location where) {
  constexpr int64_t most = 4096;
  Trace::at(where).type_of(type, shape);
  if (std::ssize(elements) != ir::product(shape) || std::ssize(elements) > most)
    reject("tile_of: [{}] needs {} scalars, of at most {}, and got {}", fmt::join(shape, ","),
           ir::product(shape), most, elements.size());
  const Value index = arange(std::ssize(elements));
  Value tile = zeros(index.shape(), type);
  for (auto [position, element] : llvm::enumerate(elements))
    tile = kiln::where(index == position, cast(reshape(element, {}), type), tile);
  return reshape(tile, shape);
}

Value reshape(const Operand& x, const Shape& wanted) {
  Trace& trace = Trace::at(x.where);
  Shape shape = wanted;
  const int64_t count = ir::product(x.shape());
  if (const auto open = llvm::find(shape, -1); open != shape.end()) {
    *open = 1;
    trace.type_of(x.dtype(), shape);
    *open = std::max<int64_t>(1, count / ir::product(shape));
  }
  trace.type_of(x.dtype(), shape);
  if (ir::product(shape) != count)
    reject("reshape: {} cannot become [{}]", to_string(x), fmt::join(wanted, ","));
  if (shape == x.shape()) return x;
  if (shape.empty()) return rearranged<ir::ItemOp>(x, shape);
  return x.rank() == 0 ? rearranged<ir::SplatOp>(x, shape) : rearranged<ir::ReshapeOp>(x, shape);
}

Value expand_dims(const Operand& x, int axis) {
  Trace::at(x.where);
  Shape shape = x.shape();
  shape.insert(shape.begin() + checked_axis(axis, x.rank() + 1, "expand_dims"), 1);
  return reshape(x, shape);
}

Value squeeze(const Operand& x, int axis) {
  Trace::at(x.where);
  Shape shape = x.shape();
  shape.erase(shape.begin() + checked_axis(axis, x.rank(), "squeeze"));
  return reshape(x, shape);
}

Value broadcast_to(const Operand& x, const Shape& shape) {
  Trace::at(x.where);
  Shape own = x.shape();
  if (own == shape) return x;
  if (own.empty()) return rearranged<ir::SplatOp>(x, shape);
  if (own.size() < shape.size()) own.insert(own.begin(), shape.size() - own.size(), 1);
  if (!std::ranges::equal(own, shape,
                          [](int64_t from, int64_t to) { return from == 1 || from == to; }))
    reject("{} does not broadcast to [{}]", to_string(x), fmt::join(shape, ","));
  return own == shape ? reshape(x, own) : rearranged<ir::BroadcastOp>(reshape(x, own), shape);
}

Value permute(const Operand& x, const std::vector<int>& order) {
  Trace::at(x.where);
  std::vector<int> axes;
  Shape shape;
  for (const int axis : order) {
    axes.push_back(checked_axis(axis, x.rank(), "permute"));
    shape.push_back(x.dim(axis));
  }
  if (!std::ranges::is_permutation(axes, llvm::to_vector(llvm::seq(x.rank()))))
    reject("permute: the order must name each axis of {} once", to_string(x));
  if (llvm::is_sorted(axes)) return x;
  return rearranged<ir::PermuteOp>(x, shape, llvm::ArrayRef(axes));
}

Value transpose(const Operand& x) {
  if (x.rank() < 2) refuse_at(x.where, "transpose needs two axes, and got {}", to_string(x));
  std::vector<int> order(x.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order.rbegin()[0], order.rbegin()[1]);
  return permute(x, order);
}

Value concatenate(const Values& tiles, int axis, Location where) {
  Trace& trace = Trace::at(where);
  if (tiles.empty()) reject("concatenate needs a tile");
  axis = checked_axis(axis, tiles[0].rank(), "concatenate");
  if (tiles.size() == 1) return tiles[0];
  const DType type = common_type(tiles);
  Shape shape = with_extent(tiles[0].shape(), axis, 0);
  llvm::SmallVector<mlir::Value> sources;
  for (const Value& tile : tiles) {
    if (tile.rank() != tiles[0].rank() || with_extent(tile.shape(), axis, shape[axis]) != shape)
      reject("concatenate: {} and {} differ on an axis other than {}", to_string(tiles[0]),
             to_string(tile), axis);
    shape[axis] += tile.dim(axis);
    sources.push_back(trace.get(cast(tile, type)));
  }
  return trace.wrap(trace.emit<ir::ConcatOp>(trace.type_of(type, shape), sources, axis), type);
}

Value stack(const Values& tiles, int axis, Location where) {
  Values raised;
  for (const Value& tile : tiles) raised.push_back(expand_dims({tile, where}, axis));
  if (raised.size() < 2 || raised.size() > 8) return concatenate(raised, axis, where);
  // Selecting suits any layout, and costs nothing where a thread holds the whole new axis.
  for (const Value& tile : tiles)
    if (tile.shape() != tiles[0].shape())
      reject("stack: {} and {} differ in shape", to_string(tiles[0]), to_string(tile));
  const Value index = iota(Shape(raised[0].rank(), std::ssize(tiles)), axis);
  Value result = raised[0];
  for (size_t i = 1; i < raised.size(); ++i) result = kiln::where(index == i, raised[i], result);
  return result;
}

Value slice(const Operand& x, int axis, const Operand& begin, int64_t count) {
  Trace::at(x.where);
  axis = checked_axis(axis, x.rank(), "slice");
  const Shape shape = with_extent(x.shape(), axis, count);
  const std::optional<int64_t> first = constant_of(as_index(begin, "slice"));
  if (!first) return take_along_axis(x, begin + iota(shape, axis), axis);
  if (*first < 0 || count < 1 || count > x.dim(axis) - *first)
    reject("slice: {} elements from {} are not all on axis {} of {}", count, *first, axis,
           to_string(x));
  return count == x.dim(axis) ? Value(x) : rearranged<ir::ExtractOp>(x, shape, axis, *first);
}

Value insert(const Operand& x, int axis, const Operand& begin, const Operand& part) {
  Trace::at(x.where);
  axis = checked_axis(axis, x.rank(), "insert");
  if (part.rank() != x.rank() || part.dim(axis) > x.dim(axis))
    reject("insert: {} does not fit in {}", to_string(part), to_string(x));
  const int64_t count = part.dim(axis);
  const Value whole = broadcast_to(converted_safely(part, x.dtype(), "insert"),
                                   with_extent(x.shape(), axis, count));
  const std::optional<int64_t> first = constant_of(as_index(begin, "insert"));
  if (!first) {
    const Value index = iota(x.shape(), axis) - begin;
    return where(index >= 0 && index < count, take_along_axis(whole, index, axis), x);
  }
  if (*first < 0 || *first > x.dim(axis) - count)
    reject("insert: {} elements from {} are not all on axis {} of {}", count, *first, axis,
           to_string(x));
  Values pieces;
  if (*first > 0) pieces.push_back(slice(x, axis, 0, *first));
  pieces.push_back(whole);
  if (const int64_t rest = x.dim(axis) - *first - count)
    pieces.push_back(slice(x, axis, *first + count, rest));
  return concatenate(pieces, axis);
}

Values split(const Operand& x, int axis, int64_t count) {
  Trace::at(x.where);
  const int64_t extent = x.dim(axis);
  if (count < 1 || extent % count != 0)
    reject("split: axis {} of {} does not have {} equal parts", axis, to_string(x), count);
  Values parts;
  for (int64_t begin = 0; begin < extent; begin += extent / count)
    parts.push_back(slice(x, axis, begin, extent / count));
  return parts;
}

Value flip(const Operand& x, int axis) {
  const Value forward = iota(x.shape(), axis, x.where);
  return take_along_axis(x, x.dim(axis) - 1 - forward, axis);
}

Value take_along_axis(const Operand& x, const Operand& indices, int axis) {
  Trace::at(x.where);
  axis = checked_axis(axis, x.rank(), "take_along_axis");
  if (indices.rank() != x.rank())
    reject("take_along_axis: the indices, {}, need as many axes as {}", to_string(indices),
           to_string(x));
  const Tensor table = shared(x.shape(), x.dtype(), "take_along_axis");
  store(table, x);
  Values place;
  for (int other = 0; other < x.rank(); ++other)
    place.push_back(other == axis ? Value(indices) : iota(x.shape(), other));
  return gather(table, place, {.mask = indices >= 0 && indices < x.dim(axis)});
}

}  // namespace kiln
