#include "dsl/core/debug.h"
#include "dsl/core/math.h"
#include "dsl/core/shape.h"
#include "dsl/trace/operands.h"

namespace kiln {

using namespace detail;

int detail::conditional_region() {
  return Trace::active() ? Trace::active()->scopes.conditional_id() : 0;
}

namespace {

Trace& trace_of_var(uint64_t serial, Location where) {
  Trace& trace = Trace::at(where);
  if (trace.serial != serial)
    reject("this uses a Var from another kernel, or from an earlier trace of this one");
  return trace;
}

}  // namespace

Value::Value() : declared_in_(conditional_region()) {}

Value::Value(const Value& other)
    : kind_(other.kind_),
      integer_(other.integer_),
      real_(other.real_),
      trace_(other.trace_),
      declared_in_(conditional_region()) {}

Value& Value::operator=(const Value& other) & {
  if (this == &other) return *this;
  if (conditional_region() > declared_in_)
    reject(
        "a Value from outside this `range` or `when` is assigned inside it\n  declare it as a Var");
  kind_ = other.kind_;
  integer_ = other.integer_;
  real_ = other.real_;
  trace_ = other.trace_;
  return *this;
}

DType Value::dtype() const {
  if (kind_ == Kind::flag) return boolean;
  if (kind_ == Kind::real) return f32;
  if (kind_ != Kind::integer) return tracing().dtype_of(*this);
  if (real_ > 0 && integer_ < 0) return u64;
  return llvm::isInt<32>(integer_) && Trace::active() ? Trace::active()->options.index_type : i64;
}

Shape Value::shape() const {
  return Trace::literal(*this) ? Shape() : ir::shape_of(tracing().peek(*this)).vec();
}

int Value::rank() const { return static_cast<int>(shape().size()); }

int64_t Value::dim(int axis) const { return shape()[checked_axis(axis, rank(), "dim")]; }

Operand::Operand(const Var& var, Location at) : Value((Trace::at(at), Value(var))), where(at) {}

Var::Var(const Value& initial, Location where) {
  Trace& trace = Trace::at(where);
  index_ = trace.scopes.declare(trace.get(initial), initial.dtype());
  trace_ = trace.serial;
}

Var& Var::operator=(const Operand& value) {
  Trace& trace = trace_of_var(trace_, value.where);
  const auto [type, dtype] = trace.scopes.type_of(index_);
  if (llvm::isa<ir::TokenType>(type)) {
    if (trace.get(value).getType() != type)
      reject("this Var holds a pending copy, not {}", to_string(value));
    trace.scopes.write(index_, trace.get(value));
    return *this;
  }
  const auto tile = llvm::dyn_cast<mlir::RankedTensorType>(type);
  const Shape own = tile ? tile.getShape().vec() : Shape();
  if (value.rank() > std::ssize(own))
    reject("this Var holds {}[{}], not {}; its first value fixes that", name_of(dtype),
           fmt::join(own, ","), to_string(value));
  trace.scopes.write(index_,
                     trace.get(broadcast_to(converted_safely(value, dtype, "this Var"), own)));
  return *this;
}

Var& Var::operator=(Var& other) { return *this = Operand(other); }
Var& Var::operator+=(const Operand& value) { return *this = Operand(*this, value.where) + value; }
Var& Var::operator-=(const Operand& value) { return *this = Operand(*this, value.where) - value; }
Var& Var::operator*=(const Operand& value) { return *this = Operand(*this, value.where) * value; }
Var& Var::operator^=(const Operand& value) { return *this = Operand(*this, value.where) ^ value; }

Var::operator Value() const {
  return trace_of_var(trace_, Location::current()).scopes.read(index_);
}

}  // namespace kiln
