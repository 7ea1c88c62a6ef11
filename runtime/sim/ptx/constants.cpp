#include "runtime/sim/ptx/constants.h"

#include <bit>
#include <optional>

#include "runtime/sim/ptx/lexer.h"

namespace kiln::sim {
namespace {

using Kind = Term::Kind;

Constant truth(bool holds) { return {.bits = holds}; }

[[noreturn]] void refuse_operands(std::string_view symbol, uint32_t line) {
  refuse_ptx(line, "'" + printable(symbol) + "' does not take constants of these types");
}

template <class Number>
std::optional<Constant> compare(std::string_view symbol, Number a, Number b) {
  if (symbol == "<") return truth(a < b);
  if (symbol == ">") return truth(a > b);
  if (symbol == "<=") return truth(a <= b);
  if (symbol == ">=") return truth(a >= b);
  if (symbol == "==") return truth(a == b);
  if (symbol == "!=") return truth(a != b);
  return std::nullopt;
}

Constant apply_to_reals(std::string_view symbol, double a, double b, uint32_t line) {
  const auto real = [](double value) { return Constant{Kind::real, std::bit_cast<Word>(value)}; };
  if (const std::optional<Constant> result = compare(symbol, a, b)) return *result;
  if (symbol == "+") return real(a + b);
  if (symbol == "-") return real(a - b);
  if (symbol == "*") return real(a * b);
  if (symbol != "/") refuse_operands(symbol, line);
  if (b == 0) refuse_ptx(line, "a constant is divided by zero");
  return real(a / b);
}

}  // namespace

int precedence_of(std::string_view symbol) {
  static constexpr std::pair<std::string_view, int> operators[] = {
      {"||", 1}, {"&&", 2}, {"|", 3}, {"^", 4},  {"&", 5},  {"==", 6},
      {"!=", 6}, {"<", 7},  {">", 7}, {"<=", 7}, {">=", 7}, {"<<", 8},
      {">>", 8}, {"+", 9},  {"-", 9}, {"*", 10}, {"/", 10}, {"%", 10}};
  for (const auto& [known, precedence] : operators)
    if (known == symbol) return precedence;
  return 0;
}

Constant apply_unary(std::string_view symbol, Constant operand, uint32_t line) {
  if (symbol == "+") return operand;
  if (operand.kind != Kind::integer) {
    if (symbol != "-") refuse_operands(symbol, line);
    return {operand.kind, operand.bits ^ Word{1} << (operand.kind == Kind::single ? 31 : 63)};
  }
  if (symbol == "-") return {.bits = 0 - operand.bits, .is_unsigned = operand.is_unsigned};
  if (symbol == "!") return truth(operand.bits == 0);
  if (symbol == "~") return {.bits = ~operand.bits, .is_unsigned = true};
  return {.bits = operand.bits, .is_unsigned = symbol == ".u64"};
}

Constant apply_binary(std::string_view symbol, Constant left, Constant right, uint32_t line) {
  if (left.kind != right.kind || left.kind == Kind::single) refuse_operands(symbol, line);
  const Word a = left.bits, b = right.bits;
  if (left.kind == Kind::real)
    return apply_to_reals(symbol, std::bit_cast<double>(a), std::bit_cast<double>(b), line);

  const auto signed_a = static_cast<int64_t>(a), signed_b = static_cast<int64_t>(b);
  if (symbol == "&&") return truth(a != 0 && b != 0);
  if (symbol == "||") return truth(a != 0 || b != 0);
  if (symbol == "<<") return {.bits = a << b % 64, .is_unsigned = left.is_unsigned};
  if (symbol == ">>")
    return {.bits = left.is_unsigned ? a >> b % 64 : static_cast<Word>(signed_a >> b % 64),
            .is_unsigned = left.is_unsigned};

  const bool is_unsigned = left.is_unsigned || right.is_unsigned || symbol == "%";
  const auto integer = [&](Word bits) {
    return Constant{.bits = bits, .is_unsigned = is_unsigned};
  };
  if (const auto result = is_unsigned ? compare(symbol, a, b) : compare(symbol, signed_a, signed_b))
    return *result;
  if (symbol == "+") return integer(a + b);
  if (symbol == "-") return integer(a - b);
  if (symbol == "*") return integer(a * b);
  if (symbol == "&") return integer(a & b);
  if (symbol == "|") return integer(a | b);
  if (symbol == "^") return integer(a ^ b);
  if (b == 0) refuse_ptx(line, "a constant is divided by zero");
  if (symbol == "%") return integer(a % b);
  // On the host, the lowest integer divided by -1 would trap.
  return integer(is_unsigned ? a / b : signed_b == -1 ? 0 - a : signed_a / signed_b);
}

}  // namespace kiln::sim
