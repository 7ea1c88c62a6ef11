#include <map>

#include "kernels/common.h"
#include "kernels/families.h"

namespace kiln::kernels {
namespace {

enum class Pool { max, average };

struct Window {
  Pool pool;
  int size, stride, padding, dilation;
  bool ceil_mode;

  int span() const { return (size - 1) * dilation + 1; }
  /// With `ceil_mode` the last window may pass the padding, but it must start before that.
  Value count(const Value& extent) const {
    const Value room = extent + 2 * padding - span();
    return ceil_mode ? minimum(cdiv(room, stride) + 1, cdiv(extent + padding, stride))
                     : floor_div(room, stride) + 1;
  }
  /// How many of a window's places an average counts: the padding does, and what passes it does
  /// not.
  Value counted(const Value& first, const Value& extent) const {
    return ceil_mode ? minimum(extent + padding - first, size) : size;
  }

  Value combine(const Value& a, const Value& b) const {
    return pool == Pool::max ? maximum(a, b) : a + b;
  }

  /// Padding reads the nearest element. Without dilation that is in the window too, so a maximum
  /// needs no mask.
  Value tap(const Tensor& x, const Value& plane, const Value& row, const Value& column) const {
    const Values at = {minimum(plane, x.dim(0) - 1), clamp(row, 0, x.dim(1) - 1),
                       clamp(column, 0, x.dim(2) - 1)};
    const Value v = widen(gather(x, at, {.check_bounds = false}));
    if ((pool == Pool::max && dilation == 1) || (padding == 0 && !ceil_mode)) return v;
    return where(at[1] == row && at[2] == column, v, pool == Pool::max ? -infinity : 0);
  }
};

using Tap = std::function<Value(const Value& down, const Value& across)>;

/// `count` windows below each other, which share the rows where they overlap. All of their loads
/// are in flight at once.
Values unrolled_windows(const Window& w, int count, const Tap& tap) {
  std::map<int64_t, Value> rows;
  const auto row = [&](int64_t i) {
    if (rows.contains(i)) return rows[i];
    Value total = tap(i, 0);
    for (int j = 1; j < w.size; ++j) total = w.combine(total, tap(i, j * w.dilation));
    return rows[i] = total;
  };
  Values totals;
  for (int64_t top = 0; std::ssize(totals) < count; top += w.stride) {
    Value total = row(top);
    for (int i = 1; i < w.size; ++i) total = w.combine(total, row(top + int64_t{i} * w.dilation));
    totals.push_back(total);
  }
  return totals;
}

Value looped_window(const Window& w, const Tap& tap) {
  Var total = tap(0, 0);
  for (Value n : range(1, w.size * w.size))
    total = w.combine(total, tap(n / w.size * w.dilation, n % w.size * w.dilation));
  return total;
}

void pool_planes(const Tensor& x, const Tensor& y, const Window& w) {
  const bool is_small = w.size <= 3 && w.stride <= 4096;
  const int count = is_small ? 4 : 1;
  const int64_t tile = 512 / count;
  const Value bands = cdiv(y.dim(1), count);
  launch({.grid = cdiv(y.dim(0) * bands * y.dim(2), tile), .warps = 4}, [&] {
    const Value index = block() * tile + arange(tile), line = index / y.dim(2);
    const Value plane = line / bands, row = line % bands * count, column = index % y.dim(2);
    const Value top = row * w.stride - w.padding, left = column * w.stride - w.padding;
    const Tap tap = [&](const Value& i, const Value& j) {
      return w.tap(x, plane, top + i, left + j);
    };
    const Values totals =
        is_small ? unrolled_windows(w, count, tap) : Values{looped_window(w, tap)};
    // A thread keeps whole columns, or it would load each window's rows for itself again.
    const TiledCopy by_columns{Layout({1, 128}, {0, 1}), Layout({count, 1}, {1, 0})};
    const Value total = arrange(stack(totals, 0), by_columns.over({count, tile}));
    const Value down = iota({count, 1}, 0);
    const Value places = w.counted(top + down * w.stride, x.dim(1)) * w.counted(left, x.dim(2));
    scatter(y, {plane, row + down, column},
            cast(w.pool == Pool::max ? total : total / places, y.dtype()));
  });
}

/// Square windows over the last two axes. By default they lie side by side.
Tensor pool2d(Tensor x, int kernel_size, std::optional<int> given_stride, int padding,
              bool ceil_mode, int dilation, Pool pool) {
  require_float(x);
  require(x.rank() >= 2, "x needs a height and a width");
  require(kernel_size > 0 && kernel_size <= 4096, "kernel_size must be from 1 to 4096");
  const int stride = given_stride.value_or(kernel_size);
  require(stride > 0, "stride must be positive; without one, it is kernel_size");
  require(padding >= 0 && padding <= kernel_size / 2,
          "padding must be at most half of kernel_size");
  require(dilation >= 1 && dilation <= 4096, "dilation must be from 1 to 4096");
  const Window window{pool, kernel_size, stride, padding, dilation, ceil_mode};
  Values shape = x.shape();
  for (int axis = x.rank() - 2; axis < x.rank(); ++axis) {
    shape[axis] = window.count(x.dim(axis));
    require(x.dim(axis) > 0 && shape[axis] > 0, "the window does not fit in x");
  }
  Tensor y = output(shape, x.dtype());
  pool_planes(x.merge_axes(0, x.rank() - 2), y.merge_axes(0, y.rank() - 2), window);
  return y;
}

}  // namespace

void add_pooling_kernels(std::vector<Kernel>& library) {
  std::vector<ParameterName> names = {
      "x", {"kernel_size", 2}, "stride", {"padding", 0}, {"ceil_mode", false}};
  library.push_back(define("avg_pool2d", pool2d, names, 1, Pool::average));
  names.emplace_back("dilation", 1);
  library.push_back(define("max_pool2d", pool2d, names, Pool::max));
}

}  // namespace kiln::kernels
