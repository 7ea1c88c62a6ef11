#include "dsl/core/reduce.h"

#include "dsl/core/debug.h"
#include "dsl/core/shape.h"
#include "dsl/schedule.h"
#include "dsl/trace/cluster.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

namespace {

Values broadcast_together(const Values& tiles, const Values& identity, const char* what) {
  if (tiles.empty() || tiles.size() != identity.size())
    reject("{} needs tiles, and an identity for each", what);
  const Shape shape = common_shape(tiles, what);
  Values result;
  for (const Value& tile : tiles) result.push_back(broadcast_to(cast(tile, tile.dtype()), shape));
  return result;
}

template <class Op>
Values combine_along(const Values& tiles, int axis, const Values& identity, const Combiner& combine,
                     bool reverse = false) {
  Trace& trace = tracing();
  Shape shape = tiles[0].shape();
  if (shape[axis] == 1) return tiles;
  if constexpr (std::same_as<Op, ir::ReduceOp>) shape[axis] = 1;
  llvm::SmallVector<mlir::Type> types;
  Values neutral;
  for (auto [tile, start] : llvm::zip(tiles, identity)) {
    types.push_back(trace.type_of(tile.dtype(), shape));
    neutral.push_back(cast(reshape(start, {}), tile.dtype()));
  }
  const auto sources = trace.get(tiles), identities = trace.get(neutral);
  Op op = trace.emit<Op>(types, sources, identities, mlir::Value(), axis);
  if constexpr (std::same_as<Op, ir::ScanOp>) op.setReverse(reverse);

  mlir::Block& body = op.getRegion().emplaceBlock();
  const int scope = trace.scopes.open_plain(ScopeKind::function, body);
  std::array<Values, 2> sides;
  for (Values& side : sides)
    for (const Value& tile : tiles)
      side.push_back(
          trace.wrap(body.addArgument(trace.type_of(tile.dtype()), op.getLoc()), tile.dtype()));
  const Values merged = combine(sides[0], sides[1]);
  trace.location = op.getLoc();
  if (merged.size() != tiles.size())
    reject("the combiner must give {} values, not {}", tiles.size(), merged.size());
  const bool plain = llvm::all_of(body, [](mlir::Operation& inner) {
    return mlir::isMemoryEffectFree(&inner) && inner.getNumRegions() == 0 &&
           llvm::none_of(inner.getResults(), ir::is_tile);
  });
  if (!plain) reject("a combiner may only do arithmetic on scalars; use `where` to choose");
  llvm::SmallVector<mlir::Value> yielded;
  for (auto [tile, value] : llvm::zip(tiles, merged))
    yielded.push_back(trace.get(
        broadcast_to(converted_safely(value, tile.dtype(), "the combiner's result"), {})));
  trace.emit<ir::YieldOp>(yielded);
  trace.scopes.close(scope);

  Values results;
  for (auto [tile, result] : llvm::zip(tiles, op.getOutputs()))
    results.push_back(trace.wrap(result, tile.dtype()));
  return results;
}

/// Every block gets every block's part, and combines them in the same order.
Values combine_over_cluster(const Values& parts, const Combiner& combine, const Values& identity) {
  if (tracing().scopes.role())
    reject("a reduction over the cluster needs all of its threads, so it cannot be in a role");
  return reduce(gather_over_cluster(parts), 0, identity, combine);
}

DType sum_type(DType type) { return type == boolean ? i32 : working_type(type); }

Value restored(const Value& total, const Value& x) {
  return x.dtype() == boolean || x.dtype() == tf32 ? total : cast(total, x.dtype());
}

template <class Function>
Combiner combiner_of(Function function) {
  return [=](const Values& a, const Values& b) { return Values{function(a[0], b[0])}; };
}

template <class Function>
Value fold(const Operand& x, const Axes& axes, ReduceOptions options, DType type,
           const Value& identity, Function function) {
  return reduce({cast(x, type)}, axes, {identity}, combiner_of(function), options)[0];
}

template <class Function>
Value running(const Operand& x, int axis, bool reverse, const Value& identity, Function function) {
  return restored(
      scan({cast(x, sum_type(x.dtype()))}, axis, {identity}, combiner_of(function), reverse)[0], x);
}

Value extreme(const Operand& x, const Axes& axes, ReduceOptions options, bool greatest) {
  const DType type = working_type(x.dtype());
  const Value identity = is_float(type) && options.nan == Nan::skip
                             ? Value(std::numeric_limits<double>::quiet_NaN())
                         : greatest ? lowest(type, x.where)
                                    : highest(type, x.where);
  const auto pick = [=](const Value& a, const Value& b) {
    return greatest ? maximum(a, b, options.nan) : minimum(a, b, options.nan);
  };
  return cast(fold(x, axes, options, type, identity, pick), x.dtype());
}

/// The least float that is greater than `x`; NaN after infinity.
Value next_up(const Value& x) {
  const Value bits = bitcast(x, signed_of_size(size_of(x.dtype())));
  return bitcast(where(x == 0, 1, where(x > 0, bits + 1, bits - 1)), x.dtype());
}

/// Where `x` is its own extreme, `best`. It takes one comparison for each element, even with NaNs.
Value is_extreme(const Value& x, const Value& best, bool greatest, Nan nan) {
  if (!is_float(x.dtype()) || nan == Nan::skip) return x == best;
  const Value bound = where(isnan(best), -infinity, next_up(greatest ? -best : best));
  return greatest ? !(x <= -bound) : !(x >= bound);
}

Value index_of_extreme(const Operand& x, int axis, ReduceOptions options, bool greatest) {
  Value index = iota(x.shape(), axis, x.where);
  if (options.cluster) index = index + cluster_rank() * x.dim(axis);
  const Value wide = cast(x, working_type(x.dtype())), nowhere = highest(index.dtype());
  const Value best = extreme(wide, axis, {true, options.cluster, options.nan}, greatest);
  const Value first =
      min(where(is_extreme(wide, best, greatest, options.nan), index, nowhere), axis, options);
  // Where all are NaN, and so skipped, nothing matches.
  return options.nan == Nan::skip ? where(first == nowhere, 0, first) : first;
}

}  // namespace

Values reduce(const Values& tiles, const Axes& axes, const Values& identity,
              const Combiner& combine, ReduceOptions options, Location where) {
  Trace::in_launch(where, "a reduction");
  Values totals = broadcast_together(tiles, identity, "reduce");
  const int rank = totals[0].rank();
  std::vector<bool> reduced(rank, axes.list.empty());
  for (const int axis : axes.list) reduced[checked_axis(axis, rank, "reduce")] = true;
  Shape kept;
  for (int axis = 0; axis < rank; ++axis) {
    if (reduced[axis]) totals = combine_along<ir::ReduceOp>(totals, axis, identity, combine);
    if (!reduced[axis] || options.keep_dims) kept.push_back(totals[0].dim(axis));
  }
  if (options.cluster && cluster_size() > 1)
    totals = combine_over_cluster(totals, combine, identity);
  for (Value& total : totals) total = reshape(total, kept);
  return totals;
}

Values scan(const Values& tiles, int axis, const Values& identity, const Combiner& combine,
            bool reverse, Location where) {
  Trace::in_launch(where, "a scan");
  const Values sources = broadcast_together(tiles, identity, "scan");
  return combine_along<ir::ScanOp>(sources, checked_axis(axis, sources[0].rank(), "scan"), identity,
                                   combine, reverse);
}

Value sum(const Operand& x, const Axes& axes, ReduceOptions options) {
  return restored(fold(x, axes, options, sum_type(x.dtype()), 0, std::plus()), x);
}
Value prod(const Operand& x, const Axes& axes, ReduceOptions options) {
  return restored(fold(x, axes, options, sum_type(x.dtype()), 1, std::multiplies()), x);
}
Value max(const Operand& x, const Axes& axes, ReduceOptions options) {
  return extreme(x, axes, options, true);
}
Value min(const Operand& x, const Axes& axes, ReduceOptions options) {
  return extreme(x, axes, options, false);
}
Value any(const Operand& x, const Axes& axes, ReduceOptions options) {
  return fold(x, axes, options, boolean, false, std::bit_or());
}
Value all(const Operand& x, const Axes& axes, ReduceOptions options) {
  return fold(x, axes, options, boolean, true, std::bit_and());
}
Value is_max(const Operand& x, const Operand& top) {
  const DType type = working_type(x.dtype());
  return is_extreme(cast(x, type), cast(top, type), true, Nan::propagate);
}

Value argmax(const Operand& x, int axis, ReduceOptions options) {
  return index_of_extreme(x, axis, options, true);
}
Value argmin(const Operand& x, int axis, ReduceOptions options) {
  return index_of_extreme(x, axis, options, false);
}
Values keep_greater(const Values& a, const Values& b) {
  Value better = a[0] > b[0], tied = a[0] == b[0];
  if (is_float(a[0].dtype())) {
    const Value nan_a = isnan(a[0]), nan_b = isnan(b[0]);
    better = better || (nan_a && !nan_b);
    tied = tied || (nan_a && nan_b);
  }
  const Value first = better || (tied && a[1] < b[1]);
  return {where(first, a[0], b[0]), where(first, a[1], b[1])};
}
Value cumsum(const Operand& x, int axis, bool reverse) {
  return running(x, axis, reverse, 0, std::plus());
}
Value cumprod(const Operand& x, int axis, bool reverse) {
  return running(x, axis, reverse, 1, std::multiplies());
}

Value lowest(DType type, Location where) {
  const Operand least(type == boolean ? 0 : -infinity, where);
  return type == e4m3 ? cast(least, type, saturate) : cast(least, type);
}

Value highest(DType type, Location where) {
  const Operand most(infinity, where);
  return type == e4m3 ? cast(most, type, saturate) : cast(most, type);
}

}  // namespace kiln
