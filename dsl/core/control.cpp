#include "dsl/core/control.h"

#include "dsl/trace/counting.h"
#include "dsl/trace/operands.h"

namespace kiln {

namespace detail {

TracedRegion::TracedRegion(Kind kind, Values operands, Location where)
    : kind_(kind), operands_(std::move(operands)), where_(where) {}

TracedRegion::~TracedRegion() {
  if (!Trace::active()) return;
  if (is_open())
    Trace::active()->mark_failed(
        where_,
        "a `break`, `return` or exception left this region while it was traced\n"
        "  to leave a loop on the GPU, use leave_if");
  else if (!opened_)
    Trace::active()->mark_failed(where_,
                                 "this governs nothing by itself\n"
                                 "  write it in a C++ loop: for (auto _ : when(condition)) ...");
}

void TracedRegion::open() {
  Scopes& scopes =
      Trace::in_launch(where_, kind_ >= Kind::when ? "`when`" : "a traced loop").scopes;
  // A second tracing of the body must see the very same bounds.
  if (!std::exchange(opened_, true) && kind_ == Kind::range)
    operands_ = counting_loop(operands_[0], operands_[1], operands_[2]);
  scope_ = kind_ == Kind::range  ? scopes.open_range(operands_)
           : kind_ == Kind::loop ? scopes.open_loop()
           : kind_ == Kind::when ? scopes.open_when(as_condition(operands_[0], "`when`"))
                                 : scopes.open_otherwise();
}

void TracedRegion::finish_body() {
  Trace& trace = Trace::at(where_);
  const bool twice = trace.options.trace_loops_twice && kind_ < Kind::when;
  const size_t fingerprint = twice ? trace.scopes.fingerprint(scope_) : 0;
  trace.scopes.close(std::exchange(scope_, -1));
  if (!twice) return;
  if (!first_fingerprint_) {
    first_fingerprint_ = fingerprint;
    return open();
  }
  if (std::exchange(first_fingerprint_, 0) != fingerprint)
    reject(
        "this loop's body changes a C++ variable that it uses, but it is traced only once\n"
        "  make the variable a Var");
}

Value TracedRegion::index() const {
  return kind_ == Kind::range ? tracing().scopes.index() : Value();
}

}  // namespace detail

void leave_if(const Operand& condition) {
  detail::Scopes& scopes = detail::Trace::in_launch(condition.where, "leave_if").scopes;
  scopes.leave_if(detail::as_condition(condition, "leave_if"));
}

}  // namespace kiln
