#include "dsl/row_function.h"

#include "dsl/core/debug.h"
#include "dsl/core/host.h"
#include "dsl/core/shape.h"
#include "dsl/schedule.h"
#include "dsl/trace/row_trace.h"

namespace kiln {

using namespace detail;

thread_local RowTrace* RowTrace::active = nullptr;

namespace {

bool is_traced_row(const Value& x) {
  return RowTrace::active && x.shape() == Shape{RowTrace::active->extent};
}

Value floats_of(const Operand& x, std::string_view what) {
  Trace::in_launch(x.where, what);
  if (!is_float(x.dtype())) reject("{} needs floats, not {}", what, to_string(x));
  return cast(x, working_type(x.dtype()));
}

Value noted(const Value& value, RowGraph::Kind kind, const Values& operands,
            MathOptions math = {}) {
  Trace& trace = tracing();
  if (is_traced_row(operands[0]))
    RowTrace::active->statistics[trace.get(value)] = {kind, trace.get(operands), math};
  return value;
}

}  // namespace

Value row_length(const Operand& x) {
  Trace::at(x.where);
  return is_traced_row(x) ? RowTrace::active->length : cast(x.dim(-1), index_type());
}

Value mean(const Operand& x, const Axes& axes, ReduceOptions options) {
  const Value terms = floats_of(x, "mean"), total = sum(terms, axes, options);
  Value count = ir::product(terms.shape()) / ir::product(total.shape());
  if (options.cluster) count = count * cluster_size();
  if (is_traced_row(terms)) count = row_length(terms);
  return noted(total * (1 / cast(count, total.dtype())), RowGraph::Kind::mean, {terms});
}

Normalizer normalizer(const Operand& x, MathOptions math) {
  const Value terms = floats_of(x, "normalizer");
  // A NaN still reaches the total, and -infinity - -infinity would be one.
  const Value greatest = max(stop_gradient(terms), -1, {.keep_dims = true, .nan = Nan::skip});
  const Value top =
      noted(where(greatest == -infinity, 0, greatest), RowGraph::Kind::top, {terms}, math);
  const Value total = sum(exp(terms - top, math), -1, keep_dims);
  return {top, noted(total, RowGraph::Kind::total, {terms}, math)};
}

Value logsumexp(const Operand& x, MathOptions math) {
  const auto function = [&](const Value& v) {
    const Normalizer row = normalizer({v, x.where}, math);
    return row.top + log(row.total);
  };
  // In this form, a backward kernel that is given the result need not reduce the row again.
  const auto slope = [math](const Value& g, const Value& v, const Value& y) {
    return g * exp(v - y, math);
  };
  return with_slope(function, {floats_of(x, "logsumexp"), x.where}, slope);
}

Value pick(const Operand& x, const Operand& column) {
  Trace::in_launch(x.where, "pick");
  const Value given = cast(as_indices(column, "pick"), i64);
  // Narrowing it once spares a 64-bit comparison for each element.
  const Value index = cast(where(given >= 0 && given < row_length(x), given, -1), index_type());
  const Value total = sum(where(iota(x.shape(), -1) == index, x, 0), -1, keep_dims);
  return ir::product(index.shape()) > 1 ? total : noted(total, RowGraph::Kind::pick, {x, index});
}

}  // namespace kiln
