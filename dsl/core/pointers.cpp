#include "dsl/core/pointers.h"

#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/math.h"
#include "dsl/threads.h"
#include "dsl/trace/view.h"

namespace kiln {

using namespace detail;

namespace {

/// Prefetches those 16-byte chunks of a row that are wholly inside the edges.
void prefetch_row(const Tensor& row, int64_t length) {
  const Axis& along = row.state().axes[row.state().sole_axis(0)];
  const Value first = maximum(along.begin - along.origin, 0);
  const Value count = minimum(along.end - along.origin, length) - first;
  const int bytes = size_of(row.dtype());
  const Resolved view = resolve(row[first].state(), {});
  Value address = row.state().address;
  for (const Axis& axis : view.axes)
    address = address + cast(axis.origin, i64) * axis.stride * bytes;
  const Value begin = (address + 15) & -16, end = (address + count * bytes) & -16;
  for (auto _ : when(valid(row[first]) && begin < end))
    inline_ptx("cp.async.bulk.prefetch.L2.global [$0], $1;", {}, {begin, cast(end - begin, i32)});
}

}  // namespace

void prefetch(const Tensor& tile, Location where) {
  Trace& trace = Trace::in_launch(where, "prefetch");
  if (!tile.state().is_global() || tile.state().is_indexed())
    reject("prefetch needs a tile or window of a global tensor, not {}", describe(tile));
  const Shape shape = tile_shape(tile, "prefetch");
  if (!target().tma || shape.empty() || !tile.is_contiguous(-1) ||
      tile.state().sole_axis(tile.rank() - 1) < 0)
    return;
  const int64_t rows = ir::product(shape) / shape.back();
  // `thread` would fix the number of warps, which the compiler may have yet to choose.
  trace.launch->has_thread_values = true;
  const Value index =
      trace.scopes.role()
          ? thread()
          : trace.wrap(trace.emit<ir::IdOp>(trace.type_of(i32), ir::Id::thread), i32);
  const auto fetch = [&](Value number) {
    Tensor row = tile;
    for (int axis = tile.rank() - 2; axis >= 0; --axis) {
      row = row.select(axis, number % shape[axis]);
      number = number / shape[axis];
    }
    prefetch_row(row, shape.back());
  };
  for (auto _ : when(index < std::min<int64_t>(rows, 32))) {
    if (rows > 32)
      for (Value number : range(index, rows, 32)) fetch(number);
    else
      fetch(rows > 1 ? index : 0);
  }
}

Tensor tensor_at(const Operand& address, DType type, const Values& shape, const Values& strides) {
  Trace::at(address.where);
  if (address.rank() > 0 || (address.dtype() != i64 && address.dtype() != u64))
    reject("tensor_at needs a 64-bit integer scalar as its address, not {}", to_string(address));
  if (shape.size() != strides.size())
    reject("tensor_at: {} extents need as many strides, not {}", shape.size(), strides.size());
  const auto indices = [](const Values& values) {
    Values checked;
    for (const Value& value : values) checked.push_back(as_index(value, "tensor_at"));
    return checked;
  };
  return global_tensor(type, cast(address, i64), indices(shape), indices(strides),
                       addressed_resource);
}

}  // namespace kiln
