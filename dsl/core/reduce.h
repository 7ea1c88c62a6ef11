#pragma once

#include "math.h"
#include "value.h"

namespace kiln {

/// One axis, several, or (`{}`) all of them.
struct Axes {
  Axes() = default;
  Axes(int axis) : list{axis} {}
  Axes(std::initializer_list<int> axes) : list(axes) {}

  std::vector<int> list;
};

struct ReduceOptions {
  bool keep_dims = false;
  /// Also combines the tiles of the cluster's blocks, all of whose threads must take part.
  bool cluster = false;
  Nan nan = Nan::propagate;  ///< For `max`, `min`, `argmax` and `argmin`.
};
/// As in `x - max(x, -1, keep_dims)`.
inline constexpr ReduceOptions keep_dims{.keep_dims = true};

/// Combines two lists of scalars, one scalar for each operand.
using Combiner = std::function<Values(const Values& a, const Values& b)>;

/// `combine` must be associative and commutative, with `identity` as its neutral element.
KILN_API Values reduce(const Values& tiles, const Axes& axes, const Values& identity,
                       const Combiner& combine, ReduceOptions options = {},
                       Location where = Location::current());
/// Inclusive. `combine` must be associative; its `a` comes earlier in the scan than its `b`.
KILN_API Values scan(const Values& tiles, int axis, const Values& identity, const Combiner& combine,
                     bool reverse = false, Location where = Location::current());

// Sums and products of floats narrower than f32 accumulate in f32, and those of bools in i32.
KILN_API Value sum(const Operand& x, const Axes& axes = {}, ReduceOptions options = {});
KILN_API Value prod(const Operand& x, const Axes& axes = {}, ReduceOptions options = {});
KILN_API Value max(const Operand& x, const Axes& axes = {}, ReduceOptions options = {});
KILN_API Value min(const Operand& x, const Axes& axes = {}, ReduceOptions options = {});
KILN_API Value any(const Operand& x, const Axes& axes = {}, ReduceOptions options = {});
KILN_API Value all(const Operand& x, const Axes& axes = {}, ReduceOptions options = {});
/// The first of equal elements wins, and the first NaN wins over all numbers.
KILN_API Value argmax(const Operand& x, int axis, ReduceOptions options = {});
KILN_API Value argmin(const Operand& x, int axis, ReduceOptions options = {});
/// Where `x` is `top`, its own `max`. If that is NaN, these are the NaNs. It takes one comparison.
KILN_API Value is_max(const Operand& x, const Operand& top);
/// Of two (value, index) pairs, the one that `argmax` would choose.
KILN_API Values keep_greater(const Values& a, const Values& b);
KILN_API Value cumsum(const Operand& x, int axis, bool reverse = false);
KILN_API Value cumprod(const Operand& x, int axis, bool reverse = false);
/// The least and greatest values of a type; for floats, the infinities.
KILN_API Value lowest(DType type, Location where = Location::current());
KILN_API Value highest(DType type, Location where = Location::current());

struct Sorted {
  Value values, indices;
};
/// Stable, along the last axis. NaN counts as the greatest value.
KILN_API Sorted sort(const Operand& x, bool descending = false);
/// The `k` greatest elements of the last axis, greatest first.
KILN_API Sorted top_k(const Operand& x, int64_t k);
/// How often each of 0, ..., bins - 1 occurs in the integer tile `x`.
KILN_API Value histogram(const Operand& x, int64_t bins);

}  // namespace kiln
