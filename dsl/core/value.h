#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <limits>
#include <source_location>
#include <type_traits>
#include <vector>

#include "../../runtime/dtype.h"
#include "mistake.h"

#define KILN_NOT_A_CONDITION                                                                \
  KILN_MISTAKE(                                                                             \
      "C++ cannot test a traced value; branch with `when`, loop with `range`, select with " \
      "`where`, or on the host use `choose`",                                               \
      explicit operator bool() const)

namespace kiln {

using Location = std::source_location;
/// A tile's extents. A scalar has none.
using Shape = std::vector<int64_t>;

inline constexpr double infinity = std::numeric_limits<double>::infinity();
inline constexpr int64_t max_tile_elements = int64_t{1} << 18;
inline constexpr int max_tile_rank = 16;

class Int;
class Value;

namespace detail {
class Trace;
KILN_API Value as_value(const Int& integer);
template <class T>
concept Number = std::is_arithmetic_v<T>;
/// The innermost traced region that may run other than once; 0 if there is none.
KILN_API int conditional_region();
}  // namespace detail

/// An immutable scalar or tile of the kernel being traced. A C++ number converts to a literal,
/// which takes the type of the value that it meets.
class KILN_API Value {
 public:
  Value();
  template <detail::Number T>
  Value(T number) : Value() {
    kind_ = std::same_as<T, bool>    ? Kind::flag
            : std::floating_point<T> ? Kind::real
                                     : Kind::integer;
    real_ = static_cast<double>(number);
    if constexpr (std::integral<T>) integer_ = static_cast<int64_t>(number);
  }
  Value(const std::same_as<Int> auto& integer) : Value(detail::as_value(integer)) {}
  Value(const Value& other);
  /// An error inside a `range` or `when` that this object was declared outside of: use `Var`.
  Value& operator=(const Value& other) &;
  ~Value() = default;

  KILN_MISTAKE(
      "this assigns to a temporary Value; write memory with `store`, or replace a part of a tile "
      "with `insert`",
      void operator=(detail::Anything) &&);
  KILN_MISTAKE("a Value cannot change; declare a Var", void operator+=(detail::Anything) const);
  KILN_NOT_A_CONDITION;

  /// False for a default-constructed value, which stands for an option left out.
  bool defined() const { return kind_ != Kind::none; }
  DType dtype() const;
  Shape shape() const;
  int rank() const;
  int64_t dim(int axis) const;

 private:
  friend class detail::Trace;
  enum class Kind : uint8_t { none, flag, integer, real, traced };

  Kind kind_ = Kind::none;
  int64_t integer_ = 0;  // A literal, or the index of a traced value.
  double real_ = 0;
  uint64_t trace_ = 0;
  int declared_in_ = 0;
};

using Values = std::vector<Value>;

/// An integer scalar as a leaf or coordinate of a layout. `Int` converts by this.
KILN_API Int as_int(const Value& value);

/// A kernel parameter that is a run-time number, such as `Scalar<f32> eps`.
template <DType type>
struct Scalar : Value {};

class Var;

/// A value and the author's line. Operations take it so that operators, too, know their line.
struct KILN_API Operand : Value {
  Operand(const Value& value, Location at = Location::current()) : Value(value), where(at) {}
  Operand(const Var& var, Location at = Location::current());
  template <detail::Number T>
  Operand(T number, Location at = Location::current()) : Value(number), where(at) {}
  Operand(const std::same_as<Int> auto& integer, Location at = Location::current())
      : Value(integer), where(at) {}

  Location where;
};

/// A variable that can be assigned inside `range` and `when`. Its first value fixes its shape and
/// type; an integer literal gives the index type.
class KILN_API Var {
 public:
  Var(const Value& initial, Location where = Location::current());
  template <detail::Number T>
  Var(T number, Location where = Location::current()) : Var(Value(number), where) {}
  Var(const std::same_as<Int> auto& integer, Location where = Location::current())
      : Var(Value(integer), where) {}
  Var(Var&& other) noexcept = default;
  Var(const Var&) = delete;
  ~Var() = default;

  Var& operator=(const Operand& value);
  /// Not const, or assigning a `Value` could also go through a temporary `Var`.
  Var& operator=(Var& other);
  Var& operator+=(const Operand& value);
  Var& operator-=(const Operand& value);
  Var& operator*=(const Operand& value);
  Var& operator^=(const Operand& value);
  operator Value() const;
  KILN_NOT_A_CONDITION;

  DType dtype() const { return Value(*this).dtype(); }
  Shape shape() const { return Value(*this).shape(); }

 private:
  int index_;
  uint64_t trace_;
};

// Operands broadcast as in NumPy. Mixed types promote to the wider, and to float over integer.
// `/`, `%` and `>>` follow C++. `&&` and `||` evaluate both sides.
KILN_API Value operator+(const Operand& a, const Operand& b);
KILN_API Value operator-(const Operand& a, const Operand& b);
KILN_API Value operator*(const Operand& a, const Operand& b);
KILN_API Value operator/(const Operand& a, const Operand& b);
KILN_API Value operator%(const Operand& a, const Operand& b);
KILN_API Value operator&(const Operand& a, const Operand& b);
KILN_API Value operator|(const Operand& a, const Operand& b);
KILN_API Value operator^(const Operand& a, const Operand& b);
KILN_API Value operator<<(const Operand& a, const Operand& b);
KILN_API Value operator>>(const Operand& a, const Operand& b);
KILN_API Value operator&&(const Operand& a, const Operand& b);
KILN_API Value operator||(const Operand& a, const Operand& b);
KILN_API Value operator==(const Operand& a, const Operand& b);
KILN_API Value operator!=(const Operand& a, const Operand& b);
KILN_API Value operator<(const Operand& a, const Operand& b);
KILN_API Value operator<=(const Operand& a, const Operand& b);
KILN_API Value operator>(const Operand& a, const Operand& b);
KILN_API Value operator>=(const Operand& a, const Operand& b);
KILN_API Value operator-(const Operand& x);
KILN_API Value operator~(const Operand& x);
KILN_API Value operator!(const Operand& x);

namespace detail {
template <class T>
concept Traced = std::derived_from<T, Value> || std::same_as<T, Var>;
}  // namespace detail

// C++'s own `&&`, `||` and `!` would tie with those above, through the conversion to bool that
// catches `if (value)`. These match more closely.
Value operator&&(const detail::Traced auto& a, const Operand& b) { return Operand(a) && b; }
Value operator||(const detail::Traced auto& a, const Operand& b) { return Operand(a) || b; }
Value operator&&(const detail::Traced auto& a, detail::Number auto b) {
  return Operand(a) && Operand(b);
}
Value operator||(const detail::Traced auto& a, detail::Number auto b) {
  return Operand(a) || Operand(b);
}
Value operator&&(detail::Number auto a, const detail::Traced auto& b) {
  return Operand(a) && Operand(b);
}
Value operator||(detail::Number auto a, const detail::Traced auto& b) {
  return Operand(a) || Operand(b);
}
Value operator!(const detail::Traced auto& x) { return !Operand(x); }

}  // namespace kiln

#undef KILN_NOT_A_CONDITION
