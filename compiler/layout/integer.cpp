#include "compiler/layout/integer.h"

#include <algorithm>
#include <numeric>
#include <ostream>

namespace kiln {
namespace {

using enum detail::IntOp;

constexpr int64_t max_divisor = int64_t{1} << 30;

int64_t of_constants(detail::IntOp op, int64_t a, int64_t b) {
  if ((op == divide || op == remainder) && b == 0) throw LayoutError("division by zero");
  const __int128_t wide = a;
  __int128_t result = 0;
  switch (op) {
    case add: result = wide + b; break;
    case subtract: result = wide - b; break;
    case multiply: result = wide * b; break;
    case divide: result = b == -1 ? -wide : a / b; break;
    case remainder: return b == -1 ? 0 : a % b;
    case minimum: return std::min(a, b);
    case maximum: return std::max(a, b);
    case bit_and: return a & b;
    case bit_xor: return a ^ b;
    case less: return a < b;
    case equal: return a == b;
  }
  if (result != static_cast<int64_t>(result))
    throw LayoutError("layout arithmetic overflows 64 bits");
  return static_cast<int64_t>(result);
}

std::optional<Int> simplified(detail::IntOp op, const Int& a, const Int& b) {
  if (((op == add || op == subtract) && b.is(0)) || ((op == multiply || op == divide) && b.is(1)))
    return a;
  if ((op == add && a.is(0)) || (op == multiply && a.is(1))) return b;
  if ((op == multiply || op == divide || op == remainder) && a.is(0)) return 0;
  if (op == multiply && b.is(0)) return 0;
  if (op == remainder && b.is_constant() && b > 0 && a.divisor() % b == 0) return 0;
  if (!is_known_equal(a, b)) return std::nullopt;
  if (op == minimum || op == maximum) return a;
  if (op == less || op == equal || op == subtract) return op == equal;
  return std::nullopt;
}

int64_t divisor_of(detail::IntOp op, const Int& a, const Int& b) {
  if (op == less || op == equal || op == bit_and || op == bit_xor) return 1;
  const int64_t x = a.divisor(), y = b.divisor();
  if (op == divide) return b.is_constant() && y > 0 && x % y == 0 ? x / y : 1;
  if (op != multiply) return std::gcd(x, y);
  return x <= max_divisor / y ? x * y : std::max(x, y);
}

}  // namespace

Int detail::RunTimeInt::apply(IntOp, const Int&, const Int&) const {
  return Int(std::make_shared<RunTimeInt>());
}

int64_t Int::refuse_run_time() const {
  throw LayoutError("this needs a constant, and " + to_string(*this) +
                    " is known only at run time");
}

int64_t Int::divisor() const {
  if (is_constant()) return value_ == INT64_MIN ? max_divisor : std::abs(value_);
  return value_ > max_divisor ? value_ : std::lcm(value_, run_time_->divisor());
}

Int Int::along(int axis) const {
  Int stride = *this;
  stride.axis_ = is(0) ? no_axis : axis;
  return stride;
}

Int Int::apply(detail::IntOp op, const Int& a, const Int& b) {
  const int axis = std::max(a.axis_, b.axis_);
  if (axis != no_axis) {
    const bool scales = op == multiply && std::min(a.axis_, b.axis_) == no_axis;
    if (!scales && !(op == add && (a.axis_ == b.axis_ || a.is(0) || b.is(0))))
      throw LayoutError(to_string(a) + " and " + to_string(b) + " do not combine into one stride");
    return apply(op, a.along(no_axis), b.along(no_axis)).along(axis);
  }
  if (a.is_constant() && b.is_constant()) return of_constants(op, a.value_, b.value_);
  if (const std::optional<Int> simpler = simplified(op, a, b)) return *simpler;
  Int result = (a.run_time_ ? a : b).run_time_->apply(op, a, b);
  if (result.run_time_) result.value_ = std::max<int64_t>(1, divisor_of(op, a, b));
  return result;
}

bool is_known_equal(const Int& a, const Int& b) {
  if (a.axis() != b.axis() || a.is_constant() != b.is_constant()) return false;
  return a.is_constant() ? a == b : a.run_time()->is(*b.run_time());
}

Int detail::divide_up(const Int& a, const Int& b) {
  if (b.is_constant() && b > 0 && a.divisor() % b == 0) return a / b;
  return a.is_constant() && b.is_constant() ? a / b + (a % b != 0) : (a + (b - 1)) / b;
}

std::string to_string(const Int& integer) {
  const int64_t divisor = integer.divisor();
  const std::string number = integer.is_constant() ? std::to_string(integer.value())
                             : divisor > 1         ? "?{div=" + std::to_string(divisor) + "}"
                                                   : "?";
  return integer.axis() == Int::no_axis ? number : number + "@" + std::to_string(integer.axis());
}

std::ostream& operator<<(std::ostream& stream, const Int& integer) {
  return stream << to_string(integer);
}

}  // namespace kiln
