#pragma once

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <source_location>
#include <string>

#include "../../runtime/error.h"

// The integers that layouts are made of. Each prints as in CuTe:
//
//   8          a constant
//   ?{div=4}   a run-time value, known to be a multiple of 4
//   2@1        a stride of 2 along axis 1: a layout of such strides gives coordinates, not offsets
namespace kiln {

class Int;

/// A refusal by the layout algebra. While a kernel is traced, it is reported at the author's line.
class KILN_API LayoutError : public Error {
 public:
  explicit LayoutError(const std::string& message, std::source_location at = {})
      : Error(message), where(at) {}

  std::source_location where;
};

namespace detail {

/// Comparisons give 1 or 0.
enum class IntOp : uint8_t {
  add,
  subtract,
  multiply,
  divide,
  remainder,
  minimum,
  maximum,
  bit_and,
  bit_xor,
  less,
  equal
};

/// A run-time integer. This one is only a placeholder; the tracer's has a value of the kernel.
class KILN_API RunTimeInt {
 public:
  virtual ~RunTimeInt() = default;
  virtual Int apply(IntOp op, const Int& a, const Int& b) const;
  virtual int64_t divisor() const { return 1; }
  virtual bool is(const RunTimeInt& other) const { return this == &other; }
  /// Whether it is other than 0, if the call being traced settles that.
  virtual std::optional<bool> decide() const { return std::nullopt; }
  /// Refuses the calls for which it is 0.
  virtual void require(const std::string& /*message*/) const {}
};

template <class T>
concept RunTimeValue =
    std::is_class_v<T> && !std::same_as<T, Int> && requires(const T& value) { as_int(value); };
template <class T>
concept Whole = std::integral<T> || std::same_as<T, Int>;
template <class T>
concept IntLike = Whole<T> || RunTimeValue<T>;
template <class A, class B>
concept IntPair = Whole<A> && Whole<B> && !(std::integral<A> && std::integral<B>);

}  // namespace detail

/// A constant or a run-time integer. It converts to and from C++'s integers and a kernel's `Value`.
/// Constant arithmetic that leaves 64 bits throws.
class KILN_API Int {
 public:
  static constexpr int no_axis = -1, max_axis = 1023;

  Int() = default;
  Int(std::integral auto value) : value_(static_cast<int64_t>(value)) {}
  Int(const detail::RunTimeValue auto& value) : Int(as_int(value)) {}
  explicit Int(std::shared_ptr<const detail::RunTimeInt> value, int64_t divisor = 1)
      : value_(divisor), run_time_(std::move(value)) {}

  bool is_constant() const { return !run_time_; }
  bool is(int64_t constant) const { return is_constant() && value_ == constant; }
  /// Throws unless this is a constant.
  int64_t value() const { return is_constant() ? value_ : refuse_run_time(); }
  template <std::integral T>
    requires(!std::same_as<T, bool>)
  operator T() const {
    return static_cast<T>(value());
  }
  /// The greatest number that is known to divide it; 0 for 0.
  int64_t divisor() const;
  const detail::RunTimeInt* run_time() const { return run_time_.get(); }

  int axis() const { return axis_; }
  /// The same number as a stride along `axis`. A stride of 0 has no axis.
  Int along(int axis) const;

  static Int apply(detail::IntOp op, const Int& a, const Int& b);

 private:
  [[noreturn]] int64_t refuse_run_time() const;

  int64_t value_ = 0;  // Of a run-time integer, a divisor.
  std::shared_ptr<const detail::RunTimeInt> run_time_;
  int axis_ = no_axis;
};

/// Whether the two are known to be equal.
KILN_API bool is_known_equal(const Int& a, const Int& b);
KILN_API std::string to_string(const Int& integer);
KILN_API std::ostream& operator<<(std::ostream& stream, const Int& integer);

#define KILN_INT_OPERATOR(symbol, assigning, result) \
  template <class A, class B>                        \
    requires detail::IntPair<A, B>                   \
  Int operator symbol(const A& a, const B& b) {      \
    return result;                                   \
  }                                                  \
  template <class A, class B>                        \
    requires detail::IntPair<A, B>                   \
  A& operator assigning(A& a, const B& b) {          \
    return a = a symbol b;                           \
  }
KILN_INT_OPERATOR(+, +=, Int::apply(detail::IntOp::add, a, b))
KILN_INT_OPERATOR(-, -=, Int::apply(detail::IntOp::subtract, a, b))
KILN_INT_OPERATOR(*, *=, Int::apply(detail::IntOp::multiply, a, b))
KILN_INT_OPERATOR(/, /=, Int::apply(detail::IntOp::divide, a, b))
KILN_INT_OPERATOR(%, %=, Int::apply(detail::IntOp::remainder, a, b))
KILN_INT_OPERATOR(&, &=, Int::apply(detail::IntOp::bit_and, a, b))
KILN_INT_OPERATOR(^, ^=, Int::apply(detail::IntOp::bit_xor, a, b))
// The rest are for constants. For run-time integers, convert one side to a `Value`.
KILN_INT_OPERATOR(|, |=, Int(a).value() | Int(b).value())
KILN_INT_OPERATOR(<<, <<=, Int(a).value() << Int(b).value())
KILN_INT_OPERATOR(>>, >>=, Int(a).value() >> Int(b).value())
#undef KILN_INT_OPERATOR

#define KILN_INT_COMPARISON(symbol)              \
  template <class A, class B>                    \
    requires detail::IntPair<A, B>               \
  bool operator symbol(const A& a, const B& b) { \
    return Int(a).value() symbol Int(b).value(); \
  }
KILN_INT_COMPARISON(==)
KILN_INT_COMPARISON(!=)
KILN_INT_COMPARISON(<)
KILN_INT_COMPARISON(<=)
KILN_INT_COMPARISON(>)
KILN_INT_COMPARISON(>=)
#undef KILN_INT_COMPARISON

namespace detail {

inline Int least(const Int& a, const Int& b) { return Int::apply(IntOp::minimum, a, b); }
inline Int greatest(const Int& a, const Int& b) { return Int::apply(IntOp::maximum, a, b); }
inline Int is_less(const Int& a, const Int& b) { return Int::apply(IntOp::less, a, b); }
inline Int is_equal(const Int& a, const Int& b) { return Int::apply(IntOp::equal, a, b); }
/// An extent as a divisor. A run-time one may be 0, and then no element is meant anyway.
inline Int radix(const Int& extent) { return greatest(extent, 1); }
KILN_API Int divide_up(const Int& a, const Int& b);

}  // namespace detail

}  // namespace kiln
