#include "dsl/trace/counting.h"

#include "dsl/core/math.h"
#include "dsl/core/reduce.h"
#include "dsl/trace/operands.h"

namespace kiln::detail {

namespace {

/// `a < b` for the numbers that they are, though a u64 may not fit in the loop's signed `type`.
Value precedes(const Value& a, const Value& b, DType type) {
  const auto is_huge = [&](const Value& x) { return x.dtype() == u64 ? cast(x, type) < 0 : false; };
  const Value less = cast(a, type) < cast(b, type);
  if (a.dtype() != u64 && b.dtype() != u64) return less;
  return where(is_huge(a) == is_huge(b), less, is_huge(b));
}

}  // namespace

Values counting_loop(const Value& begin, const Value& end, const Value& step) {
  Trace& trace = tracing();
  DType type = trace.options.index_type;
  for (const Value& bound : {begin, end, step})
    if (as_index(bound, "range").dtype() == i64) type = i64;
  const Value from = cast(begin, type), to = cast(end, type), by = cast(step, type);
  const Value zero = cast(0, type), one = cast(1, type);

  // The counter's last step takes it past the end, by up to one step less one.
  const ir::IntegerFacts steps = ir::facts_of(trace.get(by));
  const int64_t most = *constant_of(highest(type));
  if (steps.low > 0 && begin.dtype() != u64 && end.dtype() != u64 &&
      ir::facts_of(trace.get(to)).high <= most - (steps.high - 1))
    return {from, to, by, zero, one};

  // The distance between two signed numbers needs all of the bits.
  const DType distance = unsigned_of_size(size_of(type));
  const Value up = by > 0, span = cast(where(up, to - from, from - to), distance);
  const Value stride = cast(where(up, by, -by), distance);
  const Value runs = where(up, precedes(begin, end, type), by != 0 && precedes(end, begin, type));
  const Value count = minimum((span - 1) / stride, most - 1) + 1;
  return {zero, where(runs, cast(count, type), zero), one, from, by};
}

}  // namespace kiln::detail
